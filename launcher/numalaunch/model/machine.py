"""What the probe learns about a machine: the planner's only knowledge of it."""

from __future__ import annotations

from .cpuset import CpuSet
from .value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

UNKNOWN_NODE = -1
FULL_CAPACITY = 1024  # the kernel's figure for a machine's fastest core


class Core(Value):
    """The allowed CPUs of one physical core, ascending. `cache` is shared by the cores under one L3."""

    cpus: tuple[int, ...]
    node: int = 0
    cache: int | None = None
    capacity: int = FULL_CAPACITY


class Node(Value):
    """A NUMA node. `usable` means that it has memory and the cpuset allows it. Sizes are bytes, None when unread."""

    id: int
    cpus: CpuSet
    usable: bool = True
    package: int | None = None
    distances: dict[int, int] | None = None
    total: int | None = None
    available: int | None = None


class Device(Value):
    """An accelerator. `doubt` says why its node is unknown."""

    name: str
    node: int = UNKNOWN_NODE
    doubt: str = ""


class Limit(Value):
    """One limit as people read it, and the file or option that it came from."""

    name: str
    value: str
    source: str


class Machine(Value):
    allowed: CpuSet
    cores: tuple[Core, ...]
    nodes: dict[int, Node]
    cpuset: CpuSet | None = None
    quota: float | None = None
    memory_limit: int | None = None
    # Set only where the system gives a count but no CPU ids worth pinning to.
    core_count: int | None = None
    limits: tuple[Limit, ...] = ()

    @property
    def usable_nodes(self) -> CpuSet:
        return CpuSet(node.id for node in self.nodes.values() if node.usable)

    def nearest(self, origin: int, candidates: Iterable[int]) -> CpuSet:
        """All the candidates at the least distance from a node; all of them when distances are unknown."""
        known = (self.nodes[origin].distances if origin in self.nodes else None) or {}
        distances = {node: 0 if node == origin else known.get(node, 255) for node in candidates}
        least = min(distances.values(), default=0)
        return CpuSet(node for node, distance in distances.items() if distance == least)


def cpus_of(cores: Iterable[Core]) -> CpuSet:
    return CpuSet(cpu for core in cores for cpu in core.cpus)


def nodes_of(cores: Iterable[Core]) -> CpuSet:
    return CpuSet(core.node for core in cores)
