"""Decide where each rank runs. Pure: the same machine, workload and options always give the same placement."""

import math
from collections.abc import Iterable, Iterator, Sequence

from ..model.cpuset import CpuSet, union
from ..model.machine import Device, Machine, cpus_of, nodes_of
from ..model.notes import Note, info
from ..model.options import Options
from ..model.plan import Placement
from ..model.workload import Workload
from .divider import Divider
from .division import Division
from .memory import with_memory_nodes, with_memory_policy
from .nodes import beside_devices
from .question import Question
from .shares import Cores


def place(
    machine: Machine, workload: Workload, options: Options, devices: Sequence[Device], replicas: Iterable[int]
) -> list[Placement]:
    """Place these replicas, of as many as `options` counts. The machine is divided once for all of them."""
    question = Question(machine, workload, options, devices)
    division = Divider(question).divide()
    division = division._replace(shares=with_memory_nodes(division.shares, question))
    return [with_memory_policy(_one_replica(question, division, replica), question) for replica in replicas]


def _one_replica(question: Question, division: Division, replica: int) -> Placement:
    """Take a replica's ranks from the shares, and give it its mask and its devices."""
    placement = Placement(
        pinned=division.pinned,
        allowed=question.allowed,
        affinity=question.allowed,
        ranks=(),
        cores=question.allowed_cores,
        shares=division.shares,
        notes=division.notes,
    )
    if not division.shares:
        return placement
    if division.own_mask:
        return placement._replace(affinity=division.own_mask, ranks=division.shares)

    workload = question.workload
    indices = range(replica * workload.ranks, (replica + 1) * workload.ranks)
    placement = placement._replace(ranks=tuple(division.shares[index] for index in indices))
    cpus_are_shared = bool(question.why_shared) and not question.machine.leased
    shrinks_to_its_pins = division.pinned and workload.binding.narrows_mask and cpus_are_shared
    if question.keeps_whole_mask and not shrinks_to_its_pins:
        return placement._replace(affinity=cpus_of(division.cores))

    cores = _cores_of_mask(question, division, replica, indices)
    if division.pinned and question.replicas > 1:
        placement = placement.noted(*_crossed_sockets(question.machine, nodes_of(cores), question.replicas))
    cpus = union(rank.cpus for rank in placement.ranks) if shrinks_to_its_pins else cpus_of(cores)
    placement = placement._replace(affinity=cpus | placement.reserved)
    if question.devices and not question.keeps_every_cpu:
        placement = beside_devices(
            placement, question.machine, workload, question.devices, indices, division.share_cores
        )
    is_narrowed_by_user = question.replicas > 1 or bool(division.replica_nodes)
    if workload.binding.keeps_mask and not is_narrowed_by_user:
        return placement._replace(affinity=question.allowed)
    return placement


def _cores_of_mask(question: Question, division: Division, replica: int, indices: range) -> Cores:
    """Return a replica's own cores if it is one of several that are pinned, and otherwise all on its nodes."""
    if division.pinned:
        own_cores = [core for index in indices for core in division.share_cores[index]]
        if question.replicas > 1:
            return own_cores
        nodes = nodes_of(own_cores)
    elif division.replica_nodes:
        nodes = division.replica_nodes[replica]
    else:
        return division.cores
    return [core for core in division.cores if core.node in nodes]


def _crossed_sockets(machine: Machine, homes: CpuSet, replicas: int) -> Iterator[Note]:
    """Say that a replica's nodes are on several sockets, and how many replicas would avoid that."""
    sockets = {node.package for node in machine.nodes.values()} - {None}
    crossed = {machine.nodes[home].package for home in homes if home in machine.nodes} - {None}
    if len(crossed) > 1:
        better = math.ceil(replicas / len(sockets)) * len(sockets)
        remedy = f"{better} replicas, or fewer ranks in each," if better != replicas else "fewer ranks in each replica"
        yield info(
            "crosses-sockets",
            f"this replica runs on nodes {homes}, which are on different sockets; {remedy} could stay on one each",
        )
