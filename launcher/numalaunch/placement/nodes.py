"""Choose a server's nodes: those of its accelerators, or under --pin node the one with the most to spare."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..model.cpuset import CpuSet, union
from ..model.machine import UNKNOWN_NODE, Device, Machine, nodes_of
from ..model.notes import Note, warning
from ..model.plan import Placement
from ..model.workload import Workload
from .shares import GOOD_ENOUGH, Cores, share_near

# Beside a CPU for each worker, a server needs one for its scheduler and one for its API.
_HELPER_CPUS = 2
# A sole server gets the whole mask if the CPUs near its devices are too few for that, and also under this part of
# all the allowed ones. Above it, the mask is small as a whole, and the server stays near its devices.
_FAIR_PART_OF_CPUS = 0.25
# A node whose CPUs are all busy counts as this idle, so that it still ranks by its memory.
_LEAST_IDLE = 0.01


def shares_near_devices(
    machine: Machine, workload: Workload, devices: Sequence[Device], cores: Cores, count: int, most: int
) -> list[Cores]:
    """Put share i on the node of device i, or a sole share that drives every device on the nodes of all."""
    if workload.binding.uses_all_devices and count == 1:
        near = _nodes_near(machine, devices, nodes_of(cores))
        return [[core for core in cores if core.node in near][:most]]
    return share_near(machine, cores, [devices[index % len(devices)].node for index in range(count)], most)


def beside_devices(
    placement: Placement,
    machine: Machine,
    workload: Workload,
    devices: Sequence[Device],
    indices: range,
    shares: Sequence[Cores],
) -> Placement:
    """Give the replica that has the shares at `indices` its devices, and the mask that a server needs."""
    own_devices = tuple(devices[index % len(devices)] for index in indices)
    if not placement.pinned:
        return placement._replace(devices=own_devices)
    ranks = tuple(rank._replace(device=device.name) for rank, device in zip(placement.ranks, own_devices, strict=True))
    if workload.binding.uses_all_devices and len(shares) == 1:
        placed = [(device, nodes_of(shares[0])) for device in devices]
    else:
        placed = [(device, nodes_of(shares[index])) for device, index in zip(own_devices, indices, strict=True)]
    notes = list(_distance_notes(placed)) if len(machine.nodes) > 1 else []
    affinity = placement.affinity
    allowed = placement.allowed
    is_only_replica = len(indices) == len(shares)
    lacks_cpus = len(affinity) < len(shares) + _HELPER_CPUS
    is_a_small_part = len(affinity) < _FAIR_PART_OF_CPUS * len(allowed)
    if is_only_replica and lacks_cpus and is_a_small_part:  # far CPUs are better than none
        message = f"only CPUs {affinity} are near the device, too few for a server, so it may use all; allow more there"
        notes.append(warning("device-not-local", message))
        affinity |= allowed - machine.isolated
    # On one node, the mask and the policy do all that the engine would. Otherwise they would only stop it.
    nodes = {device.node for device in own_devices}
    on_one_node = len(nodes) == 1 and affinity <= machine.reachable(nodes)
    engine_can_bind = workload.binding.binds_workers and allowed == machine.all_cpus
    if is_only_replica and engine_can_bind and not on_one_node:
        affinity = allowed
    return placement._replace(ranks=ranks, devices=own_devices, affinity=affinity).noted(*notes)


def nodes_of_replicas(
    machine: Machine, cores: Cores, budget: int, replicas: int, devices: Sequence[Device]
) -> list[CpuSet]:
    """Choose each replica's node for --pin node, or the nodes of its devices.

    Several replicas take the large enough nodes in order, since each works out the same plan by itself. A sole server
    takes one of the nodes whose spare capacity is within GOOD_ENOUGH of the best.
    """
    present = nodes_of(cores)
    if devices:
        each = max(1, len(devices) // replicas)
        starts = (replica * each % len(devices) for replica in range(replicas))
        return [_nodes_near(machine, devices[start : start + each], present) for start in starts]
    candidates = (present & machine.usable_nodes) or present
    wanted = max(1, budget // replicas)
    cores_on = Counter(core.node for core in cores)
    large = _near_the_best({node: min(wanted, cores_on[node]) for node in candidates})
    if replicas > 1:
        return [CpuSet([large[replica % len(large)]]) for replica in range(replicas)]
    # Servers that start together see the same figures, so each takes its own turn among the nodes that look alike.
    free = _near_the_best({node: _spare_capacity(machine, node) for node in large})
    return [CpuSet([free[machine.turn % len(free)]])]


def _nodes_near(machine: Machine, devices: Sequence[Device], candidates: CpuSet) -> CpuSet:
    return union(machine.nearest(device.node, candidates) for device in devices)


def _spare_capacity(machine: Machine, node_id: int) -> float:
    """Return a node's free memory times the idle part of its CPUs' time, which the probe watches for 0.1 s."""
    node = machine.nodes.get(node_id)
    if node is None:
        return 0
    return (node.available or 1) * max(node.idle, _LEAST_IDLE)


def _near_the_best(scores: dict[int, float]) -> list[int]:
    """Return the nodes whose score is good enough beside the best."""
    return [node for node, score in scores.items() if score >= GOOD_ENOUGH * max(scores.values())]


def _distance_notes(placed: Sequence[tuple[Device, CpuSet]]) -> Iterator[Note]:
    """Warn of devices whose node is unknown, and of each whose rank runs on other nodes than its own."""
    doubts = {device.name: device.doubt for device, _ in placed if device.node == UNKNOWN_NODE}
    if doubts:
        reasons = "; ".join(dict.fromkeys(doubts.values()))
        message = (
            f"the node of {', '.join(doubts)} is unknown ({reasons}), "
            "so ranks are spread evenly; --cpus can name the CPUs near it"
        )
        yield warning("device-node-unknown", message)
    for device, nodes in dict.fromkeys(placed):
        if device.node != UNKNOWN_NODE and device.node not in nodes:
            message = (
                f"{device.name} is on node {device.node}, which has no allowed core to spare, so its rank runs on node "
                f"{nodes}; allow CPUs of node {device.node}"
            )
            yield warning("device-not-local", message)
