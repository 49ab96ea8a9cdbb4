"""What an engine needs, what the planner decides, and the plan that every command consumes."""

from __future__ import annotations

from .cpuset import NO_CPUS, CpuSet, union
from .value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from .machine import Core, Device, Limit
    from .options import Given


class Note(Value):
    code: str
    level: str
    message: str


def warning(code: str, message: str) -> Note:
    return Note(code, "warning", message)


def info(code: str, message: str) -> Note:
    return Note(code, "info", message)


class OwnList(Value):
    """The bind list that the user wrote: one group for each local rank."""

    groups: tuple[CpuSet, ...]
    given: Given


class Weights(Value):
    """A model's files on this host and their size, and its attention heads. What is not known is empty."""

    files: tuple[str, ...] = ()
    size: int = 0
    heads: int = 0


class Workload(Value):
    """An engine's demands on the planner. With no ranks, the server is left as it is."""

    ranks: int = 1
    reserve: int = 0
    span: str = "all"
    # The engine's own variables, as the options that they stand for.
    implied: Mapping[str, Given] = {}
    own_list: OwnList | None = None
    # A thread count that the user set, or 0.
    preset_threads: int = 0
    # A count that the command fixes or the engine needs. A sole rank with fewer cores than this gets them all.
    wanted_threads: int = 0
    # When pinned, each compute thread is held to one CPU, so it can use an isolated one.
    pins_threads: bool = False
    # When pinned, the engine starts one thread for each CPU of its list, whatever the preset.
    counts_from_list: bool = False
    # Under a quota above this and below 2, two throttled threads were measured to beat one.
    two_threads_above: float = 2.0
    # In a share of two cores it is faster with both computing than with its default reserve.
    fills_two_cores: bool = False
    only_nodes: CpuSet | None = None
    accelerated: bool = False
    # One rank drives every visible device.
    uses_all_devices: bool = False
    # It draws conclusions from its mask, so only the user or other replicas may narrow that.
    keeps_mask: bool = False
    # Its threads go to several nodes by its own rule, and its memory must be free to follow.
    places_memory: bool = False
    # Under a whole mask and no memory policy, it binds each worker to its device's node.
    binds_workers: bool = False
    # The model's attention heads, which the ranks must divide; 0 if unknown.
    heads: int = 0
    # Ranks spin while they wait for each other, so they cannot share a core.
    lockstep: bool = False
    # Ranks never wait for each other, so their shares need not be equal.
    independent: bool = False
    # Why the engine cannot run unpinned, if it cannot.
    must_pin: str = ""
    # A sole rank streams the same weights from all its cores, which interleaving spreads over the nodes.
    interleaves: bool = False
    # Workers replace the inherited memory policy with a strict one of their own.
    rebinds_memory: bool = False
    # Unpinned, they all bind to the node of the first allowed CPU.
    crowds_first_node: bool = False
    # What each rank is known to need, and the variable that sizes its cache in GiB.
    cache_variable: str = ""
    cache_bytes: int = 0
    weight_bytes: int = 0
    # The part of its node that each rank takes when no cache size is set.
    node_fraction: float = 0.0
    # It takes that part of the visible cgroup limit instead, where that is smaller.
    sees_memory_limit: bool = False
    # The user chose neither a size nor a part, so the plan may set the cache's size.
    cache_is_open: bool = False
    # It works out a budget from the free memory, which its translation may have to correct.
    budgets_memory: bool = False
    # The weights that it maps, and the variables that make it read them into its own memory instead.
    mapped_files: tuple[str, ...] = ()
    unmapping: Mapping[str, str] = {}
    notes: tuple[Note, ...] = ()

    def threads_within(self, fitting: int) -> int:
        return min(fitting, self.preset_threads or fitting)


class Rank(Value):
    threads: int
    cpus: CpuSet = NO_CPUS
    reserved: CpuSet = NO_CPUS
    store: CpuSet = NO_CPUS
    nodes: CpuSet = NO_CPUS
    device: str = ""


class Memory(Value):
    policy: str = "none"
    nodes: CpuSet = NO_CPUS

    def __str__(self) -> str:
        return f"{self.policy}:{self.nodes}" if self.nodes else self.policy


class Placement(Value):
    """The planner's decision. `shares` holds the ranks of every replica, and `ranks` this one's."""

    pinned: bool
    allowed: CpuSet
    affinity: CpuSet
    ranks: tuple[Rank, ...]
    memory: Memory = Memory()
    cores: tuple[Core, ...] = ()
    shares: tuple[Rank, ...] = ()
    # The device of each of `ranks`, and the cache size that each must be given; 0 leaves that to the engine.
    devices: tuple[Device, ...] = ()
    cache_gib: int = 0
    notes: tuple[Note, ...] = ()

    @property
    def reserved(self) -> CpuSet:
        return union(rank.reserved for rank in self.ranks)


class Translation(Value):
    """A placement in an engine's terms. A variable set to None is removed."""

    env: Mapping[str, str | None] = {}
    # What holds a rank to its CPUs: "engine" (it pins each rank), or only the process "mask".
    enforced_by: str = "mask"
    # The engine has handed the store cores on, or has said why it could not.
    takes_store: bool = False
    # The program's arguments, where they change.
    args: tuple[str, ...] | None = None
    files: Mapping[str, str] = {}
    notes: tuple[Note, ...] = ()


class Plan(Placement):
    """A placement, and how the server is put on it. codec.py writes and reads it."""

    engine: str = "generic"
    enforced_by: str = "none"
    replica: tuple[int, int] = (0, 1)
    env: Mapping[str, str | None] = {}
    limits: tuple[Limit, ...] = ()
    command: tuple[str, ...] = ()
    typed_command: tuple[str, ...] = ()
    files: Mapping[str, str] = {}
