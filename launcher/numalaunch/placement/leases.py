"""Choose the cores of a lease. A launch on the host and the container runtime both choose here."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from ..model.cpuset import CpuSet
from ..model.machine import UNKNOWN_NODE, Core, Device, Limit, Machine, Node, cpus_of
from ..model.parsers import CoreRequest
from .shares import Cores, cores_within

LEASE_LIMIT = "lease"
_UNKNOWN_DISTANCE = 255


def leasable_cores(machine: Machine) -> Cores:
    """Return the cores that leases are made of. Isolated ones count only where there are no others."""
    floating = cores_within(machine.cores, machine.allowed - machine.isolated)
    return floating or cores_within(machine.cores, machine.allowed)


def free_cores(machine: Machine, taken: CpuSet) -> Cores:
    """Return the leasable cores of which no CPU is taken."""
    return [core for core in leasable_cores(machine) if taken.isdisjoint(core.cpus)]


def cores_asked(request: CoreRequest, machine: Machine) -> int | None:
    """Return how many cores a request comes to, or None for `auto` without a quota.

    A fraction is rounded down, so that fractions which add up to one all fit. A quota is rounded up.
    """
    if isinstance(request, int):
        return request
    if request == "auto":
        return math.ceil(machine.quota) if machine.quota else None
    count, parts = request
    return max(1, len(leasable_cores(machine)) * count // parts)


def choose_cores(
    machine: Machine, count: int, taken: CpuSet, devices: Sequence[Device] = (), ranks: int = 1
) -> CpuSet | None:
    """Return every CPU of `count` free cores, or None if fewer are free.

    The cores are on as few nodes as will do: near the devices, and otherwise where most are free, since inference is
    bound by memory bandwidth. Ranks whose devices are on several nodes get a part beside each, if those have room.
    """
    free: dict[int, list[Core]] = {}
    for core in free_cores(machine, taken):
        free.setdefault(core.node, []).append(core)
    room = {node: len(cores) for node, cores in free.items()}
    if sum(room.values()) < count:
        return None
    homes = [device.node for device in devices if device.node != UNKNOWN_NODE]
    counts = _beside_each_device(room, count, homes) if ranks > 1 else None
    if counts is None:
        nodes = _fewest_nodes(machine, room, count, homes)
        counts = _spread(room, count, nodes) if ranks > 1 else _fill(room, count, nodes)
    return cpus_of(core for node, wanted in counts.items() for core in _best_first(free[node])[:wanted])


def inside_lease(machine: Machine, cpus: CpuSet, source: str = "--cores") -> Machine:
    """Return the machine as the holder of a lease has it: those CPUs, and their part of each node's memory."""
    allowed = machine.allowed & cpus
    return machine._replace(
        allowed=allowed,
        cores=cores_within(machine.cores, allowed),
        nodes={id: node._replace(part=_part_of(node, machine, cpus)) for id, node in machine.nodes.items()},
        isolated=machine.isolated & allowed,
        leased=True,
        limits=(*machine.limits, Limit(LEASE_LIMIT, str(cpus), source)),
    )


def _part_of(node: Node, machine: Machine, cpus: CpuSet) -> float:
    """Return a lease's part of a node's CPUs. Where it has none, as on HBM, that is its part of the host."""
    # The probe lists only the allowed CPUs of a sole node.
    if len(machine.nodes) > 1 and not node.cpus.isdisjoint(cpus):
        return len(node.cpus & cpus) / len(node.cpus)
    return len(cpus) / max(machine.host_cpu_count, len(machine.all_cpus), len(cpus))


def _beside_each_device(room: Mapping[int, int], count: int, homes: Sequence[int]) -> Mapping[int, int] | None:
    """Deal the cores out to the devices' nodes, or return None if one of those has too little room."""
    if not homes or count < len(set(homes)):
        return None
    turns = homes if count >= len(homes) else list(dict.fromkeys(homes))
    counts = Counter(turns[index % len(turns)] for index in range(count))
    fits = all(wanted <= room.get(node, 0) for node, wanted in counts.items())
    return counts if fits else None


def _fewest_nodes(machine: Machine, room: Mapping[int, int], count: int, homes: Sequence[int]) -> list[int]:
    """Return the smallest group of nodes that holds the cores. Each is the best that leaves the rest within reach."""
    needed = next(size for size in range(1, len(room) + 1) if _most_in(room, size) >= count)
    chosen: list[int] = []
    left = dict(room)

    def can_complete(node: int) -> bool:
        others = {other: cores for other, cores in left.items() if other != node}
        return left[node] + _most_in(others, needed - len(chosen) - 1) >= count

    def cost(node: int) -> tuple[int, ...]:
        lacks_memory = node in machine.nodes and not machine.nodes[node].usable
        return _distance(machine, node, homes), lacks_memory, _distance(machine, node, chosen), -room[node], node

    while len(chosen) < needed:
        best = min(filter(can_complete, left), key=cost)
        chosen.append(best)
        count -= left.pop(best)
    return chosen


def _most_in(room: Mapping[int, int], nodes: int) -> int:
    """Return the most free cores that so many nodes have."""
    return sum(sorted(room.values(), reverse=True)[:nodes])


def _distance(machine: Machine, node: int, others: Sequence[int]) -> int:
    """Return the sum of the distances from a node to the others."""
    known = machine.nodes[node].distances if node in machine.nodes else None
    return sum((known or {}).get(other, _UNKNOWN_DISTANCE) for other in others if other != node)


def _fill(room: Mapping[int, int], count: int, nodes: Sequence[int]) -> Mapping[int, int]:
    """Use up each node in turn, which leaves the remaining cores together for the next server."""
    counts = {}
    for node in nodes:
        counts[node] = min(room[node], count)
        count -= counts[node]
    return counts


def _spread(room: Mapping[int, int], count: int, nodes: Sequence[int]) -> Mapping[int, int]:
    """Take from the nodes as evenly as their room allows, since a server's ranks get equal shares."""
    counts: dict[int, int] = {}
    for node in sorted(nodes, key=room.__getitem__):
        counts[node] = min(room[node], count // (len(nodes) - len(counts)))
        count -= counts[node]
    return counts


def _best_first(cores: Cores) -> Cores:
    """Order a node's free cores: the fastest first, and among equals those of the emptiest L3 cache."""
    free_under = Counter(core.cache for core in cores)
    return sorted(cores, key=lambda core: (-core.capacity, -free_under[core.cache]))
