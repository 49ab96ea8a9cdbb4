"""vLLM on CPU: a bind list and memory nodes for its workers, or a thread count where no list applies."""

import math
from collections.abc import Iterator

from ..model import parsers
from ..model.cpuset import CpuSet
from ..model.machine import Machine
from ..model.options import Options, variable
from ..model.phrases import GIB
from ..model.plan import (
    Binding,
    Cache,
    Harm,
    MemoryUse,
    Note,
    Placement,
    Threads,
    Translation,
    Workload,
    info,
    warning,
)
from .base import OPENMP_BINDING
from .vllm_flags import Layout, VllmCommand, backends_of, cache_bytes_of, device_ids_of, model_of

_MEMORY_NODES = "CPU_VISIBLE_MEMORY_NODES"
_RESERVED = "VLLM_CPU_NUM_OF_RESERVED_CPU"
_CACHE = "VLLM_CPU_KVCACHE_SPACE"
_MULTIPROCESSING = "VLLM_ENABLE_V1_MULTIPROCESSING"
_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_REPLACED = (_RESERVED, "VLLM_CPU_SIM_MULTI_NUMA")
_CRASHES_UNPINNED = "vLLM 0.20 crashes with nobind, so it is pinned to CPUs that others may use; upgrade to 0.21"


class CpuWorkers:
    """The workers of one vLLM command on CPU."""

    def __init__(self, vllm: VllmCommand, layout: Layout) -> None:
        self.vllm, self.layout, self.flags, self.version = vllm, layout, vllm.flags, vllm.version
        self.device_ids = device_ids_of(self.flags)
        # Before 0.22 the variable changes nothing about the workers.
        self.told_in_process = parsers.clean(vllm.env.get(_MULTIPROCESSING, "")) == "0" and self.version >= (0, 22)
        self.is_sole = layout.world * layout.engines == 1 and backends_of(self.flags) <= {"", "uni"}
        untold = vllm.is_known_server() and not vllm.is_set(_MULTIPROCESSING) and self.version >= (0, 30)
        self.may_be_in_process = self.is_sole and (untold or self.told_in_process)

    def workload(self, common: Workload, options: Options) -> Workload:
        vllm, bypasses = self.vllm, tuple(self._bypasses())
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
        translation = self._pinned(placement, workload) if placement.pinned else self._unpinned(placement)
        env = dict(translation.env)
        if placement.cache_gib:
            env[_CACHE] = str(placement.cache_gib)
        if self.may_be_in_process and (
            self.told_in_process or _gains_in_process(placement, machine, workload, options)
        ):
            if placement.pinned:
                # No list applies there. It stays all the same, for a build that starts a worker regardless.
                env["OMP_NUM_THREADS"] = str(placement.ranks[0].threads)
            translation = translation._replace(enforced_by="mask")
            if not self.told_in_process:
                env[_MULTIPROCESSING] = "0"
                message = (
                    f"the worker stays inside EngineCore, so no CPU goes to polling; {_MULTIPROCESSING}=1 undoes it"
                )
                translation = translation.noted(info("in-process", message, logged=True))
        return translation._replace(env=env)

    def _with_memory(self, common: Workload) -> Workload:
        vllm, flags = self.vllm, self.flags
        weights = vllm.installation.weights(model_of(flags), flags.text("revision"), flags.text("download-dir"))
        cache = (parsers.natural(parsers.clean(vllm.env.get(_CACHE, ""))) or 0) * GIB or cache_bytes_of(flags)
        # Releases before 0.20 ignore the flag, and take half of a node, or a fixed 4 GiB before 0.13.
        own_fraction, fraction = 0.0, 0.5 if self.version >= (0, 13) else 0.0
        if self.version >= (0, 20):
            own_fraction = parsers.decimal(flags.text("gpu-memory-utilization"))
            fraction = own_fraction or 0.92
        # Checkpoints hold 16-bit numbers as a rule.
        widening = 2 if flags.text("dtype") in ("float32", "float") else 1
        has_nodes = self.layout.engines > 1 or vllm.is_set(_MEMORY_NODES) or bool(self.device_ids)
        return common._replace(
            heads=weights.heads,
            memory=MemoryUse(
                interleaves=True,
                rebinds=True,
                crowds_first_node=self.version >= (0, 20) and not has_nodes,
                weight_bytes=weights.size * widening // self.layout.world,
            ),
            cache=Cache(
                variable=_CACHE,
                size=cache,
                node_fraction=0.0 if cache else fraction,
                sees_limit=self.version >= (0, 30),
                is_open=not (own_fraction or vllm.is_set(_CACHE) or flags.get("kv-cache-memory-bytes")),
            ),
        )

    def _pinned(self, placement: Placement, workload: Workload) -> Translation:
        ranks, layout = placement.ranks, self.layout
        node_of = {cpu: core.node for core in placement.cores for cpu in core.cpus}
        homes = [node_of[min(rank.cpus)] for rank in ranks]
        nodes = [home if home in rank.nodes else min(rank.nodes) for home, rank in zip(homes, ranks, strict=True)]
        # From 0.20 such a follower does not pick its part of the list, and asserts that there is no more.
        hosts = 1 if layout.follows_an_engine and self.version >= (0, 20) else layout.hosts
        groups = self.vllm.bind_list(placement, workload, self._positions(), len(ranks) * hosts)
        env = {
            self.vllm.bind_variable: groups if hosts == layout.hosts else "|".join(groups.split("|")[: len(ranks)]),
            _MEMORY_NODES: ",".join(map(str, self._as_indexed(nodes * hosts))),
            **self.vllm.removed((*OPENMP_BINDING, *_COUNTS, *_REPLACED)),
        }
        notes = tuple(self._memory_overrides(placement, homes, nodes))
        return Translation(env, "engine" if workload.binding.pins_threads else "mask", notes=notes)

    def _unpinned(self, placement: Placement) -> Translation:
        vllm, ranks = self.vllm, placement.ranks
        length = len(ranks) * self.layout.hosts
        env = {
            vllm.bind_variable: "nobind" if self.version >= (0, 11, 1) else "|".join(["all"] * length),
            **vllm.counts(["OMP_NUM_THREADS", *filter(vllm.is_set, _COUNTS)], ranks[0].threads),
            # Whoever writes nobind may mean to bind through OpenMP's own variables.
            **({} if vllm.implied_pin() else vllm.removed(OPENMP_BINDING)),
            **vllm.removed(_REPLACED),
        }
        own, nodes = self._own_nodes(), list(ranks[0].nodes)
        needs_nodes = own.isdisjoint(nodes) if own else self.layout.engines > 1
        if needs_nodes:
            spread = [nodes[index * len(nodes) // length] for index in range(length)]
            env[_MEMORY_NODES] = ",".join(map(str, self._as_indexed(spread)))
        return Translation(env)

    def _as_indexed(self, nodes: list[int]) -> list[int]:
        """Order the nodes as the workers look them up: with --device-ids, each reads the entry that its id names."""
        if not self.device_ids:
            return nodes
        by_id = dict(zip(self.device_ids, nodes, strict=False))
        return [by_id.get(index, nodes[0]) for index in range(max(self.device_ids) + 1)]

    def _own_nodes(self) -> CpuSet | None:
        """The nodes that the user named, as people do to keep two servers apart."""
        given = variable(self.vllm.env, _MEMORY_NODES)
        if given is None:
            return CpuSet(self.device_ids) or None
        nodes, words = given.parse(parsers.id_list), parsers.clean(given.text).split(",")
        chosen = (parsers.natural(words[id].strip()) for id in self.device_ids if id < len(words))
        return CpuSet(node for node in chosen if node is not None) or nodes

    def _positions(self) -> range:
        """Where this host's groups stand in the list: before 0.20 a worker looks up its global rank."""
        first = self.layout.host_index * self.layout.ranks if self.version < (0, 20) else 0
        return range(first, first + self.layout.ranks)

    def _memory_overrides(self, placement: Placement, homes: list[int], nodes: list[int]) -> Iterator[Note]:
        """Warn of a worker's own binding: to its first CPU's node if its engine lists that, else to the first."""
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
        """Each rank's part of vLLM's own variable, which from 0.20 is a total for the ranks of an engine."""
        given = variable(self.vllm.env, _RESERVED)
        if given is None:
            return None
        sharing = self.layout.ranks // self.layout.engines if self.version >= (0, 20) else 1
        return math.ceil(given.parse(parsers.whole(0)) / sharing)

    def _bypasses(self) -> Iterator[Note]:
        backends = backends_of(self.flags)
        # Several workers get processes of their own, and the list, whatever the variable says.
        if self.told_in_process and self.is_sole:
            yield info("binding-bypassed", f"with {_MULTIPROCESSING}=0 no bind list applies, so only the mask holds")
        for found, cause in (
            ("ray" in backends, "the Ray backend"),
            ("external_launcher" in backends, "external_launcher"),
            (self.told_in_process and self.layout.world == 1 < self.layout.engines, f"{_MULTIPROCESSING}=0"),
            (self.flags.is_on("data-parallel-multi-port-external-lb"), "multi-port data parallelism"),
        ):
            if found:
                yield warning(
                    "binding-bypassed",
                    f"with {cause}, vLLM does not give each worker its own part of the bind list; "
                    "leave it out, or start each worker through numalaunch --replica I/N",
                    Harm.RANKS_NOT_APART,
                )


def _gains_in_process(placement: Placement, machine: Machine, workload: Workload, options: Options) -> bool:
    """Whether the CPU on which EngineCore polls a separate worker is missed: under a budget, or on two cores."""
    if not placement.pinned:
        return bool(machine.quota or options.num_cpus)
    cores = [core for core in placement.cores if not placement.affinity.isdisjoint(core.cpus)]
    both_compute = len(cores) == 2 and not any(placement.ranks[0].cpus.isdisjoint(core.cpus) for core in cores)
    return both_compute and not workload.binding.own_list and placement.affinity.isdisjoint(machine.isolated)
