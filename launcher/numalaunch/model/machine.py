"""What the probe learns about a machine: the planner's only knowledge of it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from .cpuset import NO_CPUS, CpuSet, union

UNKNOWN_NODE = -1
FULL_CAPACITY = 1024  # the kernel's figure for a machine's fastest core
_UNREACHABLE = 255  # the kernel's greatest distance between two nodes
# An Intel processor with AMX, an Arm one, or another. Older snapshots do not say.
Processor = Literal["amx", "arm", "other", "unknown"]


class Core(NamedTuple):
    """The allowed CPUs of one physical core, ascending. `cache` is shared by the cores under one L3."""

    cpus: tuple[int, ...]
    node: int = 0
    cache: int | None = None
    capacity: int = FULL_CAPACITY


class Node(NamedTuple):
    """A NUMA node. `usable` means that it has memory and the cpuset allows it. Sizes are bytes, None when unread."""

    id: int
    cpus: CpuSet
    usable: bool = True
    package: int | None = None
    distances: dict[int, int] | None = None
    total: int | None = None
    available: int | None = None
    # The part of its CPUs' time that is unused. Read only for --pin node.
    idle: float = 1.0
    # The part of its memory that goes with a lease of some of its cores.
    part: float = 1.0


class Device(NamedTuple):
    """An accelerator. `doubt` says why its node is unknown."""

    name: str
    node: int = UNKNOWN_NODE
    doubt: str = ""


class Limit(NamedTuple):
    """One limit as people read it, and the file or option that it came from."""

    name: str
    value: str
    source: str


class Machine(NamedTuple):
    allowed: CpuSet
    cores: tuple[Core, ...]
    nodes: dict[int, Node]
    cpuset: CpuSet | None = None
    quota: float | None = None
    # The tightest of all, and the one at the top of /sys/fs/cgroup, which is all that engines read.
    memory_limit: int | None = None
    visible_memory_limit: int | None = None
    available: int | None = None
    # The kernel moves no thread to or from these.
    isolated: CpuSet = NO_CPUS
    # A Kubernetes pod that is not Guaranteed, and so cannot have exclusive CPUs.
    in_shared_pool: bool = False
    # A container that has the standalone launcher where the runtime mounts it.
    is_wrapped: bool = False
    # The allowed CPUs are a lease, and so this server's alone.
    leased: bool = False
    # The files or the cgroup's path by which some servers tell that they are in a container.
    has_docker_marks: bool = False
    # Differs between processes that start together, so that they can choose differently.
    turn: int = 0
    # Set only where the system gives a count but no CPU ids worth pinning to.
    core_count: int | None = None
    # How many CPUs are online, also outside the cpuset; 0 if unknown.
    host_cpu_count: int = 0
    # These decide whether some engines bind their own threads.
    processor: Processor = "unknown"
    has_npus: bool = False
    # gVisor stores a mask and does nothing with it.
    ignores_masks: bool = False
    limits: tuple[Limit, ...] = ()

    @property
    def usable_nodes(self) -> CpuSet:
        return CpuSet(node.id for node in self.nodes.values() if node.usable)

    @property
    def all_cpus(self) -> CpuSet:
        return union(node.cpus for node in self.nodes.values())

    @property
    def has_every_cpu(self) -> bool:
        """Return whether neither the mask nor the cpuset is narrower than the machine."""
        return len(self.allowed) >= (self.host_cpu_count or len(self.all_cpus))

    @property
    def is_limited(self) -> bool:
        """Return whether someone has given the process a quota, or only some of the CPUs."""
        return self.quota is not None or not self.has_every_cpu

    @property
    def has_neighbours(self) -> bool:
        """Return whether other containers probably have the same CPUs, although no quota may show it."""
        if self.leased:
            return False
        return self.in_shared_pool or (self.is_wrapped and self.has_every_cpu)

    def parts_of(self, node: int) -> CpuSet:
        """Return the nodes that are the same hardware as this one: itself, or with `numa=fake=N` all with its CPUs."""
        cpus = self.nodes[node].cpus if node in self.nodes else NO_CPUS
        if not cpus:
            return CpuSet([node])
        return CpuSet(other.id for other in self.nodes.values() if other.cpus == cpus)

    @property
    def is_uniform(self) -> bool:
        """Return whether all memory is equally near to every CPU, however many nodes the kernel shows."""
        return len({node.cpus for node in self.nodes.values()}) <= 1

    def reachable(self, nodes: Iterable[int]) -> CpuSet:
        """Return the CPUs that a thread gets by asking for whole nodes. The cpuset limits them, but not its mask."""
        cpus = union(self.nodes[node].cpus for node in nodes if node in self.nodes)
        return cpus & self.cpuset if self.cpuset else cpus

    def nearest(self, origin: int, candidates: Iterable[int]) -> CpuSet:
        """Return the candidates at the least distance from a node, or all of them if distances are unknown."""
        known: dict[int, int] = {}
        if origin in self.nodes:
            known = self.nodes[origin].distances or {}
        local = self.parts_of(origin)
        distances = {node: 0 if node in local else known.get(node, _UNREACHABLE) for node in candidates}
        least = min(distances.values(), default=0)
        return CpuSet(node for node, distance in distances.items() if distance == least)


def cpus_of(cores: Iterable[Core]) -> CpuSet:
    return CpuSet(cpu for core in cores for cpu in core.cpus)


def nodes_of(cores: Iterable[Core]) -> CpuSet:
    return CpuSet(core.node for core in cores)
