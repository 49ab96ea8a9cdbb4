"""What an engine needs from the planner: its ranks, and how they use threads, CPUs and memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from .cpuset import CpuSet
from .notes import Note
from .options import Given, Span
from .phrases import GIB

# What the launcher knows of a program, which decides how far it may go unasked:
#   unknown       It is left untouched, or under a limit gets thread counts.
#   counted       It gets thread counts, keeps its whole mask, and at most prefers a node.
#   masked        Its mask may be narrowed too, and its memory bound where that is known to fit.
#   self-binding  It would bind itself for the whole host, so the launcher chooses its cores and nodes.
Kind = Literal["unknown", "counted", "masked", "self-binding"]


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
