"""The stages of a launch, each with a type of its own.

An engine states a Workload (see workload.py), and the planner answers with a Placement. The engine puts that into its
own terms as a Translation. The two make the Plan that every command consumes, and a launch turns it into an
AppliedPlan.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple, NewType

from .cpuset import NO_CPUS, CpuSet, union
from .machine import Core, Device, Limit, nodes_of
from .notes import Note

# What holds a rank to its CPUs: the engine, which pins each rank, or only the process mask.
EnforcedBy = Literal["engine", "mask", "none"]
# The kernel's modes. The launcher sets only the first four, and keeps another that the user's command has set.
Policy = Literal["none", "bind", "preferred", "interleave", "local", "weighted-interleave", "unknown"]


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
