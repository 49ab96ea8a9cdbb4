"""What every engine answers, and the pieces that several of them share."""

from __future__ import annotations

from ..command.program import SHELLS
from ..model.options import variable
from ..model.parsers import clean, natural
from ..model.phrases import quoted
from ..model.plan import Workload, warning
from .registry import recognise

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..command.installation import Host
    from ..command.program import Target
    from ..model.machine import Machine
    from ..model.options import Options
    from ..model.plan import Placement, Translation

OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET")
_STARTS_AN_ENGINE = tuple(
    phrase
    for engine, module in (("vllm", "entrypoints"), ("sglang", "launch_server"))
    for phrase in (f"import {engine}", f"from {engine}", f"{engine} serve", f"{engine}.{module}")
)


class Engine:
    name: str
    # Whether each replica takes the first visible devices, as a server does, or the one of its local rank.
    takes_first_devices = True

    def __init__(self, target: Target, host: Host) -> None:
        self.target, self.host, self.env = target, host, target.env

    def set_to_cpu(self) -> bool:
        """Whether the engine will leave the machine's accelerators alone."""
        return False

    def device_indices(self) -> list[int] | None:
        """The visible device of each rank, where it is not device i for rank i."""
        return None

    def workload(self, options: Options, accelerated: bool) -> Workload:
        raise NotImplementedError

    def translate(self, placement: Placement, machine: Machine, workload: Workload) -> Translation:
        raise NotImplementedError

    def preset(self, name: str) -> int | None:
        """A thread count that the user set. OpenMP's may go on with the counts of nested teams."""
        return natural(clean(self.env.get(name, "")).partition(",")[0].strip()) or None

    def counts(self, names: Iterable[str], threads: int) -> dict[str, str | None]:
        """Each preset count is kept if it fits, else lowered."""
        counts: dict[str, str | None] = {}
        for name in names:
            preset = self.preset(name)
            counts[name] = clean(self.env[name]) if preset and preset <= threads else str(threads)
        return counts

    def removed(self, names: Iterable[str]) -> dict[str, str | None]:
        return {name: None for name in names if name in self.env}

    def can_edit_command(self) -> bool:
        return recognise(self.target) is not None and not self.target.shell_text

    def is_set(self, name: str) -> bool:
        return variable(self.env, name) is not None

    def script_starts_an_engine(self) -> bool:
        """Also where a wrapper that is not known, such as numactl or a profiler, has one among its arguments."""
        script = " ".join([self.host.script or "", *self.target.words])
        return any(phrase in script for phrase in _STARTS_AN_ENGINE)

    def is_shell_script(self) -> bool:
        if self.target.kind != "program":
            return self.target.kind in ("script", "text")
        script = self.host.script
        if script is None:
            return self.target.name.endswith(".sh")
        return bool(script) and "python" not in script.partition("\n")[0]

    def hides_ranks(self, has_rank_flag: bool) -> bool:
        """Whether the command is something other than the engine, which may start it with flags of its own."""
        if not self.target.words or recognise(self.target) or has_rank_flag:
            return False
        if self.host.script == "":
            return self.target.name in SHELLS or self.host.names_a_program()
        return self.host.script is None or self.is_shell_script() or self.script_starts_an_engine()

    def left_alone(self, why: str = "") -> Workload:
        """For a command whose workers cannot be counted: a wrong count would crash the server or slow it."""
        what = quoted(self.target.name) if self.target.name else "the inline script"
        message = (
            f"{why or f'{what} hides how many workers it starts'}, so it starts unchanged; "
            "set --engine and --ranks (or NUMALAUNCH_ENGINE and NUMALAUNCH_RANKS)"
        )
        return Workload(ranks=0, notes=(warning("opaque-command", message),))
