"""vLLM: a bind list and memory nodes on CPU; on accelerators only the process mask, unless store cores are wanted."""

from __future__ import annotations

from ..model import parsers
from ..model.cpuset import CpuSet
from ..model.options import Given, variable
from ..model.phrases import GIB
from ..model.plan import Note, Translation, Workload, info, warning
from .base import OPENMP_BINDING
from .binding import BindingEngine
from .vllm_flags import SIZES, SPELLINGS, Layout, layout_of, model_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..command.installation import Installation
    from ..command.program import Program
    from ..model.machine import Machine
    from ..model.options import Options
    from ..model.plan import Placement

_CLIENTS = (
    ("chat",),
    ("complete",),
    ("collect-env",),
    ("bench", "serve"),
    ("bench", "sweep"),
    ("--version",),
    ("--help",),
)
_MEMORY_NODES = "CPU_VISIBLE_MEMORY_NODES"
_RESERVED = "VLLM_CPU_NUM_OF_RESERVED_CPU"
_CACHE = "VLLM_CPU_KVCACHE_SPACE"
_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_NEWEST = (9999, 0, 0)
_DEFAULT_NODE_FRACTION = 0.92
_OTHER_PLATFORMS = ("tpu_inference", "vllm_gaudi", "vllm_neuron", "vllm_ascend", "vllm_xpu_kernels", "vllm_metal")
_OTHER_BUILDS = ("xpu", "tpu", "neuron", "gaudi", "rocm")


class Vllm(BindingEngine):
    name = "vllm"
    programs = ("vllm",)
    script_phrases = ("import vllm", "from vllm", "vllm serve", "vllm.entrypoints")
    reserve = 1
    span = "node"
    process_title = "VLLM::"
    worker_title = "VLLM::Worker"
    key_variables = ("VLLM_API_KEY",)
    bind_variable = "VLLM_CPU_OMP_THREADS_BIND"
    spellings, sizes = SPELLINGS, SIZES

    def __init__(self, program: Program, installation: Installation) -> None:
        super().__init__(program, installation)
        release = installation.release("vllm")
        self.build = release.build if release else ""
        # A build from a shallow clone calls itself 0.1.dev.
        self.version = release.number if release and release.number >= (0, 2) else _NEWEST

    @classmethod
    def recognises(cls, program: Program) -> bool:
        args = program.words[1:]
        named = program.name in cls.programs or program.name.startswith("vllm.entrypoints.")
        return named and args[:1] not in _CLIENTS and args[:2] not in _CLIENTS

    def set_to_cpu(self) -> bool:
        device = parsers.clean(self.env.get("VLLM_TARGET_DEVICE", "")).lower()
        return "cpu" in self.build or "cpu" in (device, self.flags.text("device"))

    def device_indices(self, workload: Workload, options: Options) -> Sequence[int] | None:
        if self._is_one_worker_of_torchrun(options):
            return None
        indices = [parsers.natural(word.strip()) for word in self.flags.text("device-ids").split(",")]
        return range(workload.ranks) if None in indices else [index or 0 for index in indices]

    def workload(self, options: Options, accelerated: bool) -> Workload:
        layout = self._layout(options, accelerated)
        if not options.ranks and self.count_is_hidden() and (accelerated or not self.own_groups()):
            return self.left_alone(self.unreadable)
        if not layout.ranks:
            return Workload(ranks=0, notes=(info("no-local-workers", "this vLLM runs no worker here"),))
        common = self.plain_workload(layout.ranks)
        if self.flags.get("kv-transfer-config") or "kv-transfer-config" in self.flags.dotted:
            common = common.replace(reserve=self.reserve + 1)
        if accelerated:
            return common
        if options.device == "auto" and not self.set_to_cpu() and self._for_other_accelerator():
            message = (
                "this vLLM is for an accelerator that was not found, so it starts unchanged; name it with --device"
            )
            return Workload(ranks=0, notes=(warning("device-node-unknown", message),))
        bypass = tuple(self._bypasses())
        cache = self._cache_bytes()
        return common.replace(
            implied={**self.implied_pin(), **(self._implied_reserve(layout) if options.reserve is None else {})},
            own_list=self.own_list(self._positions(layout)),
            preset_threads=self.preset("OMP_NUM_THREADS"),
            counts_from_list=True,
            only_nodes=self._own_nodes(),
            lockstep=not bypass,
            must_pin="vLLM 0.20 crashes with nobind, so it is pinned to CPUs that others may use; upgrade to 0.21"
            if self.version[:2] == (0, 20)
            else "",
            interleaves=True,
            rebinds_memory=True,
            crowds_first_node=self.version >= (0, 20) and layout.engines == 1 and not self.is_set(_MEMORY_NODES),
            cache_variable=_CACHE,
            cache_bytes=cache,
            weight_bytes=self.installation.weight_bytes(model) // layout.world
            if (model := model_of(self.flags))
            else 0,
            node_fraction=self._node_fraction() if not cache and self.version >= (0, 20) else 0.0,
            notes=bypass,
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        layout = self._layout(options, workload.accelerated)
        if workload.accelerated:
            translation = Translation()
        else:
            translation = (
                self._pinned(placement, workload, layout) if placement.pinned else self._unpinned(placement, layout)
            )
        if any(rank.store for rank in placement.ranks):
            return self._with_store_cores(translation.replace(takes_store=True), placement, workload, layout)
        return translation

    def _layout(self, options: Options, accelerated: bool) -> Layout:
        layout = layout_of(self.flags, options.ranks)
        if not options.ranks and not accelerated and self.count_is_hidden() and (groups := self.own_groups()):
            layout = Layout(1, len(groups))
        return Layout(1, layout.world, hosts=layout.world) if self._is_one_worker_of_torchrun(options) else layout

    def _is_one_worker_of_torchrun(self, options: Options) -> bool:
        return self.flags.text("distributed-executor-backend") == "external_launcher" and options.replica[1] > 1

    def _with_store_cores(
        self, translation: Translation, placement: Placement, workload: Workload, layout: Layout
    ) -> Translation:
        from . import vllm_store

        if not self.can_edit_command():
            reason = "a command inside a script cannot be edited; put numalaunch directly before vllm"
            return vllm_store.not_bound(translation, "store", reason)
        translation = vllm_store.with_store_cores(translation, placement, self.flags, self.installation)
        if not workload.accelerated:
            return translation
        if obstacle := vllm_store.binding_obstacle(self.flags, self.installation, self.version, layout):
            return vllm_store.not_bound(translation, "worker", obstacle)
        return vllm_store.with_worker_cores(translation, placement, self.flags)

    def _pinned(self, placement: Placement, workload: Workload, layout: Layout) -> Translation:
        ranks = placement.ranks
        node_of = {cpu: core.node for core in placement.cores for cpu in core.cpus}
        homes = [node_of[min(rank.cpus)] for rank in ranks]
        nodes = [home if home in rank.nodes else min(rank.nodes) for home, rank in zip(homes, ranks, strict=True)]
        length = len(ranks) * layout.hosts
        env = {
            self.bind_variable: self.bind_list(placement, workload, self._positions(layout), length),
            _MEMORY_NODES: ",".join(map(str, nodes * layout.hosts)),
            **self.removed((*OPENMP_BINDING, *_COUNTS, _RESERVED, "VLLM_CPU_SIM_MULTI_NUMA")),
        }
        notes = tuple(self._memory_overrides(placement, layout, homes, nodes))
        return Translation(env, "mask" if workload.notes else "engine", notes=notes)

    def _unpinned(self, placement: Placement, layout: Layout) -> Translation:
        ranks = placement.ranks
        length = len(ranks) * layout.hosts
        env = {
            self.bind_variable: "nobind" if self.version >= (0, 11, 1) else "|".join(["all"] * length),
            **self.counts(["OMP_NUM_THREADS", *filter(self.is_set, _COUNTS)], ranks[0].threads),
            # Whoever writes nobind may mean to bind through OpenMP's own variables.
            **({} if self.implied_pin() else self.removed(OPENMP_BINDING)),
            **self.removed([_RESERVED, "VLLM_CPU_SIM_MULTI_NUMA"]),
        }
        if layout.engines > 1 and not self.is_set(_MEMORY_NODES):
            nodes = list(ranks[0].nodes)
            env[_MEMORY_NODES] = ",".join(str(nodes[index * len(nodes) // length]) for index in range(length))
        return Translation(env)

    def _positions(self, layout: Layout) -> range:
        """Where this host's groups stand in the list: before 0.20 a worker looks up its global rank."""
        first = layout.host_index * layout.ranks if self.version < (0, 20) else 0
        return range(first, first + layout.ranks)

    def _memory_overrides(
        self, placement: Placement, layout: Layout, homes: list[int], nodes: list[int]
    ) -> Iterator[Note]:
        """A worker binds to its first CPU's node if its engine's list has that, else to the first in that list."""
        per_engine = len(nodes) // layout.engines
        for index, (rank, home) in enumerate(zip(placement.ranks, homes, strict=True)):
            listed = nodes[index - index % per_engine :][:per_engine]
            bound = home if home in listed or self.version < (0, 20) else listed[0]
            spread = {core.node for core in placement.cores if core.cpus[0] in rank.cpus} if len(rank.nodes) > 1 else {}
            if bound not in rank.nodes or (len(spread) > 1 and self.version >= (0, 20)):
                yield warning(
                    "remote-memory",
                    f"vLLM binds the memory of rank {index} to node {bound} alone, not to the planned {rank.nodes}; "
                    "keep each rank on the CPUs of one node with its own memory",
                )

    def _implied_reserve(self, layout: Layout) -> dict[str, Given]:
        given = variable(self.env, _RESERVED)
        if given is None:
            return {}
        sharing = layout.ranks // layout.engines if self.version >= (0, 20) else 1
        cores = -(-given.parse(parsers.whole(0)) // sharing)
        source = _RESERVED if sharing == 1 else f"{_RESERVED}={parsers.clean(given.text)} over {sharing} ranks"
        return {"reserve": Given(str(cores), source)}

    def _own_nodes(self) -> CpuSet | None:
        """People keep two servers apart by giving each its own nodes here."""
        given = variable(self.env, _MEMORY_NODES)
        return given.parse(parsers.id_list) if given else None

    def _for_other_accelerator(self) -> bool:
        return any(build in self.build for build in _OTHER_BUILDS) or any(
            map(self.installation.release, _OTHER_PLATFORMS)
        )

    def _bypasses(self) -> Iterator[Note]:
        backends = (self.flags.text("distributed-executor-backend"), self.flags.text("data-parallel-backend"))
        in_process = parsers.clean(self.env.get("VLLM_ENABLE_V1_MULTIPROCESSING", "")) == "0"
        for found, cause in (
            ("ray" in backends, "the Ray backend"),
            ("external_launcher" in backends, "external_launcher"),
            (in_process, "VLLM_ENABLE_V1_MULTIPROCESSING=0"),
            (self.flags.is_on("data-parallel-multi-port-external-lb"), "multi-port data parallelism"),
        ):
            if found:
                yield warning(
                    "binding-bypassed",
                    f"with {cause}, vLLM does not give each worker its own part of the bind list; "
                    "leave it out, or start each worker through numalaunch --replica I/N",
                )

    def _cache_bytes(self) -> int:
        """vLLM itself reports a size that it cannot read."""
        if gib := parsers.natural(parsers.clean(self.env.get(_CACHE, ""))):
            return gib * GIB
        text = self.flags.text("kv-cache-memory-bytes")
        power = "KMGT".find(text[-1:].upper() or " ") + 1
        return int(_number(text[:-1] if power else text) * (1024 if text[-1:].isupper() else 1000) ** power)

    def _node_fraction(self) -> float:
        return _number(self.flags.text("gpu-memory-utilization")) or _DEFAULT_NODE_FRACTION


def _number(text: str) -> float:
    return float(text) if parsers.natural(text.replace(".", "", 1)) is not None else 0.0


ENGINE = Vllm
