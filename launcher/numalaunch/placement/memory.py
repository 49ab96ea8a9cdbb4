"""Decide each rank's memory nodes and the process's policy, and whether the known need fits."""

from __future__ import annotations

from ..model.cpuset import CpuSet, union
from ..model.errors import LaunchError
from ..model.machine import UNKNOWN_NODE, nodes_of
from ..model.phrases import GIB, gibibytes, plural
from ..model.plan import Memory, Note, Rank, warning

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..model.machine import Device, Machine
    from ..model.options import Options
    from ..model.plan import Placement, Workload

_HEADROOM = 0.8  # of a rank's memory, what a suggested cache size leaves for the weights and the cache


def with_memory_nodes(whole: Placement, machine: Machine, options: Options, ranks: int) -> Placement:
    """Give each share of a replica with so many ranks the nodes nearest to its compute cores."""
    usable = machine.usable_nodes
    if options.mem_nodes and not options.mem_nodes <= usable:
        raise LaunchError(
            f"{options.given['mem-nodes']} names node {options.mem_nodes - usable}, which has no memory that this "
            f"process may use; choose from {usable}"
        )
    node_of = {cpu: core.node for core in whole.cores for cpu in core.cpus}
    nearest = {home: _memory_near(home, machine, options) for home in nodes_of(whole.cores)}

    def with_nodes(rank: Rank) -> Rank:
        if options.mem_nodes and ranks == 1:
            return rank.replace(nodes=options.mem_nodes)
        return rank.replace(nodes=union(nearest[home] for home in {node_of[cpu] for cpu in rank.cpus} or nearest))

    return whole.replace(ranks=tuple(map(with_nodes, whole.ranks)), shares=tuple(map(with_nodes, whole.shares)))


def with_memory_policy(
    placement: Placement, machine: Machine, workload: Workload, options: Options, devices: Sequence[Device]
) -> Placement:
    """Choose the policy of one replica's process, and warn where its memory is far or too small."""
    computing = union(rank.cpus for rank in placement.ranks) or placement.allowed
    homes = nodes_of(core for core in placement.cores if not computing.isdisjoint(core.cpus))
    nearest = {home: _memory_near(home, machine, options) for home in homes}
    notes = [
        warning(
            "remote-memory",
            f"node {home} has no memory that this process may use, so its CPUs use node {nearest[home]}; "
            f"allow node {home} in cpuset.mems, or use CPUs of node {nearest[home]}",
        )
        for home in homes - machine.usable_nodes
        if placement.pinned and not options.mem_nodes and home != UNKNOWN_NODE
    ]
    as_bound = placement
    if workload.crowds_first_node and not placement.pinned:
        first = Rank(1, nodes=nearest[min(placement.cores, key=lambda core: core.cpus[0]).node])
        as_bound = placement.replace(ranks=(first,) * len(placement.ranks), shares=(first,) * len(placement.shares))
    shortages = list(_node_shortages(as_bound, machine, workload))
    policy = options.mem_policy
    if policy == "auto":
        policy = _automatic_policy(placement, machine, workload, options, devices, homes)
        if shortages and policy != "none" and not workload.rebinds_memory and not options.mem_nodes:
            policy = "none"  # a strict policy would kill a server that fits on the whole machine
    memory = Memory() if policy == "none" else Memory(policy, options.mem_nodes or union(nearest.values()))
    notes += [*shortages, *_limit_shortage(placement, machine, workload)]
    return placement.replace(memory=memory, notes=(*placement.notes, *notes))


def _memory_near(home: int, machine: Machine, options: Options) -> CpuSet:
    if options.mem_nodes:
        return machine.nearest(home, options.mem_nodes)
    usable = machine.usable_nodes
    if home in usable:
        return CpuSet([home])
    return machine.nearest(home, [node for node in usable if machine.nodes[node].cpus] or usable)


def _automatic_policy(
    placement: Placement,
    machine: Machine,
    workload: Workload,
    options: Options,
    devices: Sequence[Device],
    homes: CpuSet,
) -> str:
    if len(machine.nodes) == 1:
        return "none"
    if not options.mem_nodes:
        if not placement.pinned or UNKNOWN_NODE in homes:
            return "none"
        if workload.accelerated:
            names = {rank.device for rank in placement.ranks}
            nodes = {device.node for device in devices if workload.uses_all_devices or device.name in names}
            return "preferred" if len(nodes) == len(homes) == 1 and UNKNOWN_NODE not in nodes else "none"
    sole = placement.pinned and len(placement.ranks) == 1
    return "interleave" if sole and workload.interleaves and len(homes) > 1 else "bind"


def _node_shortages(placement: Placement, machine: Machine, workload: Workload) -> Iterator[Note]:
    need = workload.cache_bytes + workload.weight_bytes
    for nodes in dict.fromkeys(rank.nodes for rank in placement.ranks):
        mine, everyone = (sum(rank.nodes == nodes for rank in ranks) for ranks in (placement.ranks, placement.shares))
        sizes = [(machine.nodes[node].total, machine.nodes[node].available) for node in nodes]
        if any(None in pair for pair in sizes):
            continue
        total, available = (sum(size or 0 for size in column) for column in zip(*sizes, strict=True))
        # Other replicas may hold their memory already, so they count against the total and not against what is free.
        room = min(available / mine, total / everyone)
        if need > room:
            yield _shortage(
                f"{_needs(everyone, workload)} on node {nodes}, which has {gibibytes(available)} free or reclaimable",
                workload,
                room,
            )
        elif -(-everyone // len(nodes)) * workload.node_fraction > 1:
            yield _shortage(
                f"{plural(everyone, 'rank')} share node {nodes}, and with no cache size set each takes "
                f"{workload.node_fraction:.0%} of a node",
                workload,
                min(room, (machine.memory_limit or total) / len(placement.ranks)),
            )


def _limit_shortage(placement: Placement, machine: Machine, workload: Workload) -> Iterator[Note]:
    ranks, limit = len(placement.ranks), machine.memory_limit
    if limit and ranks * (workload.cache_bytes + workload.weight_bytes) > limit:
        yield _shortage(
            f"{_needs(ranks, workload)}, over the cgroup's {gibibytes(limit)} limit", workload, limit / ranks
        )


def _needs(ranks: int, workload: Workload) -> str:
    sizes = {"KV cache": workload.cache_bytes, "weights": workload.weight_bytes}
    parts = " and ".join(f"{gibibytes(size)} of {name}" for name, size in sizes.items() if size)
    return f"1 rank needs {parts}" if ranks == 1 else f"{ranks} ranks need {parts} each"


def _shortage(problem: str, workload: Workload, room: float) -> Note:
    cache = int((room * _HEADROOM - workload.weight_bytes) / GIB)
    fits = workload.cache_variable and cache > 0
    remedy = f"set {workload.cache_variable}={cache} or less" if fits else "allow more memory or more nodes"
    return warning("memory-does-not-fit", f"{problem}; {remedy}")
