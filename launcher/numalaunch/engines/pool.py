"""What gunicorn, uvicorn and granian share: equal workers that run an unknown app, each placed by the hook."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..command.installation import Installation
from ..command.program import Program
from ..model import parsers
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..model.options import Given, Options
from ..model.plan import Binding, Harm, Placement, Plan, Rank, Threads, Translation, Workload, info, warning
from .flags import Flags
from .generic import Generic

_COUNT_LATER = "workers-unknown"


class Pool(Generic):
    listens_on_loopback = True
    # The flags that it reads, as Flags takes them.
    spellings: Mapping[str, str]
    # The module, and a part of the function's name, in which the master forks a worker.
    forks_in: tuple[str, str]

    def __init__(self, program: Program, installation: Installation) -> None:
        super().__init__(program, installation)
        self.flags = Flags(program.words[1:] if self.recognises(program) else (), self.spellings, prefixes=False)

    def worker_count(self) -> Given | None:
        """The setting that decides it, as the pool itself finds it. None means one worker."""
        raise NotImplementedError

    def file_with_count(self) -> str:
        """A file that may set the count, and that only the pool can read."""
        return ""

    def count_is_hidden(self) -> bool:
        return not self.recognises(self.program) or bool(self.file_with_count())

    def may_start_an_engine(self, options: Options) -> bool:
        return options.hook != "never"

    def workload(self, options: Options, accelerated: bool) -> Workload:
        workload = Workload(
            options.ranks or self._count(), independent=True, threads=Threads(preset=self.preset("OMP_NUM_THREADS"))
        )
        if not options.ranks and (path := self.file_with_count()):
            later = "they get their shares as they start" if self._is_hooked(options) else "set --ranks to that number"
            workload = replace(
                workload,
                ranks=1,
                notes=(info(_COUNT_LATER, f"{path} may set the number of workers; {later}", logged=True),),
            )
        if not accelerated:
            return workload
        # Nothing says which device a worker will use, so none is held near one.
        unpinned = {"pin": Given("never", "the accelerator")} if workload.ranks > 1 else {}
        return replace(workload, implied=unpinned, binding=Binding(uses_all_devices=True))

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        """The smallest share's counts, which an app that is loaded before the fork keeps."""
        translation = super().translate(placement, machine, workload, options)
        if not placement.pinned or len(placement.ranks) == 1:
            return translation
        if self._is_hooked(options):
            return replace(translation, enforced_by="engine")
        if options.hook == "never" or not self.recognises(self.program):
            return translation
        message = (
            "its Python will ignore the launcher's PYTHONPATH, so the workers share one mask; start it without -I or -E"
        )
        if "PYTHONPATH" in self.program.overrides or self.program.clears_env or self.program.shell_text:
            message = "the command replaces PYTHONPATH, so the workers share one mask; set it before numalaunch"
        return replace(
            translation, notes=(*translation.notes, warning("binding-bypassed", message, Harm.RANKS_NOT_APART))
        )

    def pool_of(self, plan: Plan) -> str:
        has_shares = plan.pinned and len(plan.ranks) > 1
        wanted = has_shares or any(note.code == _COUNT_LATER for note in plan.notes)
        return ",".join((self.name, *self.forks_in)) if wanted and self.recognises(self.program) else ""

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        return f"thread variables at {rank.threads}"

    def _count(self) -> int:
        """The pool itself reports a count that it cannot read."""
        try:
            return given.parse(parsers.whole(1)) if (given := self.worker_count()) else 1
        except LaunchError:
            return 1

    def _is_hooked(self, options: Options) -> bool:
        shebang = "" if self.program.python else (self.installation.script or "").partition("\n")[0]
        isolated = any(word.startswith("-") and set(word) & set("EIS") for word in shebang.split() if word != "-S")
        displaced = not self.env.get("PYTHONPATH") and self.scripts_in_sight().defaults_pythonpath()
        reached = self.program.keeps_pythonpath and not isolated and not displaced
        return options.hook != "never" and self.recognises(self.program) and reached
