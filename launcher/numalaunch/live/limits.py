"""What the watcher reads every second. It must cost next to nothing."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.phrases import plural
from ..system.cgroup import Cgroups
from ..system.launch_record import LaunchRecord, find
from ..system.reader import LiveReader
from ..system.tasks import children_by_parent, thread_ids
from .discovery import ProcessTree
from .observation import STORE_THREAD, store_of
from .views import cgroups_of, view_of


class Limits(NamedTuple):
    cpus: CpuSet | None
    nodes: CpuSet | None
    quota: float | None

    def __str__(self) -> str:
        parts = []
        if self.cpus:
            parts.append(f"CPUs {self.cpus.brief()}")
        if self.nodes:
            parts.append(f"memory nodes {self.nodes}")
        parts.append(f"a quota of {plural(self.quota, 'CPU')}" if self.quota else "no quota")
        return ", ".join(parts)

    def are_those_of(self, record: LaunchRecord) -> bool:
        """Tell whether a record's plan was made for these limits."""
        has_nodes = self.nodes is None or record.plan.memory.nodes <= self.nodes
        return has_nodes and self.cpus == record.cpuset and self.quota == record.quota


class LimitReader:
    """Reads a server's limits. It finds the cgroup's folders again only when the server has moved to another."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._reader = LiveReader()
        self._marker: CpuSet | None = None
        self._find_cgroups()

    @property
    def sees_cgroup(self) -> bool:
        return bool(self._cgroups.folders("cpuset").paths or self._cgroups.folders("cpu").paths)

    def read(self) -> Limits:
        if cgroups_of(self._reader, self._pid) not in ("", self._membership):
            self._find_cgroups()
        cpus = self._cgroups.cpuset("cpus")
        nodes = self._cgroups.cpuset("mems")
        quota = self._cgroups.quota()
        return Limits(cpus.ids if cpus else None, nodes.ids if nodes else None, quota.cpus if quota else None)

    def mark(self, cpus: CpuSet | None) -> None:
        """Leave one CPU out of the watcher's own mask, if it is in the server's cpuset.

        Before Linux 6.2 any change of a cpuset wipes the masks in it, so this shows one that is undone between reads.
        """
        self._marker = None
        if cpus and len(cpus) > 1 and cgroups_of(self._reader, os.getpid()) == self._membership:
            with suppress(OSError):
                os.sched_setaffinity(0, cpus - {min(cpus)})
                self._marker = CpuSet(os.sched_getaffinity(0))

    def masks_were_wiped(self) -> bool:
        return self._marker is not None and (self._reader.mask(0) or NO_CPUS) != self._marker

    def _find_cgroups(self) -> None:
        self._membership = cgroups_of(self._reader, self._pid)
        self._cgroups = Cgroups(view_of(self._reader, self._pid), str(self._pid))


def stray_store_threads(tree: ProcessTree) -> set[int]:
    """Return the store threads that may leave the store cores of the plan in force."""
    try:
        record = find(tree.pid)
    except LaunchError:
        return set()
    store = store_of(record.plan if record else None)
    if not store:
        return set()
    reader = LiveReader()
    strays = set()
    for pid in tree.members(reader, children_by_parent(reader)).pids:
        for tid in thread_ids(reader, pid):
            mask = reader.mask(tid)
            may_leave = mask is not None and not mask <= store
            if may_leave and (reader.text(f"/proc/{pid}/task/{tid}/comm") or "").startswith(STORE_THREAD):
                strays.add(tid)
    return strays


def cpu_seconds(pids: Iterable[int]) -> float:
    """Return the CPU time that these processes have used."""
    total = 0.0
    for pid in pids:
        clock = ~pid << 3 | 2  # what clock_getcpuclockid(3) would give
        with suppress(OSError):
            total += time.clock_gettime(clock)
    return total
