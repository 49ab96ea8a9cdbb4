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
    """Return the online nodes by id. A system that shows none has one, which holds the allowed CPUs."""
    online = reader.ids(f"{NODE_DIR}/online") or reader.numbered(NODE_DIR, "node")
    if not online:
        only = min(mems or [0])
        return {only: Node(only, allowed)}
    mems = mems or online
    if len(online) == len(mems) == 1:
        return {node: Node(node, allowed) for node in online}
    permitted = online & mems
    usable = (permitted & _nodes_with_memory(reader, online)) or permitted or online
    return {node: Node(node, _cpus_of_node(reader, node), node in usable) for node in online}


def _nodes_with_memory(reader: Reader, online: CpuSet) -> CpuSet:
    if listed := reader.ids(f"{NODE_DIR}/has_memory"):
        return listed
    return CpuSet(node for node in online if _meminfo(reader, f"{NODE_DIR}/node{node}/meminfo").get("MemTotal") != 0)


def _cpus_of_node(reader: Reader, node: int) -> CpuSet:
    return reader.ids(f"{NODE_DIR}/node{node}/cpulist", f"{NODE_DIR}/node{node}/cpumap") or NO_CPUS


def read_cores(reader: Reader, allowed: CpuSet, nodes: dict[int, Node]) -> tuple[Core, ...]:
    """Return the physical cores that hold the allowed CPUs, each with its node, cache and speed."""
    node_of = _node_of_each_cpu(reader, allowed, nodes)
    groups = _sibling_groups(reader, allowed, node_of)
    if len(groups) <= 1:  # a lone core has no other to be compared with
        return tuple(Core(group, node_of[group[0]]) for group in groups)
    firsts = [group[0] for group in groups]
    caches = _caches(reader, firsts)
    capacities = _capacities(reader, firsts)
    return tuple(
        Core(group, node_of[cpu], caches.get(cpu), capacities.get(cpu, FULL_CAPACITY))
        for cpu, group in zip(firsts, groups, strict=True)
    )


def _node_of_each_cpu(reader: Reader, allowed: CpuSet, nodes: dict[int, Node]) -> dict[int, int]:
    """Map CPUs to their nodes.

    With `numa=fake=N`, every node of a socket lists all of its CPUs. They then belong to the first of those nodes, as
    they do for the kernel, or to the first whose memory the cpuset allows.
    """
    node_of: dict[int, int] = {}
    for node in sorted(nodes.values(), key=lambda node: (not node.usable, node.id)):
        for cpu in node.cpus & allowed:
            node_of.setdefault(cpu, node.id)
    for cpu in allowed - frozenset(node_of):
        linked = reader.numbered(f"{CPU_DIR}/cpu{cpu}", "node") & frozenset(nodes)
        node_of[cpu] = min(linked, default=UNKNOWN_NODE)
    return node_of


def read_cpu(reader: Reader, cpu: int) -> None:
    """Read every file of one CPU that this module may ever want, for a reader that records."""
    _siblings(reader, cpu)
    _package(reader, cpu)
    _caches(reader, [cpu])
    reader.text(f"{CPU_DIR}/cpu{cpu}/cpu_capacity")


def with_neighbours(reader: Reader, nodes: dict[int, Node], cores: Sequence[Core]) -> dict[int, Node]:
    """Add each node's socket and distances."""
    result = {}
    for id, node in nodes.items():
        cpu = next((core.cpus[0] for core in cores if core.node == id), None)
        package = None if cpu is None else _package(reader, cpu)
        result[id] = node._replace(package=package, distances=_distances(reader, id, list(nodes)))
    return result


def _distances(reader: Reader, origin: int, online: Sequence[int]) -> dict[int, int] | None:
    """Read a node's distance file, which has one column for each online node, whatever its id."""
    words = (reader.text(f"{NODE_DIR}/node{origin}/distance") or "").split()
    row = [distance for distance in map(natural, words) if distance is not None]
    is_whole = len(words) == len(row) == len(online)
    return dict(zip(online, row, strict=True)) if is_whole else None


def with_sizes(reader: Reader, nodes: dict[int, Node]) -> dict[int, Node]:
    """Add each usable node's total memory, and how much of it is free or can be reclaimed."""
    result = {}
    for id, node in nodes.items():
        sizes = _meminfo(reader, f"{NODE_DIR}/node{id}/meminfo") if node.usable else {}
        if not sizes and len(nodes) == 1:
            sizes = _meminfo(reader, "/proc/meminfo")
        available = sum(sizes.get(name, 0) for name in _AVAILABLE) if "MemFree" in sizes else None
        result[id] = node._replace(total=sizes.get("MemTotal"), available=sizes.get("MemAvailable", available))
    return result


def read_available(reader: Reader) -> int | None:
    """Return the available memory of the whole host, also on nodes that the cpuset leaves out."""
    return _meminfo(reader, "/proc/meminfo").get("MemAvailable")


def _meminfo(reader: Reader, path: str) -> dict[str, int]:
    """Return the sizes in a meminfo file, in bytes. A node's file starts each name with `Node N`."""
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
    """Group the allowed CPUs by physical core. A CPU whose list of siblings is missing or wrong is a core alone."""
    groups = []
    left = set(allowed)
    for cpu in allowed:
        if cpu not in left:
            continue
        listed = _siblings(reader, cpu) if len(left) > 1 else None
        siblings = listed if listed and cpu in listed else [cpu]
        group = tuple(other for other in siblings if other in left and node_of[other] == node_of[cpu])
        groups.append(group)
        left.difference_update(group)
    return groups


def _caches(reader: Reader, cpus: Sequence[int]) -> dict[int, int]:
    """Map CPUs to a name for their L3 cache."""
    index = _l3_index(reader, cpus)
    if index is None:
        return {}
    caches: dict[int, int] = {}
    for cpu in cpus:
        if cpu not in caches:
            path = f"{CPU_DIR}/cpu{cpu}/cache/index{index}/shared_cpu"
            for other in reader.ids(f"{path}_list", f"{path}_map") or ():
                caches.setdefault(other, cpu)
    return caches


def _l3_index(reader: Reader, cpus: Sequence[int]) -> int | None:
    """Find which of a CPU's cache folders is the L3. On a hybrid processor, the first or the last CPU may lack one."""
    for cpu in (cpus[0], cpus[-1]):
        for index in (3, 2, 4):
            if reader.text(f"{CPU_DIR}/cpu{cpu}/cache/index{index}/level") == "3":
                return index
    return None


def _capacities(reader: Reader, cpus: Sequence[int]) -> dict[int, int]:
    """Return the speed of each CPU that the system rates. Intel only lists its efficiency cores."""
    if atoms := reader.ids("/sys/devices/cpu_atom/cpus"):
        return dict.fromkeys(atoms, FULL_CAPACITY // 2)
    if not any(reader.exists(f"{CPU_DIR}/cpu{cpu}/cpu_capacity") for cpu in (cpus[0], cpus[-1])):
        return {}
    rated = {cpu: reader.number(f"{CPU_DIR}/cpu{cpu}/cpu_capacity") for cpu in cpus}
    top = max(filter(None, rated.values()), default=FULL_CAPACITY)
    return {cpu: capacity or top for cpu, capacity in rated.items()}
