"""Read cores, caches and nodes from sysfs: one file for each core or cache, not one for each CPU."""

from collections.abc import Sequence

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.machine import FULL_CAPACITY, UNKNOWN_NODE, Core, Node
from ..model.parsers import natural
from .reader import Reader

CPU_DIR = "/sys/devices/system/cpu"
NODE_DIR = "/sys/devices/system/node"
_AVAILABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def read_nodes(reader: Reader, allowed: CpuSet, mems: CpuSet | None) -> dict[int, Node]:
    online = reader.ids(f"{NODE_DIR}/online") or reader.numbered(NODE_DIR, "node")
    if not online:
        only = min(mems or [0])
        return {only: Node(only, allowed)}
    if len(online) == 1 and len(mems or online) == 1:
        return {node: Node(node, allowed) for node in online}
    with_memory = reader.ids(f"{NODE_DIR}/has_memory") or CpuSet(
        node for node in online if _meminfo(reader, f"{NODE_DIR}/node{node}/meminfo").get("MemTotal") != 0
    )
    usable = (online & with_memory & (mems or online)) or (online & (mems or online)) or online
    return {
        node: Node(
            node,
            reader.ids(f"{NODE_DIR}/node{node}/cpulist", f"{NODE_DIR}/node{node}/cpumap") or NO_CPUS,
            node in usable,
        )
        for node in online
    }


def read_cores(reader: Reader, allowed: CpuSet, nodes: dict[int, Node]) -> tuple[Core, ...]:
    node_of = {cpu: node.id for node in nodes.values() for cpu in node.cpus & allowed}
    for cpu in allowed - frozenset(node_of):
        node_of[cpu] = min(reader.numbered(f"{CPU_DIR}/cpu{cpu}", "node") & frozenset(nodes), default=UNKNOWN_NODE)
    groups = _sibling_groups(reader, allowed, node_of)
    firsts = [group[0] for group in groups]
    caches, capacities = (_caches(reader, firsts), _capacities(reader, firsts)) if len(groups) > 1 else ({}, {})
    return tuple(
        Core(group, node_of[cpu], caches.get(cpu), capacities.get(cpu, FULL_CAPACITY))
        for cpu, group in zip(firsts, groups, strict=True)
    )


def read_cpu(reader: Reader, cpu: int) -> None:
    """Read every file of one CPU that this module may ever want, for a reader that records."""
    _siblings(reader, cpu)
    _package(reader, cpu)
    _caches(reader, [cpu])
    reader.text(f"{CPU_DIR}/cpu{cpu}/cpu_capacity")


def with_neighbours(reader: Reader, nodes: dict[int, Node], cores: Sequence[Core]) -> dict[int, Node]:
    """Add each node's socket and distances. A distance file has one column for each online node, whatever its id."""
    result = {}
    for id, node in nodes.items():
        cpu = next((core.cpus[0] for core in cores if core.node == id), None)
        row = [natural(word) for word in (reader.text(f"{NODE_DIR}/node{id}/distance") or "").split()]
        distances = {other: distance for other, distance in zip(nodes, row, strict=False) if distance is not None}
        result[id] = node._replace(
            package=None if cpu is None else _package(reader, cpu),
            distances=distances if len(row) == len(nodes) == len(distances) else None,
        )
    return result


def with_sizes(reader: Reader, nodes: dict[int, Node]) -> dict[int, Node]:
    result = {}
    for id, node in nodes.items():
        sizes = _meminfo(reader, f"{NODE_DIR}/node{id}/meminfo") if node.usable else {}
        if not sizes and len(nodes) == 1:
            sizes = _meminfo(reader, "/proc/meminfo")
        available = sum(sizes.get(name, 0) for name in _AVAILABLE) if "MemFree" in sizes else None
        result[id] = node._replace(total=sizes.get("MemTotal"), available=sizes.get("MemAvailable", available))
    return result


def read_available(reader: Reader) -> int | None:
    """The available memory of the whole host, also on nodes that the cpuset leaves out."""
    return _meminfo(reader, "/proc/meminfo").get("MemAvailable")


def _meminfo(reader: Reader, path: str) -> dict[str, int]:
    return {
        name.rpartition(" ")[2]: size << 10
        for name, text in reader.fields(path).items()
        if (size := natural(text.removesuffix(" kB"))) is not None
    }


def _package(reader: Reader, cpu: int) -> int | None:
    return reader.number(f"{CPU_DIR}/cpu{cpu}/topology/physical_package_id")


def _siblings(reader: Reader, cpu: int) -> CpuSet | None:
    path = f"{CPU_DIR}/cpu{cpu}/topology/thread_siblings"
    return reader.ids(f"{path}_list", path)


def _sibling_groups(reader: Reader, allowed: CpuSet, node_of: dict[int, int]) -> list[tuple[int, ...]]:
    groups = []
    left = set(allowed)
    for cpu in allowed:
        if cpu in left:
            listed = _siblings(reader, cpu) if len(left) > 1 else None
            siblings = listed if listed and cpu in listed else [cpu]
            groups.append(tuple(other for other in siblings if other in left and node_of[other] == node_of[cpu]))
            left.difference_update(groups[-1])
    return groups


def _caches(reader: Reader, cpus: Sequence[int]) -> dict[int, int]:
    """Map CPUs to a name for their L3 cache."""
    indices = ((cpu, index) for cpu in (cpus[0], cpus[-1]) for index in (3, 2, 4))
    index = next((i for cpu, i in indices if reader.text(f"{CPU_DIR}/cpu{cpu}/cache/index{i}/level") == "3"), None)
    caches: dict[int, int] = {}
    for cpu in cpus:
        if index is not None and cpu not in caches:
            path = f"{CPU_DIR}/cpu{cpu}/cache/index{index}/shared_cpu"
            for other in reader.ids(f"{path}_list", f"{path}_map") or ():
                caches.setdefault(other, cpu)
    return caches


def _capacities(reader: Reader, cpus: Sequence[int]) -> dict[int, int]:
    """Of the CPUs that the system rates. Intel only lists its efficiency cores."""
    if atoms := reader.ids("/sys/devices/cpu_atom/cpus"):
        return dict.fromkeys(atoms, FULL_CAPACITY // 2)
    if not any(reader.exists(f"{CPU_DIR}/cpu{cpu}/cpu_capacity") for cpu in (cpus[0], cpus[-1])):
        return {}
    rated = {cpu: reader.number(f"{CPU_DIR}/cpu{cpu}/cpu_capacity") for cpu in cpus}
    top = max(filter(None, rated.values()), default=FULL_CAPACITY)
    return {cpu: capacity or top for cpu, capacity in rated.items()}
