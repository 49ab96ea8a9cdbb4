"""Read process trees through the reader. Nothing here waits or judges."""

from __future__ import annotations

import mmap
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...model.cpuset import NO_CPUS, CpuSet, union
from ...model.machine import Machine
from ...system.cgroup import Cgroups
from ...system.probe import probe
from ...system.reader import Reader
from ...system.tasks import Stat, children_by_parent
from ...system.topology import CPU_DIR, NODE_DIR
from ..observation import Server
from ..processes import Pages, Process, Thread
from . import counters, procfs
from .counters import Reading
from .trees import ProcessTree
from .views import cgroups_of, sees_cgroup

_DRIVER_FOLDERS = ("/proc/driver/nvidia/gpus", "/sys/class/kfd", "/sys/class/accel")


def read_trees(
    reader: Reader, trees: Sequence[ProcessTree], views: Sequence[Reader], earlier: Sequence[Reading | None]
) -> list[Reading]:
    """The running totals of each tree, through its own view."""
    children = children_by_parent(reader)
    readings = []
    for tree, view, before in zip(trees, views, earlier, strict=True):
        pids, strays = tree.members(view, children)
        reading = counters.take_reading(view, pids, Cgroups(view, str(tree.pid)).folders("cpu")[1], before)
        readings.append(replace(reading, strays=tuple(strays)))
    return readings


def read_server(
    reader: Reader, tree: ProcessTree, first: Reading, last: Reading, idle: Mapping[int, float], with_pages: bool
) -> Server:
    """What a tree did between two readings, and where it is now."""
    throttling = counters.throttling_between(first, last)
    by_pid: dict[int, list[Thread]] = defaultdict(list)
    for thread in counters.threads_between(reader, first, last, bool(throttling and throttling.throttled)):
        by_pid[thread.pid].append(thread)
    stats = {task.pid: task.stat for task in last.tasks.values()}
    is_pool = tree.record is not None and tree.record.workload.independent
    processes = tuple(
        _process(reader, threads, stats[pid], with_pages, is_pool and stats[pid].parent == tree.pid)
        for pid, threads in by_pid.items()
    )
    cgroup_seen = sees_cgroup(reader, tree.pid)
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
        record_seen=not reader.forbids(f"/proc/{tree.pid}/root"),
        strays=last.strays,
        identity=tree.identity,
    )


def read_pages(reader: Reader, pid: int, name: str) -> Pages | None:
    """None where they may not be read. A kernel without NUMA, and a process that has just exited, have none."""
    path = f"/proc/{pid}/numa_maps"
    text = reader.text(path)
    return None if text is None and reader.forbids(path) else procfs.parse_numa_maps(text or "", "llama" in name)


def _process(reader: Reader, threads: list[Thread], stat: Stat, with_pages: bool, under_master: bool) -> Process:
    pid = threads[0].pid
    name = next((thread.name for thread in threads if thread.tid == pid), threads[0].name)
    maps = reader.text(f"/proc/{pid}/maps")
    # Where its mappings may not be read, any process may be driving the host's accelerators.
    accelerated = any(map(reader.names, _DRIVER_FOLDERS)) if maps is None else procfs.maps_accelerator(maps)
    pages = read_pages(reader, pid, name) if with_pages else None
    assists = under_master and procfs.assists_a_pool(reader.text(f"/proc/{pid}/cmdline") or "")
    return Process(
        pid, name, tuple(threads), pages, stat.resident_pages * mmap.PAGESIZE, accelerated, stat.parent, assists
    )


def _machine(reader: Reader, pid: int, masks: CpuSet, cgroup_seen: bool) -> Machine:
    """Where its cpuset cannot be seen, only the masks of those who share its cgroups are known to be allowed."""
    if cgroups_of(reader, pid) == cgroups_of(reader, os.getpid()):
        masks |= reader.mask(os.getpid()) or NO_CPUS
    online = reader.ids(f"{CPU_DIR}/online") if cgroup_seen else None
    return probe(reader, process=str(pid), affinity=online or masks, sizes=False)
