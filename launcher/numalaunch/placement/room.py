"""How much memory each rank can have, the cache size that follows from that, and whether the known need fits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..model.cpuset import CpuSet
from ..model.machine import Machine
from ..model.phrases import GIB, gibibytes
from ..model.plan import Harm, Note, Placement, Rank, Workload, info, warning

_HEADROOM = 0.8  # of a rank's memory, what its weights, its cache and its runtime may fill
_RUNTIME_BYTES = GIB


@dataclass(frozen=True)
class Room:
    """What each of so many ranks can have of some nodes, or of the cgroup's limit if `nodes` is None."""

    size: float
    ranks: int
    nodes: CpuSet | None
    total: int
    available: int

    def __str__(self) -> str:
        return f"node {self.nodes}" if self.nodes else f"the cgroup's {gibibytes(self.total)} limit"


def rooms(placement: Placement, machine: Machine, *, cautious: bool = True) -> list[Room]:
    """To choose a size by. Replicas divide one set of CPUs, so they are taken to share its memory limit too."""
    return [*_node_rooms(placement, machine, cautious=cautious), *_limit_room(machine, len(placement.shares))]


def holds_a_copy(placement: Placement, machine: Machine, workload: Workload) -> bool:
    """Whether each rank is known to have room for weights of its own, which the kernel cannot reclaim."""
    return workload.memory.weight_bytes <= _HEADROOM * min((room.size for room in rooms(placement, machine)), default=0)


def fit(placement: Placement, machine: Machine, workload: Workload) -> tuple[bool, int, list[Note]]:
    """Whether the ranks fit their nodes, the cache size in GiB that they must be given or 0, and the notes."""
    if workload.cache.node_fraction:
        placement = _on_single_nodes(placement)
    shared = rooms(placement, machine)
    notes, cache_gib = [], 0
    if workload.cache.is_open and (overfull := _overfull(shared, machine, workload)):
        part = min(room.size for room in rooms(placement, machine, cautious=False))
        cache_gib = max(1, _cache_within(min(room.size for room in shared), part, workload))
        message = (
            f"set {workload.cache.variable}={cache_gib}, since {_overfill(overfull, workload)}; "
            "set it yourself for another size"
        )
        notes.append(info("cache-size", message, logged=True))
        workload = workload.with_cache(cache_gib)
    # Other replicas may hold their memory already, or have limits of their own, and then a warning would be false.
    certain = [*_node_rooms(placement, machine, cautious=False), *_limit_room(machine, len(placement.ranks))]
    problems = [(room, _problem(room, certain, machine, workload)) for room in certain]
    remedy = _remedy(min((room.size for room in certain), default=0), workload)
    notes += [
        warning("memory-does-not-fit", f"{problem}; {remedy}", Harm.OUT_OF_MEMORY) for _, problem in problems if problem
    ]
    return not any(problem and room.nodes for room, problem in problems), cache_gib, notes


def _node_rooms(placement: Placement, machine: Machine, *, cautious: bool) -> Iterator[Room]:
    mine, everyone = _loads(placement.ranks), _loads(placement.shares)
    for nodes in dict.fromkeys(rank.nodes for rank in placement.ranks):
        totals, free = ({id: getattr(machine.nodes[id], name) for id in nodes} for name in ("total", "available"))
        if nodes and None not in (*totals.values(), *free.values()):
            size = 0.0
            for id in nodes:
                # A cautious guess counts other replicas as started only as far as the memory in use could hold them.
                started = (
                    int((1 - free[id] / max(1, totals[id])) * everyone[id] / _HEADROOM) if cautious else everyone[id]
                )
                size += min(free[id] / max(mine[id], everyone[id] - started), totals[id] / everyone[id]) / len(nodes)
            ranks = sum(not nodes.isdisjoint(rank.nodes) for rank in placement.shares)
            yield Room(size, ranks, nodes, sum(totals.values()), sum(free.values()))


def _limit_room(machine: Machine, ranks: int) -> list[Room]:
    limit = machine.memory_limit
    return [Room(limit / ranks, ranks, None, limit, limit)] if limit and ranks else []


def _loads(ranks: Sequence[Rank]) -> dict[int, float]:
    """How many ranks each node holds, where a rank on several nodes spreads evenly over them."""
    loads: dict[int, float] = {}
    for rank in ranks:
        for node in rank.nodes:
            loads[node] = loads.get(node, 0) + 1 / len(rank.nodes)
    return loads


def _on_single_nodes(placement: Placement) -> Placement:
    """An engine that takes a part of its node binds each rank to one: its first, or unpinned, each in turn."""

    def bound(index: int, rank: Rank) -> Rank:
        nodes, count = list(rank.nodes), len(placement.ranks)
        return replace(rank, nodes=CpuSet([nodes[0 if placement.pinned else index % count * len(nodes) // count]]))

    ranks, shares = (tuple(bound(*pair) for pair in enumerate(each)) for each in (placement.ranks, placement.shares))
    return replace(placement, ranks=ranks, shares=shares)


def _overfull(among: Sequence[Room], machine: Machine, workload: Workload) -> Room | None:
    return next((room for room in among if _overfills(room, among, machine, workload)), None)


def _overfills(room: Room, among: Sequence[Room], machine: Machine, workload: Workload) -> bool:
    """Whether the ranks' own choice of size would leave nothing of this room."""
    whole = room.total if room.nodes else max((each.total for each in among if each.nodes), default=0)
    if workload.cache.sees_limit and machine.visible_memory_limit:
        whole = min(whole or machine.visible_memory_limit, machine.visible_memory_limit)
    return room.ranks * workload.cache.node_fraction * whole >= room.total > 0


def _overfill(room: Room, workload: Workload) -> str:
    part = f"{workload.cache.node_fraction:.0%} of the memory that it sees"
    if room.ranks == 1:
        return f"the rank would take {part}, which is over {room}"
    return f"{room.ranks} ranks share {room}, and each would take {part}"


def _problem(room: Room, among: Sequence[Room], machine: Machine, workload: Workload) -> str:
    if workload.cache.size + workload.memory.weight_bytes <= room.size:
        return _overfill(room, workload) if _overfills(room, among, machine, workload) else ""
    sizes = {"KV cache": workload.cache.size, "weights": workload.memory.weight_bytes}
    parts = " and ".join(f"{gibibytes(size)} of {name}" for name, size in sizes.items() if size)
    needs = f"1 rank needs {parts}" if room.ranks == 1 else f"{room.ranks} ranks need {parts} each"
    if room.nodes:
        return f"{needs} on {room}, which has {gibibytes(room.available)} free or reclaimable"
    return f"{needs}, over {room}"


def _cache_within(size: float, part: float, workload: Workload) -> int:
    """In GiB. Weights that are yet to be downloaded are left half of the rank's part."""
    spare = size * _HEADROOM - workload.memory.weight_bytes - _RUNTIME_BYTES
    return int((spare if workload.memory.weight_bytes else min(spare, part / 2)) / GIB)


def _remedy(size: float, workload: Workload) -> str:
    cache = _cache_within(size, size, workload)
    fits = workload.cache.variable and cache > 0
    return f"set {workload.cache.variable}={cache} or less" if fits else "allow more memory or more nodes"
