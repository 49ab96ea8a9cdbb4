"""Put shares near their accelerators, and say where that is not possible."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..model.cpuset import CpuSet, union
from ..model.machine import UNKNOWN_NODE, Core, Device, Machine, nodes_of
from ..model.plan import Note, Placement, Workload, warning
from .shares import share_near


def shares_near_devices(
    machine: Machine, workload: Workload, devices: Sequence[Device], cores: Sequence[Core], count: int, most: int
) -> list[Sequence[Core]]:
    if workload.binding.uses_all_devices and count == 1:
        near = nodes_near(machine, devices, nodes_of(cores))
        return [[core for core in cores if core.node in near][:most]]
    return share_near(machine, cores, [devices[index % len(devices)].node for index in range(count)], most)


def nodes_near(machine: Machine, devices: Sequence[Device], candidates: CpuSet) -> CpuSet:
    return union(machine.nearest(device.node, candidates) for device in devices)


def beside_devices(
    part: Placement,
    machine: Machine,
    workload: Workload,
    devices: Sequence[Device],
    mine: range,
    shares: Sequence[Sequence[Core]],
) -> Placement:
    """One replica, whose ranks have the shares `mine`, with their devices and the mask that a server needs."""
    part = replace(part, devices=tuple(devices[index % len(devices)] for index in mine))
    if not part.pinned:
        return part
    ranks = tuple(replace(rank, device=device.name) for rank, device in zip(part.ranks, part.devices, strict=True))
    if workload.binding.uses_all_devices and len(shares) == 1:
        placed = [(device, nodes_of(shares[0])) for device in devices]
    else:
        placed = [(device, nodes_of(shares[index])) for device, index in zip(part.devices, mine, strict=True)]
    notes = list(_distance_notes(placed)) if len(machine.nodes) > 1 else []
    affinity, sole = part.affinity, len(mine) == len(shares)
    # A server needs a CPU for each worker, its scheduler and its API; far CPUs are better than none.
    if sole and len(affinity) < min(len(shares) + 2, len(part.allowed) / 4):
        message = f"only CPUs {affinity} are near the device, too few for a server, so it may use all; allow more there"
        notes.append(warning("device-not-local", message))
        affinity = part.allowed - machine.isolated | affinity
    # On one node, the mask and the policy do all that the engine would. Otherwise they would only stop it.
    nodes = {device.node for device in part.devices}
    on_one_node = len(nodes) == 1 and affinity <= machine.reachable(nodes)
    if sole and workload.binding.binds_workers and not on_one_node and part.allowed == machine.all_cpus:
        affinity = part.allowed
    return replace(part, ranks=ranks, affinity=affinity, notes=(*part.notes, *notes))


def _distance_notes(placed: Sequence[tuple[Device, CpuSet]]) -> Iterator[Note]:
    if unknown := {device.name: device.doubt for device, _ in placed if device.node == UNKNOWN_NODE}:
        yield warning(
            "device-node-unknown",
            f"the node of {', '.join(unknown)} is unknown ({'; '.join(dict.fromkeys(unknown.values()))}), "
            "so ranks are spread evenly; --cpus can name the CPUs near it",
        )
    far = (
        f"{device.name} is on node {device.node}, which has no allowed core to spare, so its rank runs on node "
        f"{nodes}; allow CPUs of node {device.node}"
        for device, nodes in placed
        if device.node != UNKNOWN_NODE and device.node not in nodes
    )
    yield from (warning("device-not-local", message) for message in dict.fromkeys(far))
