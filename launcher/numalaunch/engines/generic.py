"""Any other program: thread counts for the common maths libraries, and no binding of single threads."""

from __future__ import annotations

from dataclasses import replace

from ..model.machine import Machine
from ..model.options import Options
from ..model.phrases import plural
from ..model.plan import Binding, Placement, Plan, Rank, Threads, Translation, Workload, info
from .base import Engine
from .registry import engines_mentioned
from .thread_notes import libraries_without_a_knob

_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)
# ONNX Runtime's, TensorFlow's and llama.cpp's. No other program gives these names a meaning.
_OWN_POOLS = ("ORT_INTRA_OP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "LLAMA_ARG_THREADS")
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
        ranks = options.ranks or 1
        # Nothing says which devices a sole process will use.
        sole = ranks * options.replica[1] == 1
        workload = Workload(
            ranks, threads=Threads(preset=self.preset("OMP_NUM_THREADS")), binding=Binding(uses_all_devices=sole)
        )
        if options.ranks or options.engine:
            return workload
        if self.program.name in _PROCESS_LAUNCHERS:
            return self.left_alone(f"{self.program.name} starts processes of its own (wrap each with --replica auto)")
        if self.phrases_shown():
            return self.left_alone()
        if not self.program.words or self.installation.script == "":
            return workload
        note = info(
            "opaque-command", f"if {self.program.title} starts an engine, set --engine and --ranks", logged=True
        )
        return replace(workload, notes=(note,))

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        rank = min(placement.ranks, key=lambda rank: rank.threads)
        translation = Translation(self.thread_variables(rank, placement, machine, options))
        has_all_cpus = len(placement.shares) == 1 and placement.affinity == (machine.cpuset or machine.all_cpus)
        if (has_all_cpus and not (machine.quota or options.num_cpus)) or self.installation.script == "":
            return translation
        return replace(translation, notes=libraries_without_a_knob(self.installation, placement, machine, options))

    def thread_variables(
        self, rank: Rank, placement: Placement, machine: Machine, options: Options
    ) -> dict[str, str | None]:
        """A preset OpenMP count also holds for the libraries that would follow it, and for no other."""
        budget = options.num_cpus or min(
            machine.quota or len(placement.cores), machine.core_count or len(placement.cores)
        )
        held_down = rank.threads == self.preset("OMP_NUM_THREADS")
        room = max(rank.threads, len(rank.cpus) or (int(budget) // len(placement.shares) if held_down else 0))
        numexpr_room = min(rank.threads, self.preset("NUMEXPR_MAX_THREADS") or _NUMEXPR_LIMIT)
        return {
            **self.counts(_COUNTS, rank.threads),
            **self.counts([*filter(self.preset, _COUNTS), *_OWN_POOLS], room),
            **self.counts(["NUMEXPR_NUM_THREADS"], numexpr_room),
        }

    def phrases_shown(self) -> list[str]:
        text = self.script_and_arguments()
        return [phrase for engine in engines_mentioned(text) for phrase in engine.script_phrases if phrase in text]

    def starts_engine_as_a_program(self) -> bool:
        if self.program.name in _PROCESS_LAUNCHERS:
            return False
        return not self.phrases_shown() or super().starts_engine_as_a_program()

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        """Whether an unknown program reads them is not known."""
        return plural(rank.threads, "thread") if plan.enforced_by == "engine" else f"thread variables at {rank.threads}"


ENGINE = Generic
