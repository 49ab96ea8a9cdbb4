"""vLLM on CPU: a bind list and memory nodes for its workers, or a thread count where no list applies."""

import math
from collections.abc import Iterator

from ..model import parsers
from ..model.cpuset import CpuSet
from ..model.machine import Machine
from ..model.notes import Harm, Note, info, warning
from ..model.options import Options, variable
from ..model.phrases import GIB
from ..model.plan import Placement, Translation
from ..model.workload import Binding, Cache, MemoryUse, Threads, Workload
from .base import OPENMP_BINDING
from .vllm_flags import Layout, VllmCommand, backends_of, cache_bytes_of, device_ids_of, model_of

_MEMORY_NODES = "CPU_VISIBLE_MEMORY_NODES"
_RESERVED = "VLLM_CPU_NUM_OF_RESERVED_CPU"
_CACHE = "VLLM_CPU_KVCACHE_SPACE"
_MULTIPROCESSING = "VLLM_ENABLE_V1_MULTIPROCESSING"
_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_REPLACED = (_RESERVED, "VLLM_CPU_SIM_MULTI_NUMA")
_CRASHES_UNPINNED = "vLLM 0.20 crashes with nobind, so it is pinned to CPUs that others may use; upgrade to 0.21"
# The part of a node's memory that a worker takes unless it is told a size: from 0.20, and from 0.13 until then.
_DEFAULT_FRACTION = 0.92
_OLDER_FRACTION = 0.5


class CpuWorkers:
    """This plans the workers of one vLLM command on CPU."""

    def __init__(self, vllm: VllmCommand, layout: Layout) -> None:
        self.vllm = vllm
        self.layout = layout
        self.flags = vllm.flags
        self.version = vllm.version
        self.device_ids = device_ids_of(self.flags)
        self.is_sole = layout.world * layout.engines == 1 and backends_of(self.flags) <= {"", "uni"}

        # With multiprocessing off, a sole worker runs "in process", inside EngineCore, and follows no bind list.
        # Before 0.22 the variable changes nothing about the workers.
        multiprocessing_is_off = parsers.clean(vllm.env.get(_MULTIPROCESSING, "")) == "0"
        self.told_in_process = multiprocessing_is_off and self.version >= (0, 22)
        launcher_may_choose = vllm.is_known_server() and not vllm.is_set(_MULTIPROCESSING) and self.version >= (0, 30)
        self.may_be_in_process = self.is_sole and (launcher_may_choose or self.told_in_process)

    def workload(self, common: Workload, options: Options) -> Workload:
        """Add to the common workload what vLLM needs on CPU."""
        vllm = self.vllm
        bypasses = tuple(self._bypasses())
        inherited = self._inherited_reserve() if options.reserve is None else None
        return self._with_memory(common)._replace(
            reserve=common.reserve if inherited is None else inherited,
            reserve_is_inherited=inherited is not None,
            implied=vllm.implied_pin(),
            lockstep=not bypasses,
            notes=bypasses,
            binding=Binding(
                own_list=vllm.own_list(self._positions()),
                pins_threads=not bypasses,
                only_nodes=self._own_nodes(),
                must_pin=_CRASHES_UNPINNED if self.version[:2] == (0, 20) else "",
            ),
            threads=Threads(
                preset=vllm.preset("OMP_NUM_THREADS"),
                from_list=True,
                # An inherited reserve of one core fits two, so it is kept.
                fills_two_cores=self.may_be_in_process and common.reserve == 1 and inherited != 1,
            ),
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        """Return the variables that put the workers on a placement."""
        translation = self._pinned(placement, workload) if placement.pinned else self._unpinned(placement)
        if placement.cache_gib:
            translation = translation._replace(env={**translation.env, _CACHE: str(placement.cache_gib)})
        if not self.may_be_in_process:
            return translation
        if self.told_in_process or _gains_in_process(placement, machine, workload, options):
            return self._in_process(translation, placement)
        return translation

    def _in_process(self, translation: Translation, placement: Placement) -> Translation:
        """Keep the sole worker inside EngineCore, where only a thread count and the mask hold it."""
        env = dict(translation.env)
        if placement.pinned:
            # The bind list stays beside the count, for a build that starts a worker regardless.
            env["OMP_NUM_THREADS"] = str(placement.ranks[0].threads)
        if not self.told_in_process:
            env[_MULTIPROCESSING] = "0"
            message = f"the worker stays inside EngineCore, so no CPU goes to polling; {_MULTIPROCESSING}=1 undoes it"
            translation = translation.noted(info("in-process", message, logged=True))
        return translation._replace(env=env, enforced_by="mask")

    def _with_memory(self, common: Workload) -> Workload:
        """Add the size of each worker's weights and of its KV cache to a workload."""
        flags = self.flags
        weights = self.vllm.installation.weights(model_of(flags), flags.text("revision"), flags.text("download-dir"))
        # Checkpoints hold 16-bit numbers as a rule.
        widening = 2 if flags.text("dtype") in ("float32", "float") else 1
        has_nodes = self.layout.engines > 1 or self.vllm.is_set(_MEMORY_NODES) or bool(self.device_ids)
        memory = MemoryUse(
            interleaves=True,
            rebinds=True,
            crowds_first_node=self.version >= (0, 20) and not has_nodes,
            weight_bytes=weights.size * widening // self.layout.world,
        )
        return common._replace(heads=weights.heads, memory=memory, cache=self._cache())

    def _cache(self) -> Cache:
        """Return the size that each worker's KV cache is set to, or else the part of a node that it will take."""
        gibibytes = parsers.natural(parsers.clean(self.vllm.env.get(_CACHE, ""))) or 0
        size = gibibytes * GIB or cache_bytes_of(self.flags)
        own_fraction = 0.0  # releases before 0.20 ignore the flag
        if self.version >= (0, 20):
            own_fraction = parsers.decimal(self.flags.text("gpu-memory-utilization"))
            fraction = own_fraction or _DEFAULT_FRACTION
        elif self.version >= (0, 13):
            fraction = _OLDER_FRACTION
        else:
            fraction = 0.0  # it takes a fixed 4 GiB
        chosen_by_user = own_fraction or self.vllm.is_set(_CACHE) or self.flags.get("kv-cache-memory-bytes")
        return Cache(
            variable=_CACHE,
            size=size,
            node_fraction=0.0 if size else fraction,
            sees_limit=self.version >= (0, 30),
            is_open=not chosen_by_user,
        )

    def _pinned(self, placement: Placement, workload: Workload) -> Translation:
        """Give each worker its CPUs and its memory node, and remove the variables that would override them."""
        ranks = placement.ranks
        node_of = {cpu: core.node for core in placement.cores for cpu in core.cpus}
        homes = [node_of[min(rank.cpus)] for rank in ranks]
        nodes = [home if home in rank.nodes else min(rank.nodes) for home, rank in zip(homes, ranks, strict=True)]

        # The list repeats this host's groups for each host. From 0.20, a host that only follows an engine does not
        # pick its part of the list, and asserts that there is no more.
        takes_only_its_own = self.layout.follows_an_engine and self.version >= (0, 20)
        hosts = 1 if takes_only_its_own else self.layout.hosts
        groups = self.vllm.bind_list(placement, workload, self._positions(), len(ranks) * hosts)
        if hosts != self.layout.hosts:
            groups = "|".join(groups.split("|")[: len(ranks)])

        env = {
            self.vllm.bind_variable: groups,
            _MEMORY_NODES: ",".join(map(str, self._as_indexed(nodes * hosts))),
            **self.vllm.removed((*OPENMP_BINDING, *_COUNTS, *_REPLACED)),
        }
        notes = tuple(self._memory_overrides(placement, homes, nodes))
        return Translation(env, "engine" if workload.binding.pins_threads else "mask", notes=notes)

    def _unpinned(self, placement: Placement) -> Translation:
        """Turn vLLM's binding off, and give the workers a thread count."""
        vllm = self.vllm
        rank = placement.ranks[0]
        workers = len(placement.ranks) * self.layout.hosts
        knows_nobind = self.version >= (0, 11, 1)
        env: dict[str, str | None] = {vllm.bind_variable: "nobind" if knows_nobind else "|".join(["all"] * workers)}
        env |= vllm.counts(["OMP_NUM_THREADS", *filter(vllm.is_set, _COUNTS)], rank.threads)
        if not vllm.implied_pin():  # whoever writes nobind may mean to bind through OpenMP's own variables
            env |= vllm.removed(OPENMP_BINDING)
        env |= vllm.removed(_REPLACED)

        nodes = list(rank.nodes)
        if self._needs_memory_nodes(nodes):
            spread = [nodes[index * len(nodes) // workers] for index in range(workers)]
            env[_MEMORY_NODES] = ",".join(map(str, self._as_indexed(spread)))
        return Translation(env)

    def _needs_memory_nodes(self, planned: list[int]) -> bool:
        """Return whether unpinned workers might bind their memory outside the planned nodes unless told."""
        if own := self._own_nodes():
            return own.isdisjoint(planned)
        return self.layout.engines > 1  # vLLM would give engine i node i

    def _as_indexed(self, nodes: list[int]) -> list[int]:
        """Order the nodes as the workers look them up: with --device-ids, each reads the entry that its id names."""
        if not self.device_ids:
            return nodes
        by_id = dict(zip(self.device_ids, nodes, strict=False))
        return [by_id.get(index, nodes[0]) for index in range(max(self.device_ids) + 1)]

    def _own_nodes(self) -> CpuSet | None:
        """Return the memory nodes that the user named, as people do to keep two servers apart."""
        given = variable(self.vllm.env, _MEMORY_NODES)
        if given is None:
            return CpuSet(self.device_ids) or None
        listed = given.parse(parsers.id_list)
        # On CPU, --device-ids picks entries of that list.
        entries = parsers.clean(given.text).split(",")
        picked = (parsers.natural(entries[index].strip()) for index in self.device_ids if index < len(entries))
        return CpuSet(node for node in picked if node is not None) or listed

    def _positions(self) -> range:
        """Return where this host's groups stand in the list. Before 0.20 a worker looks up its global rank."""
        first = self.layout.host_index * self.layout.ranks if self.version < (0, 20) else 0
        return range(first, first + self.layout.ranks)

    def _memory_overrides(self, placement: Placement, homes: list[int], nodes: list[int]) -> Iterator[Note]:
        """Warn of each worker that will bind its memory elsewhere than planned.

        A worker binds to the node of its first CPU if its engine lists that node, and otherwise to the first node that
        its engine lists.
        """
        per_engine = len(nodes) // self.layout.engines
        for index, (rank, home) in enumerate(zip(placement.ranks, homes, strict=True)):
            first = index // per_engine * per_engine
            listed = nodes[first : first + per_engine]
            bound = home if home in listed or self.version < (0, 20) else listed[0]
            spans_nodes = len(rank.nodes) > 1 and len(placement.nodes_of_cpus(rank.cpus)) > 1
            if bound not in rank.nodes or (spans_nodes and self.version >= (0, 20)):
                yield warning(
                    "remote-memory",
                    f"vLLM binds the memory of rank {index} to node {bound} alone, not to the planned {rank.nodes}; "
                    "keep each rank on the CPUs of one node with its own memory",
                )

    def _inherited_reserve(self) -> int | None:
        """Return each rank's part of vLLM's own reserve, which from 0.20 is a total for an engine's ranks."""
        given = variable(self.vllm.env, _RESERVED)
        if given is None:
            return None
        sharing = self.layout.ranks // self.layout.engines if self.version >= (0, 20) else 1
        return math.ceil(given.parse(parsers.whole(0)) / sharing)

    def _bypasses(self) -> Iterator[Note]:
        """Name each setting under which the workers do not follow the bind list."""
        # Several workers get processes of their own, and the list, whatever the variable says.
        if self.told_in_process and self.is_sole:
            yield info("binding-bypassed", f"with {_MULTIPROCESSING}=0 no bind list applies, so only the mask holds")

        backends = backends_of(self.flags)
        causes = []
        if "ray" in backends:
            causes.append("the Ray backend")
        if "external_launcher" in backends:
            causes.append("external_launcher")
        has_several_sole_workers = self.layout.world == 1 and self.layout.engines > 1
        if self.told_in_process and has_several_sole_workers:
            causes.append(f"{_MULTIPROCESSING}=0")
        if self.flags.is_on("data-parallel-multi-port-external-lb"):
            causes.append("multi-port data parallelism")
        for cause in causes:
            message = (
                f"with {cause}, vLLM does not give each worker its own part of the bind list; "
                "leave it out, or start each worker through numalaunch --replica I/N"
            )
            yield warning("binding-bypassed", message, Harm.RANKS_NOT_APART)


def _gains_in_process(placement: Placement, machine: Machine, workload: Workload, options: Options) -> bool:
    """Return whether the worker is better off inside EngineCore.

    EngineCore keeps a whole CPU busy by polling a separate worker. That CPU is missed under a CPU budget, and in a
    share of two cores.
    """
    if not placement.pinned:
        return bool(machine.quota or options.num_cpus)
    cores = [core for core in placement.cores if not placement.affinity.isdisjoint(core.cpus)]
    both_compute = len(cores) == 2 and not any(placement.ranks[0].cpus.isdisjoint(core.cpus) for core in cores)
    return both_compute and not workload.binding.own_list and placement.affinity.isdisjoint(machine.isolated)
