"""Decide each rank's memory nodes and the process's policy."""

from collections.abc import Iterator, Sequence

from ..model.cpuset import CpuSet, union
from ..model.errors import LaunchError
from ..model.machine import UNKNOWN_NODE, nodes_of
from ..model.notes import Note, info, warning
from ..model.plan import Memory, Placement, Policy, Rank
from .allowance import Sizes, check_sizes, is_known_to_fit
from .question import Question


def with_memory_nodes(shares: Sequence[Rank], question: Question) -> tuple[Rank, ...]:
    """Give each share the nodes nearest to its compute cores."""
    named = question.options.mem_nodes
    usable = question.machine.usable_nodes
    if named and not named <= usable:
        raise LaunchError(
            f"{question.options.given['mem-nodes']} names node {named - usable}, which has no memory that this "
            f"process may use; choose from {usable}"
        )
    node_of = {cpu: core.node for core in question.allowed_cores for cpu in core.cpus}
    nearest = {home: _memory_near(home, question) for home in nodes_of(question.allowed_cores)}

    def with_nodes(rank: Rank) -> Rank:
        if named and question.workload.ranks == 1:
            return rank._replace(nodes=named)
        # An unpinned rank has no CPUs: it runs on its node under --pin node, and otherwise on all.
        homes = {node_of[cpu] for cpu in rank.cpus} or rank.nodes or nearest
        return rank._replace(nodes=union(nearest[home] for home in homes))

    return tuple(map(with_nodes, shares))


def with_memory_policy(placement: Placement, question: Question) -> Placement:
    """Choose the policy of one replica's process, and warn where its memory is far or too small."""
    computing = union(rank.cpus for rank in placement.ranks) or placement.affinity
    homes = placement.nodes_of_cpus(computing)
    notes = list(_far_memory(placement, question, homes))

    as_bound = placement
    if question.workload.memory.crowds_first_node and not placement.pinned and len(homes) > 1:
        first_home = next(core.node for core in placement.cores if min(computing) in core.cpus)
        first = _memory_near(first_home, question)
        message = (
            f"its threads may run on nodes {homes}, but each worker binds its memory to node {first}; "
            "--pin node keeps both on one node"
        )
        notes.append(info("remote-memory", message, logged=True))
        crowded = (Rank(1, nodes=first),)
        as_bound = placement._replace(ranks=crowded * len(placement.ranks), shares=crowded * len(placement.shares))
    sizes = check_sizes(as_bound, question.machine, question.workload)

    nodes = question.options.mem_nodes or union(_memory_near(home, question) for home in homes)
    policy = _policy(placement, question, homes, nodes, sizes)
    memory = Memory() if policy == "none" else Memory(policy, nodes)
    return placement._replace(memory=memory, cache_gib=sizes.cache_gib).noted(*notes, *sizes.notes)


def _far_memory(placement: Placement, question: Question, homes: CpuSet) -> Iterator[Note]:
    """Warn of each node on which the replica is held, and whose memory it may not use."""
    if question.options.mem_nodes or not _is_held(placement, question):
        return
    for home in homes - question.machine.usable_nodes - {UNKNOWN_NODE}:
        nearest = _memory_near(home, question)
        yield warning(
            "remote-memory",
            f"node {home} has no memory that this process may use, so its CPUs use node {nearest}; "
            f"allow node {home} in cpuset.mems, or use CPUs of node {nearest}",
        )


def _is_held(placement: Placement, question: Question) -> bool:
    """Return whether the replica's threads stay on the nodes that were chosen for them."""
    return placement.pinned or question.options.pin == "node"


def _memory_near(home: int, question: Question) -> CpuSet:
    """Return the nodes whose memory one node's CPUs use. Nodes without CPUs count if named, or if no other is left."""
    machine = question.machine
    if question.options.mem_nodes:
        return machine.nearest(home, question.options.mem_nodes)
    usable = machine.usable_nodes
    if home in usable:
        return machine.parts_of(home) & usable
    return machine.nearest(home, [node for node in usable if machine.nodes[node].cpus] or usable)


def _policy(placement: Placement, question: Question, homes: CpuSet, nodes: CpuSet, sizes: Sizes) -> Policy:
    """Choose the policy over `nodes` for a replica that computes on `homes`."""
    options = question.options
    workload = question.workload
    if options.mem_policy != "auto":
        return options.mem_policy
    policy = _fastest_policy(placement, question, homes)
    if policy == "bind" and workload.kind != "self-binding":
        return _safe_policy(placement, question, nodes)
    is_bound_anyway = workload.memory.rebinds or bool(options.mem_nodes)
    if not sizes.fits_its_nodes and not is_bound_anyway:
        return "none"  # it would crowd these nodes, while it fits on the whole machine
    return policy


def _fastest_policy(placement: Placement, question: Question, homes: CpuSet) -> Policy:
    """Choose the policy that keeps memory nearest, whatever the sizes."""
    workload = question.workload
    if len(question.machine.nodes) == 1:
        return "none"
    if not question.options.mem_nodes:
        if question.machine.is_uniform:
            return "none"
        if not _is_held(placement, question) or UNKNOWN_NODE in homes or workload.memory.follows_threads:
            return "none"
        if workload.accelerated:
            return _policy_beside_devices(placement, question, homes)
    is_sole_rank = placement.pinned and len(placement.ranks) == 1
    if is_sole_rank and workload.memory.interleaves and len(homes) > 1:
        return "interleave"
    return "bind"


def _policy_beside_devices(placement: Placement, question: Question, homes: CpuSet) -> Policy:
    """Prefer the node that holds all of a server's devices and CPUs, unless the engine binds its workers itself."""
    binding = question.workload.binding
    devices = question.devices if binding.uses_all_devices else placement.devices
    nodes = {device.node for device in devices}
    is_near_one = len(nodes) == len(homes) == 1 and UNKNOWN_NODE not in nodes
    is_left_to_engine = binding.binds_workers and placement.affinity == question.machine.all_cpus
    return "preferred" if is_near_one and not is_left_to_engine else "none"


def _safe_policy(placement: Placement, question: Question, nodes: CpuSet) -> Policy:
    """Choose what stands in for `bind`, under which the kernel kills a program that outgrows its nodes.

    Any policy turns off the kernel's NUMA balancing, so none is set where it would add nothing to the mask.
    """
    is_a_part = nodes != question.machine.usable_nodes
    if is_a_part and is_known_to_fit(placement, question.machine, question.workload):
        return "bind"
    if question.options.mem_nodes:
        return "preferred"
    if question.workload.kind == "unknown" and question.options.pin != "node":
        return "none"
    return "preferred" if len(nodes) == 1 else "none"
