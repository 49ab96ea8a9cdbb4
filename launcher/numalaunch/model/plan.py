"""The stages of a launch, each with a type of its own.

An engine states a Workload, and the planner answers with a Placement. The engine puts that into its own terms as a
Translation. The two make the Plan that every command consumes, and a launch turns it into an AppliedPlan.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Literal, NamedTuple, NewType

from .cpuset import NO_CPUS, CpuSet, union
from .machine import Core, Device, Limit, nodes_of
from .options import Given, Span
from .phrases import GIB

# What holds a rank to its CPUs: the engine, which pins each rank, or only the process mask.
EnforcedBy = Literal["engine", "mask", "none"]
# The kernel's modes. The launcher sets only the first four, and keeps another that the user's command has set.
Policy = Literal["none", "bind", "preferred", "interleave", "local", "weighted-interleave", "unknown"]
# What the launcher knows of a program, which decides how far it may go unasked:
#   unknown       It is left untouched, or under a limit gets thread counts.
#   counted       It gets thread counts, keeps its whole mask, and at most prefers a node.
#   masked        Its mask may be narrowed too, and its memory bound where that is known to fit.
#   self-binding  It would bind itself for the whole host, so the launcher chooses its cores and nodes.
Kind = Literal["unknown", "counted", "masked", "self-binding"]


class Harm(Enum):
    """What a note foretells, for a caller that chooses among plans or describes one."""

    RANKS_NOT_APART = auto()
    OUT_OF_MEMORY = auto()
    COUNT_OVERRIDDEN = auto()
    SAME_ALLOCATOR = auto()


class Note(NamedTuple):
    """A message about a plan. Its code is a stable name for users' programs; the launcher decides nothing by it."""

    code: str
    level: Literal["warning", "info"]
    message: str
    # How a launch prints it without --verbose: not at all, on a line of its own, or at the end of the last rank's.
    logged: Literal["never", "line", "aside"] = "never"
    harm: Harm | None = None

    def as_document(self) -> dict[str, str]:
        return {"code": self.code, "level": self.level, "message": self.message}


def warning(code: str, message: str, harm: Harm | None = None) -> Note:
    return Note(code, "warning", message, "line", harm)


def info(code: str, message: str, *, logged: bool = False) -> Note:
    return Note(code, "info", message, "line" if logged else "never")


class OwnList(NamedTuple):
    """The bind list that the user wrote: one group for each local rank."""

    groups: tuple[CpuSet, ...]
    given: Given


class Weights(NamedTuple):
    """A model's files on this host and their size, and its attention heads. What is not known is empty."""

    files: tuple[str, ...] = ()
    size: int = 0
    heads: int = 0


class Threads(NamedTuple):
    """How an engine counts its compute threads."""

    # A count that the user set, or 0.
    preset: int = 0
    # A count that the command fixes or the engine needs. A sole rank with fewer cores than this gets them all.
    wanted: int = 0
    # When pinned, the engine starts one thread for each CPU of its list, whatever the preset.
    from_list: bool = False
    # Under a quota above this and below 2, two throttled threads were measured to beat one.
    two_above: float = 2.0
    # In a share of two cores it is faster with both computing than with its default reserve.
    fills_two_cores: bool = False

    def within(self, fitting: int) -> int:
        """Return a thread count that fits, or the user's own if that is lower."""
        return min(fitting, self.preset or fitting)


class Binding(NamedTuple):
    """Where the user or the engine itself puts the ranks."""

    own_list: OwnList | None = None
    only_nodes: CpuSet | None = None
    # When pinned, each compute thread is held to one CPU, so it can use an isolated one.
    pins_threads: bool = False
    # Why the engine cannot run unpinned, if it cannot.
    must_pin: str = ""
    # It draws conclusions from its mask, so only the user or other replicas may narrow that.
    keeps_mask: bool = False
    # It may size its pools by its mask alone, so on shared CPUs that is narrowed to its pinned cores.
    narrows_mask: bool = False
    # It may compute on any CPU and need any node's memory, beside a GPU too. Only the user's options narrow it.
    may_compute_anywhere: bool = False
    # One rank drives every visible device.
    uses_all_devices: bool = False
    # Under a whole mask and no memory policy, it binds each worker to its device's node.
    binds_workers: bool = False


class MemoryUse(NamedTuple):
    """How an engine takes memory, and the weights that each rank holds."""

    # Its threads go to several nodes by its own rule, and its memory must be free to follow.
    follows_threads: bool = False
    # A sole rank streams the same weights from all its cores, which interleaving spreads over the nodes.
    interleaves: bool = False
    # Workers replace the inherited memory policy with a strict one of their own.
    rebinds: bool = False
    # Unpinned, they all bind to the node of the first allowed CPU.
    crowds_first_node: bool = False
    # It works out a budget from the free memory, which its translation may have to correct.
    has_budget: bool = False
    weight_bytes: int = 0
    # The most that its weights and caches can take together, or 0 if that is not known.
    most_bytes: int = 0
    # The weights that it maps, and the variables that make it read them into its own memory instead.
    mapped_files: tuple[str, ...] = ()
    unmapping: Mapping[str, str] = {}


class Cache(NamedTuple):
    """Each rank's KV cache: its size in bytes where that is known, and the variable that sets it in GiB."""

    variable: str = ""
    size: int = 0
    # The part of its node that each rank takes when no size is set.
    node_fraction: float = 0.0
    # It takes that part of the visible cgroup limit instead, where that is smaller.
    sees_limit: bool = False
    # The user chose neither a size nor a part, so the plan may set the size.
    is_open: bool = False


class Workload(NamedTuple):
    """An engine's demands on the planner. With no ranks, the server is left as it is."""

    ranks: int = 1
    reserve: int = 0
    span: Span = "all"
    kind: Kind = "self-binding"
    # The reserve is from the engine's own variable, which an image may have sized for the whole host.
    reserve_is_inherited: bool = False
    # Ranks spin while they wait for each other, so they cannot share a core.
    lockstep: bool = False
    # Ranks never wait for each other, so their shares need not be equal.
    independent: bool = False
    # The model's attention heads, which the ranks must divide; 0 if unknown.
    heads: int = 0
    accelerated: bool = False
    threads: Threads = Threads()
    binding: Binding = Binding()
    memory: MemoryUse = MemoryUse()
    cache: Cache = Cache()
    # The engine's own variables, as the options that they stand for.
    implied: Mapping[str, Given] = {}
    notes: tuple[Note, ...] = ()

    @property
    def is_untouched(self) -> bool:
        """Return whether the launcher has no reason to change the program, or to keep a record of it."""
        return self.kind == "unknown" and not self.ranks

    def with_cache(self, gib: int) -> Workload:
        """Return the workload once each rank has been given a cache of this size."""
        return self._replace(cache=self.cache._replace(size=gib * GIB, node_fraction=0.0))


class Rank(NamedTuple):
    threads: int
    cpus: CpuSet = NO_CPUS
    reserved: CpuSet = NO_CPUS
    store: CpuSet = NO_CPUS
    nodes: CpuSet = NO_CPUS
    device: str = ""


class Memory(NamedTuple):
    policy: Policy = "none"
    nodes: CpuSet = NO_CPUS

    def __str__(self) -> str:
        return f"{self.policy}:{self.nodes}" if self.nodes else self.policy


class Placement(NamedTuple):
    """What the planner decides for one replica, whatever its engine."""

    pinned: bool
    allowed: CpuSet
    # The process's mask.
    affinity: CpuSet
    ranks: tuple[Rank, ...]
    # The allowed cores, and the ranks of all replicas on them.
    cores: tuple[Core, ...]
    shares: tuple[Rank, ...]
    memory: Memory = Memory()
    # The device of each of `ranks`.
    devices: tuple[Device, ...] = ()
    # The cache size that each rank must be given. 0 leaves that to the engine.
    cache_gib: int = 0
    notes: tuple[Note, ...] = ()

    def noted(self, *notes: Note) -> Placement:
        return self._replace(notes=(*self.notes, *notes))

    def nodes_of_cpus(self, cpus: CpuSet) -> CpuSet:
        """Return the nodes that these CPUs are on."""
        return nodes_of(core for core in self.cores if not cpus.isdisjoint(core.cpus))

    @property
    def reserved(self) -> CpuSet:
        return union(rank.reserved for rank in self.ranks)


class Translation(NamedTuple):
    """A placement in an engine's terms. A variable set to None is removed."""

    env: Mapping[str, str | None] = {}
    enforced_by: EnforcedBy = "mask"
    # Under the mask, the engine binds each worker to its device's node.
    binds_workers: bool = False
    # The engine has handed the store cores on, or has said why it could not.
    takes_store: bool = False
    # The program's arguments, where they change.
    args: tuple[str, ...] | None = None
    files: Mapping[str, str] = {}
    notes: tuple[Note, ...] = ()

    def noted(self, *notes: Note) -> Translation:
        return self._replace(notes=(*self.notes, *notes))


class Plan(NamedTuple):
    """A placement and its translation together: what `plan` shows, a launch applies and a record keeps."""

    pinned: bool
    allowed: CpuSet
    affinity: CpuSet
    ranks: tuple[Rank, ...]
    memory: Memory = Memory()
    engine: str = "generic"
    enforced_by: EnforcedBy = "none"
    replica: tuple[int, int] = (0, 1)
    env: Mapping[str, str | None] = {}
    limits: tuple[Limit, ...] = ()
    # A record does not keep the fields from here on.
    cores: tuple[Core, ...] = ()
    shares: tuple[Rank, ...] = ()
    cache_gib: int = 0
    notes: tuple[Note, ...] = ()
    command: tuple[str, ...] = ()
    typed_command: tuple[str, ...] = ()
    # It is for what a shell text will probably start, and decides no launch.
    forecast: bool = False
    files: Mapping[str, str] = {}

    def noted(self, *notes: Note) -> Plan:
        return self._replace(notes=(*self.notes, *notes))

    @property
    def placement(self) -> Placement:
        """Return the CPUs and memory alone, for the rules that take a placement."""
        return Placement(self.pinned, self.allowed, self.affinity, self.ranks, self.cores, self.shares, self.memory)

    @property
    def reserved(self) -> CpuSet:
        return self.placement.reserved


# A plan that has been applied to this process, and corrected to what the kernel granted. Only such a plan is logged.
AppliedPlan = NewType("AppliedPlan", Plan)
