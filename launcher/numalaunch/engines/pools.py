"""gunicorn, uvicorn, `fastapi run` and granian: equal workers that run an unknown app, each placed by the hook."""

import os
import re

from ..command.hooks import why_no_hook, why_python_is_too_old
from ..command.program import Program
from ..model import parsers
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..model.options import Given, Options, variable
from ..model.phrases import quoted
from ..model.plan import Binding, Harm, Placement, Plan, Rank, Threads, Translation, Workload, info, warning
from .flags import Flags
from .generic import Generic
from .serving import Serving

_GUNICORN_CONFIG = "gunicorn.conf.py"
# The calls with which Python code sets a process's mask. psutil's only reads it when it has no argument.
_SETS_A_MASK = re.compile(r"sched_setaffinity|cpu_affinity\((?!\))|\btaskset\b|run_on_node")


class Pool(Generic):
    kind = "counted"
    # A few lasting connections may all go to one worker.
    serving = Serving(listens_on_loopback=True, keeps_connections=False)
    count_variable = "WEB_CONCURRENCY"

    def worker_count(self) -> Given | None:
        """The setting that decides it, as the pool itself finds it. None means one worker."""
        raise NotImplementedError

    def file_with_count(self) -> str:
        """A file that may set the count, and that only the pool can read."""
        return ""

    def count_is_hidden(self) -> bool:
        return not self.recognises(self.program) or bool(self.file_with_count())

    def wants_hooks(self, options: Options) -> bool:
        return options.hook != "never"

    def workload(self, options: Options, accelerated: bool) -> Workload:
        path = "" if options.ranks else self.file_with_count()
        ranks = 1 if path else options.ranks or self._count()
        is_sole = ranks == 1 and not path
        workload = self.plain_workload(ranks)._replace(
            independent=True,
            threads=Threads(preset=self.preset("OMP_NUM_THREADS")),
            binding=Binding(uses_all_devices=accelerated, may_compute_anywhere=accelerated, narrows_mask=is_sole),
        )
        if path:
            later = "they get their shares as they start" if self._is_hooked(options) else "set --ranks to that number"
            note = info("workers-unknown", f"{path} may set the number of workers; {later}", logged=True)
            workload = workload._replace(notes=(note,))
        if accelerated and workload.ranks > 1:  # nothing says which device a worker will use
            workload = workload._replace(implied={"pin": Given("never", "the accelerator")})
        elif options.pin == "auto" and (path := self._file_that_pins()):
            note = info("own-pinning", f"{path} pins the workers itself, so they get only counts", logged=True)
            workload = workload._replace(implied={"pin": Given("never", path)}, notes=(*workload.notes, note))
        return workload

    def _file_that_pins(self) -> str:
        """Return the name of a file of the app or its config that sets masks. Its sums need the whole mask."""
        sources = self.scripts.python_sources(*self.unnamed_files())
        paths = (source.path for source in sources if _SETS_A_MASK.search(source.text))
        return quoted(os.path.basename(path)) if (path := next(paths, "")) else ""

    def unnamed_files(self) -> tuple[str, ...]:
        """Return the Python files that the pool may load, other than those that its command names."""
        return ()

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        """The smallest share's counts, which an app that is loaded before the fork keeps."""
        translation = super().translate(placement, machine, workload, options)
        given = options.given.get("ranks")
        if options.ranks and given and given.from_file and not self.count_is_hidden():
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
        """Nothing while the number of workers, on which their counts depend, is unknown."""
        return "" if self.file_with_count() else super().describe_threads(plan, rank, workload)

    def _with_workers(self, translation: Translation, count: int) -> Translation:
        """Start as many workers as the settings have ranks, unless the pool has a count of its own."""
        if not (own := self.worker_count()):
            return translation._replace(env={**translation.env, self.count_variable: str(count)})
        message = f"{own} decides the workers, but the settings have {count}; write {{ranks}} for the number"
        return translation if self._count() == count else translation.noted(warning("other-worker-count", message))

    def _count(self) -> int:
        try:
            return given.parse(parsers.whole(1)) if (given := self.worker_count()) else 1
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
        return None if self._reloads() else self.setting("workers") or variable(self.env, "WEB_CONCURRENCY")

    def file_with_count(self) -> str:
        return "its env file" if self.setting("env-file") and not self._reloads() and not self.worker_count() else ""

    def _reloads(self) -> bool:
        """Whether it watches its sources, and so runs one worker whatever the count."""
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
        if python.endswith("t") and python[-2].isdigit():
            return None
        return self.flags.get("workers") or variable(self.env, "GRANIAN_WORKERS")
