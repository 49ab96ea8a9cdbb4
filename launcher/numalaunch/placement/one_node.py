"""For --pin node: choose the node that a server stays on, without any word with its neighbours."""

from __future__ import annotations

from collections.abc import Sequence

from ..model.cpuset import CpuSet
from ..model.machine import Core, Device, Machine, nodes_of
from .devices import nodes_near
from .shares import GOOD_ENOUGH


def nodes_of_replicas(
    machine: Machine, cores: Sequence[Core], budget: int, replicas: int, devices: Sequence[Device]
) -> list[CpuSet]:
    """One node each, or those of its devices. Several replicas take the nodes in turn, since they must agree."""
    present = nodes_of(cores)
    if devices:
        each = max(1, len(devices) // replicas)
        starts = (replica * each % len(devices) for replica in range(replicas))
        return [nodes_near(machine, devices[start : start + each], present) for start in starts]
    sizes = {node: sum(core.node == node for core in cores) for node in present & machine.usable_nodes or present}
    large = _near_the_best({node: min(size, max(1, budget // replicas)) for node, size in sizes.items()})
    if replicas > 1:
        return [CpuSet([large[replica % len(large)]]) for replica in range(replicas)]
    # Servers that start together see the same figures, so each takes its own turn among the nodes that look alike.
    roomy = _near_the_best({node: _room(machine, node) for node in large})
    return [CpuSet([roomy[machine.turn % len(roomy)]])]


def _room(machine: Machine, id: int) -> float:
    node = machine.nodes.get(id)
    # A node whose CPUs are all busy still ranks by its memory.
    return (node.available or 1) * max(node.idle, 0.01) if node else 0


def _near_the_best(scores: dict[int, float]) -> list[int]:
    return [node for node, score in scores.items() if score >= GOOD_ENOUGH * max(scores.values())]
