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
        parts = [f"CPUs {self.cpus.brief()}"] if self.cpus else []
        parts += [f"memory nodes {self.nodes}"] if self.nodes else []
        return ", ".join([*parts, f"a quota of {plural(self.quota, 'CPU')}" if self.quota else "no quota"])

    def are_those_of(self, record: LaunchRecord) -> bool:
        has_nodes = self.nodes is None or record.plan.memory.nodes <= self.nodes
        return has_nodes and (self.cpus, self.quota) == (record.cpuset, record.quota)


class LimitReader:
    """Reads a server's limits. It finds the cgroup's folders again only when the server has moved to another."""

    def __init__(self, pid: int) -> None:
        self._pid, self._reader = pid, LiveReader()
        self._marker: CpuSet | None = None
        self._find_cgroups()

    @property
    def sees_cgroup(self) -> bool:
        return bool(self._cgroups.folders("cpuset").paths or self._cgroups.folders("cpu").paths)

    def read(self) -> Limits:
        if cgroups_of(self._reader, self._pid) not in ("", self._membership):
            self._find_cgroups()
        cpus, nodes, quota = self._cgroups.cpuset("cpus"), self._cgroups.cpuset("mems"), self._cgroups.quota()
        return Limits(cpus[0] if cpus else None, nodes[0] if nodes else None, quota[0] if quota else None)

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
    """The store threads that may leave the store cores of the plan in force."""
    reader, record = LiveReader(), None
    with suppress(LaunchError):
        record = find(tree.pid)
    store = store_of(record.plan if record else None)
    return {
        tid
        for pid in tree.members(reader, children_by_parent(reader))[0]
        for tid in thread_ids(reader, pid)
        if store and not (reader.mask(tid) or store) <= store
        if (reader.text(f"/proc/{pid}/task/{tid}/comm") or "").startswith(STORE_THREAD)
    }


def cpu_seconds(pids: Iterable[int]) -> float:
    """The CPU time of these processes, from the clocks whose ids clock_getcpuclockid(3) would give."""
    total = 0.0
    for pid in pids:
        with suppress(OSError):
            total += time.clock_gettime(~pid << 3 | 2)
    return total
