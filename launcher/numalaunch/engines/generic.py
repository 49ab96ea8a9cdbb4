"""Any other program: thread counts for the common maths libraries, and on request a core for each OpenMP thread."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ..command.hooks import SITE, why_no_hook, why_unsafe
from ..command.masks import counts_within_masks
from ..model.machine import Machine
from ..model.notes import Harm, Note, info, warning
from ..model.options import Options
from ..model.parsers import natural
from ..model.patterns import lazy_pattern
from ..model.phrases import plural
from ..model.plan import Placement, Plan, Rank, Translation
from ..model.workload import Binding, Kind, Threads, Workload
from .base import OPENMP_BINDING, Engine
from .libraries import COUNT_VARIABLES, FOLLOWERS, LIBRARIES, OPENMP, Library, Scope, Value
from .llamacpp import THREADS_FLAG
from .sglang import Sglang
from .steady_heap import libraries_that_may_churn, steady_heap_for
from .thread_notes import cpus_of_a_rank, cpus_of_its_cores, libraries_without_a_knob
from .vllm import Vllm

_LLAMA = "LLAMA_ARG_THREADS"
# The variable that a program reads while the other is unset.
_FALLBACKS = {library.variable: library.fallback for library in LIBRARIES if library.fallback}
_FALLBACKS["LOCALAI_THREADS"] = "THREADS"
# Each of their children would inherit a count that is meant for one process.
_PROCESS_LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "accelerate"),
    *("mpirun", "mpiexec", "srun"),
)
_POOL_START = lazy_pattern(r"(?<![\w.-])(gunicorn|uvicorn|granian|fastapi(?= +run)) +(?!import|as )[-\w\\$\"']")
_COMPILED_START = lazy_pattern(r"(?<![\w./-])(llama-server|whisper-server|ollama serve)\s")
# Python code that sets OpenMP's count, or has joblib or Ray start workers, which get a low one only if none is set.
_CHOOSES_COUNTS = lazy_pattern(rf"""{OPENMP}["']\] *=(?!=)|setdefault\(\s*["']{OPENMP}|\bn_jobs *=|\bray\.init\(""")
_LONGEST_PLACES = 4000  # Intel's runtime cuts a longer value


def default_counts(variables: Mapping[str, str | None], engine: Engine) -> dict[str, str]:
    """Return the counts among a plan's variables that no preset has decided, and that a program may choose itself."""
    if not isinstance(engine, Generic):
        return {}
    presets = {name for name in variables if engine.is_set(name)}
    if OPENMP in presets:
        presets.update(FOLLOWERS)
    names = COUNT_VARIABLES - presets - {_LLAMA}
    return {name: value for name, value in variables.items() if value and name in names}


class _Room(NamedTuple):
    """This says how many threads fit one rank, in each of the ways that libraries count."""

    # Its cores, or the lower count that the user has set for OpenMP.
    openmp: int
    cores: int
    # Its cores with their SMT siblings.
    cpus: int


class Generic(Engine):
    name = "generic"
    kind: Kind = "unknown"
    script_phrases = Vllm.script_phrases + Sglang.script_phrases
    threads_variable = OPENMP
    # Further variables of its own that take the same count.
    other_counts: tuple[str, ...] = ()

    def preset(self, name: str) -> int:
        return super().preset(name) or super().preset(_FALLBACKS.get(name, ""))

    def device_indices(self, workload: Workload, options: Options) -> None:
        """Give the devices to all ranks in turn, as under torchrun, where each takes that of its local rank."""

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

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        rank = min(placement.ranks, key=lambda rank: rank.threads)
        counts = self.thread_variables(rank, placement, machine, options)
        own = self._own_counts(counts)
        counts = {name: value for name, value in counts.items() if name not in own}
        notes = list(self._own_count_notes(own, counts, rank))
        if chooser := self._overridden_chooser(options):
            left_out = {name for name in (OPENMP, *FOLLOWERS) if not self.is_set(name)}
            counts = {name: value for name, value in counts.items() if name not in left_out}
            message = f"no OpenMP or BLAS count is added, since it could override one that {chooser} chooses"
            notes.append(info("own-count", message, logged=True))
        confined = counts_within_masks(counts, self.scripts, machine, len(placement.ranks))
        if confined != counts:
            message = "the command sets a mask with taskset or numactl, so the thread counts follow that"
            notes.append(info("own-count", message, logged=True))
        if not self._is_compiled():
            notes += libraries_without_a_knob(self.installation, self.env, placement, machine, options)
        is_limited = machine.is_limited or options.num_cpus or options.cpus or options.replica[1] > 1
        may_share_its_count = is_limited and not options.ranks and rank.threads > 1
        if may_share_its_count and "supervisord" in self.scripts.text:
            from .supervisord import shared_count_notes  # only its launch needs configparser

            cpus = cpus_of_a_rank(placement, machine, options)
            notes += shared_count_notes(self.scripts, self.installation, machine, rank.threads, cpus)
        heap = self._steady_heap(confined, options, machine)
        env = {**confined, **self._mask_keepers(placement, machine), **heap.env}
        return Translation(env, notes=(*notes, *heap.notes))

    def _steady_heap(self, counts: Mapping[str, str | None], options: Options, machine: Machine) -> Translation:
        """Return what the heap needs for the libraries that get one thread, now or as its workers start."""
        if self._is_compiled():
            return Translation()
        is_hooked = self._is_python_hooked(options)
        may_fall_later = is_hooked and self.divides_counts_later()
        cut = [name for name, count in counts.items() if count == "1" or may_fall_later]
        return steady_heap_for(self, libraries_that_may_churn(self, cut, options, machine), is_hooked)

    def _is_python_hooked(self, options: Options) -> bool:
        """Return whether a Python that the command is or starts will run the hook."""
        return self.wants_hooks(options) and not why_no_hook(self.scripts, "python", in_python=True, by_shim=False)

    def divides_counts_later(self) -> bool:
        """Return whether its workers get their counts only as they start, so that those may be below the plan's."""
        return False

    def thread_variables(
        self, rank: Rank, placement: Placement, machine: Machine, options: Options
    ) -> dict[str, str | None]:
        """Return one rank's count for each library, and for the program itself. A lower preset is kept."""
        room = self._room_of(rank, placement, machine, options)
        variables: dict[str, str | None] = {}
        for library in LIBRARIES:
            if library.takes_count and self._is_safe(library) and (count := self._count_for(library, room)):
                variables |= self.counts([library.variable], count)
        variables |= self.counts(self.other_counts, room.cores)
        if self.threads_variable:
            variables |= self.counts([self.threads_variable], rank.threads)
        return variables

    def _room_of(self, rank: Rank, placement: Placement, machine: Machine, options: Options) -> _Room:
        """Work out a rank's room. A count that the user set lowers `rank.threads`, but not other libraries' room."""
        is_held_down = bool(self.threads_flags) or rank.threads == self.preset(self.threads_variable)
        if rank.cpus:
            cores = len(rank.cpus)
        elif is_held_down:
            all_cores = len(placement.cores)
            budget = options.num_cpus or min(machine.quota or all_cores, machine.core_count or all_cores)
            cores = int(budget) // len(placement.shares)
        else:
            cores = rank.threads
        cores = max(cores, rank.threads)
        openmp = rank.threads if self.threads_variable == OPENMP else min(cores, self.preset(OPENMP) or cores)
        has_own_cores = bool(rank.cpus) and len(placement.ranks) > 1 and not (machine.quota or options.num_cpus)
        cpus = cpus_of_its_cores(rank, placement) if has_own_cores else cpus_of_a_rank(placement, machine, options)
        return _Room(openmp, cores, max(cores, cpus))

    def _count_for(self, library: Library, room: _Room) -> int:
        """Return the most threads that a library should get, or 0 to leave it its own default."""
        has_preset = self.preset(library.variable) > 0
        if library.value is Value.CPUS:
            count = room.cpus
        elif library.value is Value.CORES or has_preset:
            count = room.cores
        else:
            count = room.openmp
        if library.limit:
            count = min(count, self.preset(library.limit_variable) or library.limit)
        would_raise_its_default = 0 < library.low_default < count and not has_preset
        return 0 if would_raise_its_default else count

    def _is_safe(self, library: Library) -> bool:
        """Return whether this program may be given the library's variable."""
        if library.scope is Scope.ANY_PROGRAM:
            return True
        if library.scope is Scope.OWN_PROGRAMS:
            return self.program.name in library.programs
        return bool(self.scripts.shown(library.programs)) or any(map(self.installation.release, library.packages))

    def _mask_keepers(self, placement: Placement, machine: Machine) -> dict[str, str | None]:
        """Return the variables that stop a library from clearing a narrowed mask."""
        if placement.affinity == (machine.cpuset or machine.all_cpus):
            return {}
        clearers = (library for library in LIBRARIES if library.value is Value.KEEP_MASK and self._is_safe(library))
        names = (library.variable for library in clearers)
        return {name: "0" for name in names if not (self.is_set(name) or self.scripts.chooses(name))}

    def _own_count_notes(self, own: list[str], counts: Iterable[str], rank: Rank) -> Iterator[Note]:
        """Name the counts that the program chooses itself, and the lower presets that are kept."""
        if own:
            message = f"{self.program.title} chooses its own count, so {own[0]} is left to it"
            yield info("own-count", message, logged=True)
        kept = [f"{name}={self.preset(name)}" for name in counts if 0 < self.preset(name) < rank.threads]
        if kept:
            yield info("own-count", f"kept the lower {', '.join(kept)}", logged=True)

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        """Describe only the variables, since it is not known whether an unknown program reads them."""
        if OPENMP not in plan.env:
            return ""
        threads = rank.threads
        if self.threads_variable == OPENMP:  # the command's own mask may have lowered it
            threads = min(threads, natural(plan.env[OPENMP] or "") or threads)
        return f"thread variables at {threads}"

    def _own_counts(self, names: Iterable[str]) -> list[str]:
        """Return the variables that the program's script or env file chooses, which ours would displace or outrank."""
        own = []
        for name in names:
            if self.scripts.chooses(name) or self.scripts.chooses(_FALLBACKS.get(name, name)):
                own.append(name)
        if OPENMP in own:
            own += FOLLOWERS
        if "llama" in self.scripts.all_text and THREADS_FLAG.search(self.scripts.all_text):
            own.append(_LLAMA)  # the fork ik_llama.cpp lets the variable override the flag
        return [name for name in own if not self.is_set(name)]

    def _may_run_unknown_python(self, options: Options) -> bool:
        """Return whether this may be or start a Python program of which neither its name nor an option tells."""
        is_described = self.programs or options.engine or options.ranks
        return not is_described and not self._is_compiled()

    def _overridden_chooser(self, options: Options) -> str:
        """Name what may choose a count inside the program and would lose to ours, or return "".

        Only the hook makes our counts yield. PyTorch prefers MKL's count to the OpenMP count that vLLM gives each
        worker, and the hook does not withdraw an MKL count that follows the user's own for OpenMP.
        """
        if not self._may_run_unknown_python(options):
            return ""
        is_hooked = self._is_python_hooked(options)
        if self.installation.release("vllm") and (self.is_set(OPENMP) or not is_hooked):
            return "vLLM"
        if not is_hooked and any(_CHOOSES_COUNTS.search(source.text) for source in self.scripts.python_sources()):
            return "its Python code"
        return ""

    def _hints(self, options: Options) -> tuple[Note, ...]:
        """Say what will become of an engine that this unknown command may start later."""
        wants_hooks = self.wants_hooks(options)
        if wants_hooks and (note := self._server_that_hooks_miss()):
            return (note,)
        if not self.program.words or self._is_compiled():
            return ()

        title = self.program.title
        if not wants_hooks:
            return (Note("opaque-command", "info", f"if {title} starts an engine, set --engine and --ranks", "aside"),)
        if why := why_unsafe(SITE):
            message = f"an engine that {title} starts is not planned, since {why}; install numalaunch elsewhere"
            return (warning("opaque-command", message),)
        if not self.scripts.is_python:
            return (self.hand_over_note(),)
        if self._may_run_unknown_python(options) and self.installation.release("vllm"):
            message = f"a vLLM that {title} builds itself is not placed; for that, set --engine and --ranks"
            return (Note("opaque-command", "info", message, "aside"),)
        return ()  # it would most likely import an engine, which no hook meets

    def _server_that_hooks_miss(self) -> Note | None:
        """Warn of a pool or a compiled server that the script starts in a way that no hook meets."""
        for pattern in (_POOL_START, _COMPILED_START):
            found = pattern.search(self.scripts.text)
            if not found:
                continue
            server = found[1]
            if why := why_no_hook(self.scripts, server, in_python=pattern is _POOL_START):
                message = f"{server} is not placed, since {why}; put numalaunch directly before it"
                return warning("opaque-command", message)
        return None

    def _is_compiled(self) -> bool:
        return self.scripts.own == ""


def _as_places(cpus: range) -> str:
    """Write evenly spaced CPUs as OMP_PLACES takes them: `{first}:count:step`, with one place for each."""
    first = f"{{{cpus.start}}}"
    return f"{first}:{len(cpus)}:{cpus.step}" if len(cpus) > 1 else first


class OpenMp(Generic):
    """This pins one thread to each core, under libgomp, LLVM's libomp or Intel's libiomp."""

    name = "openmp"

    def workload(self, options: Options, accelerated: bool) -> Workload:
        workload = super().workload(options, accelerated)
        return workload._replace(binding=Binding(pins_threads=workload.ranks == 1))

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        counts = super().translate(placement, machine, workload, options)
        env = {**counts.env, **self.removed(OPENMP_BINDING)}
        if not placement.pinned:
            return Translation(env)
        places = ",".join(map(_as_places, placement.ranks[0].cpus.strides()))
        if len(placement.ranks) > 1:
            problem = "every rank would inherit the same OMP_PLACES; start each through numalaunch --replica I/N"
        elif len(places) > _LONGEST_PLACES:
            problem = "these CPUs are too scattered to write as OMP_PLACES; choose regular ranges with --cpus"
        else:
            return Translation({**env, "OMP_PLACES": places, "OMP_PROC_BIND": "close"}, "engine")
        note = warning("binding-bypassed", f"threads are not pinned: {problem}", Harm.RANKS_NOT_APART)
        return counts._replace(notes=(note,))

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        if plan.enforced_by == "engine" and OPENMP in plan.env:
            return plural(rank.threads, "thread")
        return super().describe_threads(plan, rank, workload)
