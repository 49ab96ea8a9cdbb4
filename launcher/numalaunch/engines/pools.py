"""gunicorn, uvicorn, `fastapi run` and granian: equal workers that run an unknown app, each placed by the hook."""

import os

from ..command.hooks import why_no_hook, why_python_is_too_old
from ..command.program import Program
from ..model import parsers
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..model.notes import Harm, Note, info, warning
from ..model.options import Given, Options, variable
from ..model.patterns import lazy_pattern
from ..model.phrases import quoted
from ..model.plan import Placement, Plan, Rank, Translation
from ..model.workload import Binding, Threads, Workload
from .flags import Flags
from .generic import Generic
from .serving import Serving

_GUNICORN_CONFIG = "gunicorn.conf.py"
# The calls with which Python code sets a process's mask. psutil's only reads it when it has no argument.
_SETS_A_MASK = lazy_pattern(r"sched_setaffinity|cpu_affinity\((?!\))|\btaskset\b|run_on_node")


class Pool(Generic):
    kind = "counted"
    # A few lasting connections may all go to one worker.
    serving = Serving(listens_on_loopback=True, keeps_connections=False)
    count_variable = "WEB_CONCURRENCY"

    def worker_count(self) -> Given | None:
        """Return the setting that decides the number of workers, as the pool finds it. None means one worker."""
        raise NotImplementedError

    def file_with_count(self) -> str:
        """Name a file that may set the number of workers and that only the pool can read, or return ""."""
        return ""

    def count_is_hidden(self) -> bool:
        return not self.recognises(self.program) or bool(self.file_with_count())

    def divides_counts_later(self) -> bool:
        return bool(self.file_with_count())

    def wants_hooks(self, options: Options) -> bool:
        return options.hook != "never"

    def workload(self, options: Options, accelerated: bool) -> Workload:
        count_file = "" if options.ranks else self.file_with_count()
        if count_file:
            ranks = 1
            notes = [self._unknown_workers_note(count_file, options)]
        else:
            ranks = options.ranks or self._count()
            notes = []

        implied = {}
        if accelerated and ranks > 1:  # nothing says which device a worker will use
            implied["pin"] = Given("never", "the accelerator")
        elif options.pin == "auto" and (pinning_file := self._file_that_pins()):
            implied["pin"] = Given("never", pinning_file)
            message = f"{pinning_file} pins the workers itself, so they get only counts"
            notes.append(info("own-pinning", message, logged=True))

        is_sole = ranks == 1 and not count_file
        return self.plain_workload(ranks)._replace(
            independent=True,
            threads=Threads(preset=self.preset("OMP_NUM_THREADS")),
            binding=Binding(uses_all_devices=accelerated, may_compute_anywhere=accelerated, narrows_mask=is_sole),
            implied=implied,
            notes=tuple(notes),
        )

    def _unknown_workers_note(self, count_file: str, options: Options) -> Note:
        later = "they get their shares as they start" if self._is_hooked(options) else "set --ranks to that number"
        return info("workers-unknown", f"{count_file} may set the number of workers; {later}", logged=True)

    def _file_that_pins(self) -> str:
        """Return the name of a file of the app or its config that sets masks, or "".

        Such code divides the CPUs by itself, so it must find the whole mask.
        """
        for source in self.scripts.python_sources(*self.unnamed_files()):
            if _SETS_A_MASK.search(source.text):
                return quoted(os.path.basename(source.path))
        return ""

    def unnamed_files(self) -> tuple[str, ...]:
        """Return the Python files that the pool may load, other than those that its command names."""
        return ()

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        """Give the pool the counts of the smallest share, since an app that is loaded before the fork keeps them."""
        translation = super().translate(placement, machine, workload, options)
        given = options.given.get("ranks")
        ranks_are_from_settings = given and given.from_file
        if options.ranks and ranks_are_from_settings and not self.count_is_hidden():
            translation = self._with_workers(translation, options.ranks)
        has_shares = placement.pinned and len(placement.ranks) > 1
        if self._is_hooked(options):
            return translation._replace(enforced_by="engine") if has_shares else translation
        if self.flags.is_on("daemon"):
            message = "as a daemon without the hook it loses its launch record and its watcher; remove --daemon"
            translation = translation.noted(warning("no-watcher", message))
        if has_shares and options.hook != "never" and self.recognises(self.program):
            remedy = "upgrade Python" if why_python_is_too_old(self.scripts) else "put numalaunch directly before it"
            message = f"the workers share one mask, since {self._why_no_hook()}; {remedy}"
            translation = translation.noted(warning("binding-bypassed", message, Harm.RANKS_NOT_APART))
        return translation

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        """Describe the workers' thread count, unless their number, on which it depends, is still unknown."""
        return "" if self.file_with_count() else super().describe_threads(plan, rank, workload)

    def _with_workers(self, translation: Translation, count: int) -> Translation:
        """Start as many workers as the settings have ranks, unless the pool has a count of its own."""
        own = self.worker_count()
        if not own:
            return translation._replace(env={**translation.env, self.count_variable: str(count)})
        if self._count() == count:
            return translation
        message = f"{own} decides the workers, but the settings have {count}; write {{ranks}} for the number"
        return translation.noted(warning("other-worker-count", message))

    def _count(self) -> int:
        """Return how many workers the pool will start."""
        try:
            given = self.worker_count()
            return given.parse(parsers.whole(1)) if given else 1
        except LaunchError:  # the pool itself reports a count that it cannot read
            return 1

    def _is_hooked(self, options: Options) -> bool:
        return options.hook != "never" and self.recognises(self.program) and not self._why_no_hook()

    def _why_no_hook(self) -> str:
        return why_no_hook(self.scripts, self.name, in_python=True, by_shim=False)


class Gunicorn(Pool):
    """It forks its workers. Its config file is Python, which the launcher never runs."""

    name = "gunicorn"
    programs = ("gunicorn", "gunicorn.app.wsgiapp")
    serving = Pool.serving._replace(port_flags=("--bind", "-b"), host_flags=("--bind", "-b"))
    spellings = {"workers": "-w", "config": "-c", "daemon": "-D"}

    def worker_count(self) -> Given | None:
        return self._setting("workers") or variable(self.env, "WEB_CONCURRENCY")

    def file_with_count(self) -> str:
        if self._setting("workers") or not self.recognises(self.program):
            return ""
        if self._setting("config") or any(word.startswith("-c") for word in self.flags.args):
            return "its config file"
        return _GUNICORN_CONFIG if os.path.exists(self.program.path(_GUNICORN_CONFIG)) else ""

    def unnamed_files(self) -> tuple[str, ...]:
        config = self._setting("config")
        return (config.text.removeprefix("file:") if config else _GUNICORN_CONFIG,)

    def _setting(self, name: str) -> Given | None:
        """Return a flag from the command, or else from GUNICORN_CMD_ARGS."""
        words = [word.strip("\"'") for word in self.env.get("GUNICORN_CMD_ARGS", "").split()]
        return self.flags.get(name) or Flags(words, self.spellings, prefixes=False).get(name)


class Uvicorn(Pool):
    """It starts each worker as a new Python."""

    name = "uvicorn"
    programs = ("uvicorn",)
    variable_prefix = "UVICORN_"
    serving = Pool.serving._replace(port_variable="UVICORN_PORT", host_variable="UVICORN_HOST")
    spellings = {"workers": "", "reload": "", "env-file": ""}

    def worker_count(self) -> Given | None:
        if self._reloads():
            return None
        return self.setting("workers") or variable(self.env, "WEB_CONCURRENCY")

    def file_with_count(self) -> str:
        count_is_open = not self._reloads() and not self.worker_count()
        return "its env file" if self.setting("env-file") and count_is_open else ""

    def _reloads(self) -> bool:
        """Return whether it watches its sources, and so runs one worker whatever the count."""
        return self.flags.is_on("reload") or parsers.is_true(self.env.get("UVICORN_RELOAD", ""))


class FastApi(Pool):
    """`fastapi run` starts uvicorn's pool, which then reads none of uvicorn's own variables."""

    name = "fastapi"
    programs = ("fastapi",)
    serving = Pool.serving._replace(listens_on_loopback=False, port_variable="PORT")
    spellings = {"workers": "", "reload": ""}

    @classmethod
    def recognises(cls, program: Program) -> bool:
        return program.name in cls.programs and "run" in program.words[1:3]

    def worker_count(self) -> Given | None:
        given = self.flags.get("workers") or variable(self.env, "WEB_CONCURRENCY")
        return None if self.flags.is_on("reload") else given


class Granian(Pool):
    """It starts its workers in Python's default way, or as threads on a free-threaded Python."""

    name = "granian"
    programs = ("granian",)
    serving = Pool.serving._replace(port_variable="GRANIAN_PORT", host_variable="GRANIAN_HOST")
    count_variable = "GRANIAN_WORKERS"
    spellings = {"workers": ""}

    def worker_count(self) -> Given | None:
        python = os.path.realpath(self.program.python or self.scripts.shebang[2:].strip())
        is_free_threaded = python.endswith("t") and python[-2].isdigit()  # as in python3.13t
        if is_free_threaded:
            return None
        return self.flags.get("workers") or variable(self.env, "GRANIAN_WORKERS")
