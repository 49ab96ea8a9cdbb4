"""Read process trees through the reader. Nothing here waits or judges."""

from __future__ import annotations

import mmap
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..model.cpuset import NO_CPUS, CpuSet, union
from ..model.machine import Machine
from ..system.cgroup import Cgroups
from ..system.probe import probe
from ..system.reader import Reader
from ..system.tasks import children_by_parent
from ..system.topology import CPU_DIR, NODE_DIR
from . import counters, procfs
from .counters import Reading
from .observation import Pages, Process, Server, Thread
from .trees import ProcessTree, cgroups_of


def read_trees(reader: Reader, trees: Sequence[ProcessTree]) -> list[Reading]:
    """The running totals of each tree, as close to one moment as can be."""
    children = children_by_parent(reader)
    members = [(tree.members(reader, children), Cgroups(reader, str(tree.pid)).folders("cpu")[1]) for tree in trees]
    return [
        replace(counters.take_reading(reader, pids, folders), strays=tuple(strays))
        for (pids, strays), folders in members
    ]


def read_server(
    reader: Reader, tree: ProcessTree, first: Reading, last: Reading, idle: Mapping[int, float], with_pages: bool
) -> Server:
    """What a tree did between two readings, and where it is now."""
    throttling = counters.throttling_between(first, last)
    by_pid: dict[int, list[Thread]] = defaultdict(list)
    for thread in counters.threads_between(reader, first, last, bool(throttling and throttling.throttled)):
        by_pid[thread.pid].append(thread)
    resident = {task.pid: task.stat.resident_pages * mmap.PAGESIZE for task in last.tasks.values()}
    processes = tuple(_process(reader, pid, threads, resident[pid], with_pages) for pid, threads in by_pid.items())
    cgroup_seen = not cgroups_of(reader, tree.pid) or bool(Cgroups(reader, str(tree.pid)).folders("cpuset")[1])
    masks = union(thread.mask for threads in by_pid.values() for thread in threads)
    machine = _machine(reader, tree.pid, masks, cgroup_seen)
    tree.require_alive(reader, "while it was being sampled")
    return Server(
        tree.pid,
        processes,
        machine,
        tree.record,
        throttling,
        idle,
        memory_nodes=reader.ids(f"{NODE_DIR}/has_memory") or NO_CPUS,
        delays_seen=any(task.schedule for task in last.tasks.values()),
        cgroup_seen=cgroup_seen,
        strays=last.strays,
    )


def read_pages(reader: Reader, pid: int) -> Pages | None:
    """None where they may not be read. A kernel without NUMA, and a process that has just exited, have none."""
    path = f"/proc/{pid}/numa_maps"
    text = reader.text(path)
    return None if text is None and reader.forbids(path) else procfs.parse_numa_maps(text or "")


def _process(reader: Reader, pid: int, threads: list[Thread], resident: int, with_pages: bool) -> Process:
    name = next((thread.name for thread in threads if thread.tid == pid), threads[0].name)
    accelerated = procfs.maps_accelerator(reader.text(f"/proc/{pid}/maps") or "")
    return Process(pid, name, tuple(threads), read_pages(reader, pid) if with_pages else None, resident, accelerated)


def _machine(reader: Reader, pid: int, masks: CpuSet, cgroup_seen: bool) -> Machine:
    """Where its cpuset cannot be seen, only the masks of those who share its cgroups are known to be allowed."""
    if cgroups_of(reader, pid) == cgroups_of(reader, os.getpid()):
        masks |= reader.mask(os.getpid()) or NO_CPUS
    online = reader.ids(f"{CPU_DIR}/online") if cgroup_seen else None
    return probe(reader, process=str(pid), affinity=online or masks, sizes=False)
