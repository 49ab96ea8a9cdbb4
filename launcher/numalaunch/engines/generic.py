"""Any other program: thread counts for the common maths libraries, and no binding of single threads."""

from __future__ import annotations

from ..model.phrases import quoted
from ..model.plan import Translation, Workload, info
from .base import Engine
from .registry import engines_mentioned

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..model.machine import Machine
    from ..model.options import Options
    from ..model.plan import Placement

_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
# Each of their children would inherit a count that is meant for one process.
_PROCESS_LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "accelerate"),
    *("mpirun", "mpiexec", "srun"),
)
_NUMEXPR_LIMIT = 64  # NumExpr's default for NUMEXPR_MAX_THREADS; it reports an error for a count above that


class Generic(Engine):
    name = "generic"

    def device_indices(self, workload: Workload, options: Options) -> None:
        """As under torchrun, where a process takes the device of its local rank."""

    def workload(self, options: Options, accelerated: bool) -> Workload:
        workload = Workload(options.ranks or 1, preset_threads=self.preset("OMP_NUM_THREADS"))
        if options.ranks or options.engine:
            return workload
        if self.program.name in _PROCESS_LAUNCHERS:
            return self.left_alone(f"{self.program.name} starts processes of its own (wrap each with --replica auto)")
        text = self.script_and_arguments()
        if any(engine.is_shown_in(text) for engine in engines_mentioned(text)):
            return self.left_alone()
        if not self.program.words or self.installation.script == "":
            return workload
        what = quoted(self.program.name) if self.program.name else "the inline script"
        note = info("opaque-command", f"if {what} starts an engine, set --engine and --ranks")
        return workload.replace(notes=(note,), uses_all_devices=accelerated and self.is_shell_script())

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        threads = min(rank.threads for rank in placement.ranks)
        # A library's own preset may be above OpenMP's, as long as it fits the CPUs.
        room = max(threads, min(len(rank.cpus) for rank in placement.ranks))
        numexpr_room = min(threads, self.preset("NUMEXPR_MAX_THREADS") or _NUMEXPR_LIMIT)
        return Translation(
            {
                **self.counts(_COUNTS, threads),
                **self.counts(filter(self.preset, _COUNTS), room),
                **self.counts(["NUMEXPR_NUM_THREADS"], numexpr_room),
            }
        )


ENGINE = Generic
