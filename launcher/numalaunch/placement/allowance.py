"""How much memory each rank can have, the cache size that follows from that, and whether the known need fits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..model.cpuset import CpuSet
from ..model.machine import Machine, Node
from ..model.notes import Harm, Note, info, warning
from ..model.phrases import GIB, gibibytes
from ..model.plan import Placement, Rank
from ..model.workload import Workload

# The part of a rank's memory that its weights, its cache and its runtime may fill.
_HEADROOM = 0.8
# What a rank is taken to need beside its weights and its cache.
_RUNTIME_BYTES = GIB


class Allowance(NamedTuple):
    """The bytes that each of so many ranks can have of some nodes, or of the cgroup's limit if `nodes` is None."""

    size: float
    ranks: int
    nodes: CpuSet | None
    total: int
    available: int
    # Below 1 where a lease has only some of the nodes' cores.
    part: float = 1.0

    def __str__(self) -> str:
        if self.part < 1:
            return f"the lease's {gibibytes(self.part * self.total)} of node {self.nodes}"
        return f"node {self.nodes}" if self.nodes else f"the cgroup's {gibibytes(self.total)} limit"


class Sizes(NamedTuple):
    """Whether the ranks fit their nodes, and the cache size in GiB that each must be given, or 0."""

    fits_its_nodes: bool = True
    cache_gib: int = 0
    notes: tuple[Note, ...] = ()


def allowances(placement: Placement, machine: Machine, *, cautious: bool = True) -> list[Allowance]:
    """Return all that bounds a size that the launcher chooses. Replicas are taken to share the cgroup's limit."""
    return _of_nodes(placement, machine, cautious=cautious) + _of_limit(machine, len(placement.shares))


def holds_a_copy(placement: Placement, machine: Machine, workload: Workload) -> bool:
    """Return whether each rank is known to have room for weights of its own, which the kernel cannot reclaim."""
    return workload.memory.weight_bytes <= _HEADROOM * _smallest(allowances(placement, machine))


def is_known_to_fit(placement: Placement, machine: Machine, workload: Workload) -> bool:
    """Return whether the most that each rank can take is known, and its nodes have that much to spare."""
    most = workload.memory.most_bytes
    room = _smallest(_of_nodes(placement, machine, cautious=True))
    return most > 0 and most + _RUNTIME_BYTES <= _HEADROOM * room


def check_sizes(placement: Placement, machine: Machine, workload: Workload) -> Sizes:
    """Compare what the ranks will take with what they can have, where both are known."""
    need_is_known = workload.cache.size or workload.memory.weight_bytes or workload.cache.node_fraction
    room_is_known = machine.memory_limit or any(node.total for node in machine.nodes.values())
    if not (need_is_known and room_is_known):
        return Sizes()
    if workload.cache.node_fraction:
        placement = _on_single_nodes(placement)
    notes = []
    cache_gib = 0
    fits_its_nodes = True
    cautious = allowances(placement, machine)
    overfills = [why for each in cautious if (why := _overfill(each, cautious, machine, workload))]
    if workload.cache.is_open and overfills:
        at_best = _smallest(allowances(placement, machine, cautious=False))
        cache_gib = max(1, _cache_within(_smallest(cautious), at_best, workload))
        message = f"set {workload.cache.variable}={cache_gib}, since {overfills[0]}; set it yourself for another size"
        notes.append(info("cache-size", message, logged=True))
        workload = workload.with_cache(cache_gib)
    # Other replicas may hold their memory already, or have limits of their own, and then a warning would be false.
    certain = _of_nodes(placement, machine, cautious=False) + _of_limit(machine, len(placement.ranks))
    remedy = _remedy(_smallest(certain), workload)
    for each in certain:
        if problem := _shortfall(each, workload) or _overfill(each, certain, machine, workload):
            notes.append(warning("memory-does-not-fit", f"{problem}; {remedy}", Harm.OUT_OF_MEMORY))
            fits_its_nodes = fits_its_nodes and not each.nodes
    return Sizes(fits_its_nodes, cache_gib, tuple(notes))


def _smallest(bounds: Sequence[Allowance]) -> float:
    return min((each.size for each in bounds), default=0)


def _of_nodes(placement: Placement, machine: Machine, *, cautious: bool) -> list[Allowance]:
    """Return an allowance for each set of nodes that this replica's ranks use, where their sizes are known."""
    own_ranks = _ranks_per_node(placement.ranks)
    all_ranks = _ranks_per_node(placement.shares)
    found = []
    for ids in dict.fromkeys(rank.nodes for rank in placement.ranks):
        nodes = {id: machine.nodes[id] for id in ids}
        if not nodes or any(node.total is None or node.available is None for node in nodes.values()):
            continue
        size = sum(_part_of_node(node, own_ranks[id], all_ranks[id], cautious) / len(ids) for id, node in nodes.items())
        ranks = sum(not ids.isdisjoint(rank.nodes) for rank in placement.shares)
        total = sum(node.total or 0 for node in nodes.values())
        available = sum(node.available or 0 for node in nodes.values())
        part = sum(node.part * (node.total or 0) for node in nodes.values()) / total if total else 1.0
        found.append(Allowance(size, ranks, ids, total, available, part))
    return found


def _part_of_node(node: Node, own_ranks: float, all_ranks: float, cautious: bool) -> float:
    """Return one rank's part of a node's memory.

    If cautious, other ranks count as started only as far as the memory in use could hold them.
    """
    total = node.total or 0
    free = node.available or 0
    all_ranks /= node.part  # the rest of a leased node is left for ranks like these
    used = 1 - free / max(1, total)
    started = int(used * all_ranks / _HEADROOM) if cautious else all_ranks
    yet_to_start = max(own_ranks, all_ranks - started)
    return min(free / yet_to_start, total / all_ranks)


def _of_limit(machine: Machine, ranks: int) -> list[Allowance]:
    limit = machine.memory_limit
    return [Allowance(limit / ranks, ranks, None, limit, limit)] if limit and ranks else []


def _ranks_per_node(ranks: Sequence[Rank]) -> dict[int, float]:
    """Count the ranks that each node holds, where a rank on several nodes spreads evenly over them."""
    counts: dict[int, float] = defaultdict(float)
    for rank in ranks:
        for node in rank.nodes:
            counts[node] += 1 / len(rank.nodes)
    return counts


def _on_single_nodes(placement: Placement) -> Placement:
    """Put each rank on one node, as an engine does that takes a part of a node's memory.

    A pinned rank gets the first of its nodes, and unpinned ranks spread over theirs.
    """
    count = len(placement.ranks)

    def bound(ranks: Sequence[Rank]) -> Iterator[Rank]:
        for index, rank in enumerate(ranks):
            turn = 0 if placement.pinned else (index % count) * len(rank.nodes) // count
            yield rank._replace(nodes=CpuSet([list(rank.nodes)[turn]]))

    return placement._replace(ranks=tuple(bound(placement.ranks)), shares=tuple(bound(placement.shares)))


def _overfill(allowance: Allowance, bounds: Sequence[Allowance], machine: Machine, workload: Workload) -> str:
    """Say how the ranks' own choice of size would leave nothing of this memory, or return "" if it would not."""
    # A rank takes its fraction of the memory that it sees: its nodes', or the cgroup's limit if it reads that.
    seen = allowance.total
    if not allowance.nodes:
        seen = max((each.total for each in bounds if each.nodes), default=0)
    if workload.cache.sees_limit and (limit := machine.visible_memory_limit):
        seen = min(seen or limit, limit)
    taken = allowance.ranks * workload.cache.node_fraction * seen
    if not allowance.total or taken < allowance.part * allowance.total:
        return ""
    part = f"{workload.cache.node_fraction:.0%} of the memory that it sees"
    if allowance.ranks == 1:
        return f"the rank would take {part}, which is over {allowance}"
    return f"{allowance.ranks} ranks share {allowance}, and each would take {part}"


def _shortfall(allowance: Allowance, workload: Workload) -> str:
    """Say how the cache and the weights exceed an allowance, if they do."""
    sizes = {"KV cache": workload.cache.size, "weights": workload.memory.weight_bytes}
    if sum(sizes.values()) <= allowance.size:
        return ""
    parts = " and ".join(f"{gibibytes(size)} of {name}" for name, size in sizes.items() if size)
    needs = f"1 rank needs {parts}" if allowance.ranks == 1 else f"{allowance.ranks} ranks need {parts} each"
    exceeds_its_part = allowance.ranks * sum(sizes.values()) > allowance.part * allowance.total
    if allowance.part < 1 and exceeds_its_part:
        return f"{needs}, over {allowance}, which grows with --cores"
    if allowance.nodes:
        return f"{needs} on {allowance}, which has {gibibytes(allowance.available)} free or reclaimable"
    return f"{needs}, over {allowance}"


def _cache_within(size: float, at_best: float, workload: Workload) -> int:
    """Return the GiB of cache that fit a size. Weights that are yet to be downloaded are left half of it."""
    spare = size * _HEADROOM - workload.memory.weight_bytes - _RUNTIME_BYTES
    if not workload.memory.weight_bytes:
        spare = min(spare, at_best / 2)
    return int(spare / GIB)


def _remedy(size: float, workload: Workload) -> str:
    cache = _cache_within(size, size, workload)
    fits = workload.cache.variable and cache > 0
    return f"set {workload.cache.variable}={cache} or less" if fits else "allow more memory or more nodes"
