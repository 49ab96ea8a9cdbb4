"""vLLM: a bind list and memory nodes on CPU; on accelerators only the process mask, unless store cores are wanted."""

from __future__ import annotations

from ..command.installation import Unreadable
from ..model import parsers
from ..model.cpuset import CpuSet
from ..model.options import Given, variable
from ..model.phrases import GIB
from ..model.plan import Note, Translation, Workload, info, warning
from .base import OPENMP_BINDING
from .binding import BindingEngine
from .vllm_flags import Layout, has_rank_flag, layout_of, model_of, read_flags

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..command.installation import Host
    from ..command.program import Target
    from ..model.machine import Machine
    from ..model.options import Options
    from ..model.plan import Placement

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
    bind_variable = "VLLM_CPU_OMP_THREADS_BIND"

    def __init__(self, target: Target, host: Host) -> None:
        super().__init__(target, host)
        self.unreadable = ""
        try:
            self.flags = read_flags(target, host)
        except Unreadable as path:
            self.flags, self.unreadable = read_flags(target, host, config=False), f"{path} cannot be read yet"
        release = host.release("vllm")
        self.build = release.build if release else ""
        # A build from a shallow clone calls itself 0.1.dev.
        self.version = release.number if release and release.number >= (0, 2) else _NEWEST

    def set_to_cpu(self) -> bool:
        device = parsers.clean(self.env.get("VLLM_TARGET_DEVICE", "")).lower()
        return "cpu" in self.build or "cpu" in (device, self.flags.text("device"))

    def device_indices(self) -> list[int] | None:
        indices = [parsers.natural(word.strip()) for word in self.flags.text("device-ids").split(",")]
        return None if None in indices else [index or 0 for index in indices]

    def workload(self, options: Options, accelerated: bool) -> Workload:
        self.layout = layout_of(self.flags, options.ranks)
        if not options.ranks and (self.unreadable or self.hides_ranks(has_rank_flag(self.flags))):
            if accelerated or not self.own_groups():
                return self.left_alone(self.unreadable)
            self.layout = Layout(1, len(self.own_groups()))
        if self.flags.text("distributed-executor-backend") == "external_launcher" and options.replica[1] > 1:
            # torchrun starts the workers, and this process is one of them.
            self.layout, self.takes_first_devices = Layout(1, self.layout.world, hosts=self.layout.world), False
        if not self.layout.ranks:
            return Workload(ranks=0, notes=(info("no-local-workers", "this vLLM runs no worker here"),))
        connector = self.flags.get("kv-transfer-config") or "kv-transfer-config" in self.flags.dotted
        common = Workload(self.layout.ranks, reserve=2 if connector else 1, span="node")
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
            implied={**self.implied_pin(), **(self._implied_reserve() if options.reserve is None else {})},
            own_list=self.own_list(self._positions()),
            preset_threads=self.preset("OMP_NUM_THREADS"),
            counts_from_list=True,
            only_nodes=self._own_nodes(),
            lockstep=not bypass,
            must_pin="vLLM 0.20 crashes with nobind, so it is pinned to CPUs that others may use; upgrade to 0.21"
            if self.version[:2] == (0, 20)
            else "",
            interleaves=True,
            rebinds_memory=True,
            crowds_first_node=self.version >= (0, 20) and self.layout.engines == 1 and not self.is_set(_MEMORY_NODES),
            cache_variable=_CACHE,
            cache_bytes=cache,
            weight_bytes=self.host.weight_bytes(model) // self.layout.world if (model := model_of(self.flags)) else 0,
            node_fraction=self._node_fraction() if not cache and self.version >= (0, 20) else 0.0,
            notes=bypass,
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload) -> Translation:
        if workload.accelerated:
            translation = Translation()
        else:
            translation = self._pinned(placement, workload) if placement.pinned else self._unpinned(placement)
        if any(rank.store for rank in placement.ranks):
            from .vllm_store import with_store_cores

            return with_store_cores(self, translation.replace(takes_store=True), placement, workload)
        return translation

    def _pinned(self, placement: Placement, workload: Workload) -> Translation:
        ranks = placement.ranks
        node_of = {cpu: core.node for core in placement.cores for cpu in core.cpus}
        homes = [node_of[min(rank.cpus)] for rank in ranks]
        nodes = [home if home in rank.nodes else min(rank.nodes) for home, rank in zip(homes, ranks, strict=True)]
        length = len(ranks) * self.layout.hosts
        env = {
            self.bind_variable: self.bind_list(placement, workload, self._positions(), length),
            _MEMORY_NODES: ",".join(map(str, nodes * self.layout.hosts)),
            **self.removed((*OPENMP_BINDING, *_COUNTS, _RESERVED, "VLLM_CPU_SIM_MULTI_NUMA")),
        }
        notes = tuple(self._memory_overrides(placement, homes, nodes))
        return Translation(env, "mask" if workload.notes else "engine", notes=notes)

    def _unpinned(self, placement: Placement) -> Translation:
        ranks = placement.ranks
        length = len(ranks) * self.layout.hosts
        env = {
            self.bind_variable: "nobind" if self.version >= (0, 11, 1) else "|".join(["all"] * length),
            **self.counts(["OMP_NUM_THREADS", *filter(self.is_set, _COUNTS)], ranks[0].threads),
            # Whoever writes nobind may mean to bind through OpenMP's own variables.
            **({} if self.implied_pin() else self.removed(OPENMP_BINDING)),
            **self.removed([_RESERVED, "VLLM_CPU_SIM_MULTI_NUMA"]),
        }
        if self.layout.engines > 1 and not self.is_set(_MEMORY_NODES):
            nodes = list(ranks[0].nodes)
            env[_MEMORY_NODES] = ",".join(str(nodes[index * len(nodes) // length]) for index in range(length))
        return Translation(env)

    def _positions(self) -> range:
        """Where this host's groups stand in the list: before 0.20 a worker looks up its global rank."""
        first = self.layout.host_index * self.layout.ranks if self.version < (0, 20) else 0
        return range(first, first + self.layout.ranks)

    def _memory_overrides(self, placement: Placement, homes: list[int], nodes: list[int]) -> Iterator[Note]:
        """A worker binds to its first CPU's node if its engine's list has that, else to the first in that list."""
        per_engine = len(nodes) // self.layout.engines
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

    def _implied_reserve(self) -> dict[str, Given]:
        given = variable(self.env, _RESERVED)
        if given is None:
            return {}
        sharing = self.layout.ranks // self.layout.engines if self.version >= (0, 20) else 1
        cores = -(-given.parse(parsers.whole(0)) // sharing)
        source = _RESERVED if sharing == 1 else f"{_RESERVED}={parsers.clean(given.text)} over {sharing} ranks"
        return {"reserve": Given(str(cores), source)}

    def _own_nodes(self) -> CpuSet | None:
        """People keep two servers apart by giving each its own nodes here."""
        given = variable(self.env, _MEMORY_NODES)
        return given.parse(parsers.id_list) if given else None

    def _for_other_accelerator(self) -> bool:
        return any(build in self.build for build in _OTHER_BUILDS) or any(map(self.host.release, _OTHER_PLATFORMS))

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
