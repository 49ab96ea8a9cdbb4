"""Any other program: thread counts for the common maths libraries, and on request a core for each OpenMP thread."""

import re
from collections.abc import Iterable, Mapping

from ..command.hooks import SITE, why_no_hook, why_unsafe
from ..model.machine import Machine
from ..model.options import Options
from ..model.phrases import plural
from ..model.plan import Binding, Harm, Kind, Note, Plan, Rank, Threads, Translation, Workload, info, warning
from .base import OPENMP_BINDING, Engine
from .llamacpp import THREADS_FLAG
from .sglang import Sglang
from .thread_notes import cpus_of_a_rank, libraries_without_a_knob
from .vllm import Vllm

_OPENMP = "OMP_NUM_THREADS"
# Their libraries follow OpenMP's count only while these are unset.
_FOLLOWERS = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_COUNTS = (_OPENMP, *_FOLLOWERS, "RAYON_NUM_THREADS")
_LLAMA = "LLAMA_ARG_THREADS"
_JAX, _JOBLIB = "PJRT_NPROC", "LOKY_MAX_CPU_COUNT"
# ONNX Runtime's, TensorFlow's, llama.cpp's, JAX's and joblib's. No other program gives these names a meaning.
_OWN_POOLS = ("ORT_INTRA_OP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", _LLAMA, _JAX, _JOBLIB)
# The variable that a program reads while the other is unset.
_FALLBACKS = {_JAX: "NPROC", "LOCALAI_THREADS": "THREADS"}
# Each of their children would inherit a count that is meant for one process.
_PROCESS_LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "accelerate"),
    *("mpirun", "mpiexec", "srun"),
)
_POOL_START = re.compile(r"(?<![\w.-])(gunicorn|uvicorn|granian|fastapi(?= +run)) +(?!import|as )[-\w\\$\"']")
_COMPILED_START = re.compile(r"(?<![\w./-])(llama-server|whisper-server|ollama serve)\s")
_NUMEXPR_LIMIT = 64  # NumExpr's default for NUMEXPR_MAX_THREADS; it reports an error for a count above that
_LONGEST_PLACES = 4000  # Intel's runtime cuts a longer value


def default_counts(variables: Mapping[str, str | None], engine: Engine) -> dict[str, str]:
    """The counts among a plan's variables that no preset has decided, and that a Python program may choose itself."""
    presets = {name for name in variables if engine.is_set(name)}
    if _OPENMP in presets:
        presets.update(_FOLLOWERS)
    names = {*_COUNTS, *_OWN_POOLS} - presets - {_LLAMA} if isinstance(engine, Generic) else set()
    return {name: value for name, value in variables.items() if value and name in names}


class Generic(Engine):
    name = "generic"
    kind: Kind = "unknown"
    script_phrases = Vllm.script_phrases + Sglang.script_phrases
    threads_variable = _OPENMP
    # Further variables of its own that take the same count.
    other_counts: tuple[str, ...] = ()

    def preset(self, name: str) -> int:
        return super().preset(name) or super().preset(_FALLBACKS.get(name, ""))

    def device_indices(self, workload: Workload, options: Options) -> None:
        """As under torchrun, where a process takes the device of its local rank."""

    def workload(self, options: Options, accelerated: bool) -> Workload:
        ranks = options.ranks or 1
        # Nothing says which devices a sole process will use, nor whether it also computes on the CPU.
        is_sole = ranks * options.replica[1] == 1
        binding = Binding(uses_all_devices=is_sole, may_compute_anywhere=accelerated, narrows_mask=True)
        threads = Threads(preset=self.preset(self.threads_variable))
        workload = self.plain_workload(ranks)._replace(threads=threads, binding=binding)
        if options.ranks or options.engine:
            return workload
        if self.program.name in _PROCESS_LAUNCHERS:
            why = f"{self.program.name} starts processes of its own (wrap each with --replica auto)"
            return Workload(ranks=0, notes=(self.unplaced_note(why),))
        if self.scripts.shown(self.script_phrases):
            return self.left_alone(options)
        return workload._replace(notes=self._hints(options))

    def translate(self, placement: Plan, machine: Machine, workload: Workload, options: Options) -> Translation:
        rank = min(placement.ranks, key=lambda rank: rank.threads)
        counts = self.thread_variables(rank, placement, machine, options)
        own = self._own_counts(counts)
        translation = Translation({name: value for name, value in counts.items() if name not in own})
        if own:
            message = f"{self.program.title} chooses its own count, so {own[0]} is left to it"
            translation = translation.noted(info("own-count", message, logged=True))
        presets = {name: self.preset(name) for name in counts if name not in own}
        if kept := [f"{name}={count}" for name, count in presets.items() if 0 < count < rank.threads]:
            translation = translation.noted(info("own-count", f"kept the lower {', '.join(kept)}", logged=True))
        has_all_cpus = len(placement.shares) == 1 and placement.affinity == (machine.cpuset or machine.all_cpus)
        if (has_all_cpus and not (machine.quota or options.num_cpus)) or self.scripts.own == "":
            return translation
        return translation.noted(*libraries_without_a_knob(self.installation, placement, machine, options))

    def thread_variables(
        self, rank: Rank, placement: Plan, machine: Machine, options: Options
    ) -> dict[str, str | None]:
        """A preset OpenMP count also holds for the libraries that would follow it, and for no other."""
        budget = options.num_cpus or min(
            machine.quota or len(placement.cores), machine.core_count or len(placement.cores)
        )
        held_down = self.threads_flags or rank.threads == self.preset(self.threads_variable)
        room = max(rank.threads, len(rank.cpus) or (int(budget) // len(placement.shares) if held_down else 0))
        openmp = rank.threads if self.threads_variable == _OPENMP else min(room, self.preset(_OPENMP) or room)
        numexpr_room = min(openmp, self.preset("NUMEXPR_MAX_THREADS") or _NUMEXPR_LIMIT)
        return {
            **self.counts(_COUNTS, openmp),
            **self.counts([*filter(self.preset, _COUNTS), *_OWN_POOLS, *self.other_counts], room),
            **self.counts(filter(None, [self.threads_variable]), rank.threads),
            # joblib starts processes, which gain from SMT siblings.
            **self.counts([_JOBLIB], max(room, cpus_of_a_rank(placement, machine, options))),
            **self.counts(["NUMEXPR_NUM_THREADS"], numexpr_room),
        }

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        """Whether an unknown program reads the variables is not known."""
        return f"thread variables at {rank.threads}" if _OPENMP in plan.env else ""

    def _own_counts(self, names: Iterable[str]) -> list[str]:
        """The counts that the program's script or env file chooses, which ours would displace or outrank."""
        own = [name for name in names if any(map(self.scripts.chooses, {name, _FALLBACKS.get(name, name)}))]
        if _OPENMP in own:
            own += _FOLLOWERS
        if "llama" in self.scripts.all_text and THREADS_FLAG.search(self.scripts.all_text):
            own.append(_LLAMA)  # the fork ik_llama.cpp lets the variable override the flag
        return [name for name in own if not self.is_set(name)]

    def _hints(self, options: Options) -> tuple[Note, ...]:
        """What to say of an engine that the command may start, and that needs no count of ranks."""
        hooked, title = self.wants_hooks(options), self.program.title
        for pattern in (_POOL_START, _COMPILED_START) if hooked else ():
            found = pattern.search(self.scripts.text)
            if found and (why := why_no_hook(self.scripts, found[1], in_python=pattern is _POOL_START)):
                message = f"{found[1]} is not placed, since {why}; put numalaunch directly before it"
                return (warning("opaque-command", message),)
        if not self.program.words or self.scripts.own == "":
            return ()
        if hooked and (why := why_unsafe(SITE)):
            message = f"an engine that {title} starts is not planned, since {why}; install numalaunch elsewhere"
            return (warning("opaque-command", message),)
        if hooked:
            return (self.hand_over_note(),)
        return (Note("opaque-command", "info", f"if {title} starts an engine, set --engine and --ranks", "aside"),)


class OpenMp(Generic):
    """One thread on each core, under libgomp, LLVM's libomp or Intel's libiomp."""

    name = "openmp"

    def workload(self, options: Options, accelerated: bool) -> Workload:
        workload = super().workload(options, accelerated)
        return workload._replace(binding=Binding(pins_threads=workload.ranks == 1))

    def translate(self, placement: Plan, machine: Machine, workload: Workload, options: Options) -> Translation:
        counts = super().translate(placement, machine, workload, options)
        if not placement.pinned:
            return Translation({**counts.env, **self.removed(OPENMP_BINDING)})
        places = ",".join(
            f"{{{run.start}}}" + (f":{len(run)}:{run.step}" if len(run) > 1 else "")
            for run in placement.ranks[0].cpus.strides()
        )
        if len(placement.ranks) > 1:
            problem = "every rank would inherit the same OMP_PLACES; start each through numalaunch --replica I/N"
        elif len(places) > _LONGEST_PLACES:
            problem = "these CPUs are too scattered to write as OMP_PLACES; choose regular ranges with --cpus"
        else:
            env = {**counts.env, **self.removed(OPENMP_BINDING), "OMP_PLACES": places, "OMP_PROC_BIND": "close"}
            return Translation(env, "engine")
        note = warning("binding-bypassed", f"threads are not pinned: {problem}", Harm.RANKS_NOT_APART)
        return counts._replace(notes=(note,))

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        if plan.enforced_by == "engine" and _OPENMP in plan.env:
            return plural(rank.threads, "thread")
        return super().describe_threads(plan, rank, workload)
