"""Decide each rank's memory nodes and the process's policy."""

from collections.abc import Sequence

from ..model.cpuset import CpuSet, union
from ..model.errors import LaunchError
from ..model.machine import UNKNOWN_NODE, Device, Machine, nodes_of
from ..model.options import Options
from ..model.plan import Memory, Plan, Policy, Rank, Workload, info, warning
from .allowance import check_sizes, is_known_to_fit


def with_memory_nodes(placement: Plan, machine: Machine, options: Options, ranks: int) -> Plan:
    """Give each share of a replica with so many ranks the nodes nearest to its compute cores."""
    usable = machine.usable_nodes
    if options.mem_nodes and not options.mem_nodes <= usable:
        raise LaunchError(
            f"{options.given['mem-nodes']} names node {options.mem_nodes - usable}, which has no memory that this "
            f"process may use; choose from {usable}"
        )
    node_of = {cpu: core.node for core in placement.cores for cpu in core.cpus}
    nearest = {home: _memory_near(home, machine, options) for home in nodes_of(placement.cores)}

    def with_nodes(rank: Rank) -> Rank:
        if options.mem_nodes and ranks == 1:
            return rank._replace(nodes=options.mem_nodes)
        # An unpinned rank has no CPUs: it runs on its node under --pin node, and otherwise on all.
        homes = {node_of[cpu] for cpu in rank.cpus} or rank.nodes or nearest
        return rank._replace(nodes=union(nearest[home] for home in homes))

    shares = tuple(map(with_nodes, placement.shares))
    return placement._replace(ranks=tuple(map(with_nodes, placement.ranks)), shares=shares)


def with_memory_policy(
    placement: Plan, machine: Machine, workload: Workload, options: Options, devices: Sequence[Device]
) -> Plan:
    """Choose the policy of one replica's process, and warn where its memory is far or too small."""
    computing = union(rank.cpus for rank in placement.ranks) or placement.affinity
    homes = placement.nodes_of_cpus(computing)
    nearest = {home: _memory_near(home, machine, options) for home in homes}
    notes = [
        warning(
            "remote-memory",
            f"node {home} has no memory that this process may use, so its CPUs use node {nearest[home]}; "
            f"allow node {home} in cpuset.mems, or use CPUs of node {nearest[home]}",
        )
        for home in homes - machine.usable_nodes
        if (placement.pinned or options.pin == "node") and not options.mem_nodes and home != UNKNOWN_NODE
    ]
    as_bound = placement
    if workload.memory.crowds_first_node and not placement.pinned and len(homes) > 1:
        first = nearest[next(core.node for core in placement.cores if min(computing) in core.cpus)]
        message = (
            f"its threads may run on nodes {homes}, but each worker binds its memory to node {first}; "
            "--pin node keeps both on one node"
        )
        notes.append(info("remote-memory", message, logged=True))
        as_bound = placement._replace(
            ranks=(Rank(1, nodes=first),) * len(placement.ranks),
            shares=(Rank(1, nodes=first),) * len(placement.shares),
        )
    fits_its_nodes, cache_gib = True, 0
    sized = workload.cache.size or workload.memory.weight_bytes or workload.cache.node_fraction
    if sized and (machine.memory_limit or any(node.total for node in machine.nodes.values())):
        fits_its_nodes, cache_gib, size_notes = check_sizes(as_bound, machine, workload)
        notes += size_notes
    nodes = options.mem_nodes or union(nearest.values())
    policy: Policy
    if options.mem_policy != "auto":
        policy = options.mem_policy
    else:
        policy = _automatic_policy(placement, machine, workload, options, devices, homes)
        if policy == "bind" and workload.kind != "self-binding":
            policy = _safe_policy(placement, machine, workload, options, nodes)
        elif not fits_its_nodes and not workload.memory.rebinds and not options.mem_nodes:
            policy = "none"  # it would crowd these nodes, while it fits on the whole machine
    memory = Memory() if policy == "none" else Memory(policy, nodes)
    return placement._replace(memory=memory, cache_gib=cache_gib, notes=(*placement.notes, *notes))


def _memory_near(home: int, machine: Machine, options: Options) -> CpuSet:
    """The nodes whose memory the CPUs of one node use. Nodes without CPUs count only if named, or if none is left."""
    if options.mem_nodes:
        return machine.nearest(home, options.mem_nodes)
    usable = machine.usable_nodes
    if home in usable:
        return CpuSet([home])
    return machine.nearest(home, [node for node in usable if machine.nodes[node].cpus] or usable)


def _automatic_policy(
    placement: Plan,
    machine: Machine,
    workload: Workload,
    options: Options,
    devices: Sequence[Device],
    homes: CpuSet,
) -> Policy:
    if len(machine.nodes) == 1:
        return "none"
    if not options.mem_nodes:
        if not (placement.pinned or options.pin == "node") or UNKNOWN_NODE in homes or workload.memory.follows_threads:
            return "none"
        if workload.accelerated:
            nodes = {device.node for device in (devices if workload.binding.uses_all_devices else placement.devices)}
            near_one = len(nodes) == len(homes) == 1 and UNKNOWN_NODE not in nodes
            left_to_engine = workload.binding.binds_workers and placement.affinity == machine.all_cpus
            return "preferred" if near_one and not left_to_engine else "none"
    sole = placement.pinned and len(placement.ranks) == 1
    return "interleave" if sole and workload.memory.interleaves and len(homes) > 1 else "bind"


def _safe_policy(placement: Plan, machine: Machine, workload: Workload, options: Options, nodes: CpuSet) -> Policy:
    """Choose what stands in for `bind`, under which the kernel kills a program that outgrows its nodes.

    Any policy turns off the kernel's NUMA balancing, so none is set where it would add nothing to the mask.
    """
    is_a_part = nodes != machine.usable_nodes
    if is_a_part and is_known_to_fit(placement, machine, workload):
        return "bind"
    if options.mem_nodes:
        return "preferred"
    if workload.kind == "unknown" and options.pin != "node":
        return "none"
    return "preferred" if len(nodes) == 1 else "none"
