"""Read the kernel's running totals for process trees before and after a pause, and turn them into a sample."""

from __future__ import annotations

import mmap
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ...model.cpuset import NO_CPUS, CpuSet, union
from ...model.errors import LaunchError
from ...model.machine import Machine
from ...model.parsers import natural
from ...system.cgroup import Cgroups
from ...system.probe import probe, read_cpu_times
from ...system.reader import Reader
from ...system.tasks import Stat, children_by_parent, read_stat, thread_ids
from ...system.topology import CPU_DIR, NODE_DIR
from ..observation import Pages, Process, Server, Thread, Throttling
from . import procfs
from .discovery import ProcessTree
from .procfs import Schedule
from .views import cgroups_of, sees_cgroup, view_of

_DRIVER_FOLDERS = ("/proc/driver/nvidia/gpus", "/sys/class/kfd", "/sys/class/accel")


def sample(
    reader: Reader, trees: Sequence[ProcessTree], interval: float, unseen: dict[int, str], with_pages: bool = True
) -> tuple[Server, ...]:
    """Sample all trees over the same period. `unseen` receives those that exit meanwhile.

    Counting pages walks page tables, so it can be left out.
    """
    views = [view_of(reader, tree.pid) for tree in trees]
    began = time.monotonic()
    firsts = read_trees(reader, trees, views, [None] * len(trees))
    # The CPUs are timed between the two readings, which would themselves keep one from being idle.
    cpu_times = read_cpu_times(reader)
    # Each thread is timed from its own first reading, so the time that the others' took is part of its sample.
    time.sleep(max(interval / 2, interval - (time.monotonic() - began)))
    idle = idle_between(cpu_times, read_cpu_times(reader))
    servers = []
    for view, tree, first, last in zip(views, trees, firsts, read_trees(reader, trees, views, firsts), strict=True):
        try:
            servers.append(read_server(view, tree, first, last, idle, with_pages))
        except LaunchError as error:
            unseen[tree.pid] = str(error)
    return tuple(servers)


def read_trees(
    reader: Reader, trees: Sequence[ProcessTree], views: Sequence[Reader], earlier: Sequence[Reading | None]
) -> list[Reading]:
    """The running totals of each tree, through its own view."""
    children = children_by_parent(reader)
    readings = []
    for tree, view, before in zip(trees, views, earlier, strict=True):
        pids, strays = tree.members(view, children)
        reading = take_reading(view, pids, Cgroups(view, str(tree.pid)).folders("cpu")[1], before)
        readings.append(replace(reading, strays=tuple(strays)))
    return readings


def read_server(
    reader: Reader, tree: ProcessTree, first: Reading, last: Reading, idle: Mapping[int, float], with_pages: bool
) -> Server:
    """What a tree did between two readings, and where it is now."""
    throttling = throttling_between(first, last)
    by_pid: dict[int, list[Thread]] = defaultdict(list)
    for thread in threads_between(reader, first, last, bool(throttling and throttling.throttled)):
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
    if not processes:
        raise LaunchError(f"every thread of process {tree.pid} ended while it was being sampled; try again")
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
    """A process's pages, or None if they may not be read. Without NUMA, or once it has exited, there are none."""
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
    """The machine as a process has it. Where its cpuset is hidden, only the masks in its cgroups are known."""
    if cgroups_of(reader, pid) == cgroups_of(reader, os.getpid()):
        masks |= reader.mask(os.getpid()) or NO_CPUS
    online = reader.ids(f"{CPU_DIR}/online") if cgroup_seen else None
    return probe(reader, process=str(pid), affinity=online or masks, sizes=False)


@dataclass(frozen=True)
class Task:
    """One thread at one moment. Each has its own time, since reading thousands takes a while."""

    pid: int
    tid: int
    at: float
    stat: Stat
    schedule: Schedule | None


@dataclass(frozen=True)
class Reading:
    at: float
    # By thread id and start time, as ids are reused.
    tasks: dict[tuple[int, int], Task]
    # Periods, throttled periods and throttled seconds, by cpu.stat file.
    quotas: dict[str, tuple[int, int, float]]
    # Descendants that were left out.
    strays: tuple[int, ...] = ()


def take_reading(reader: Reader, pids: Iterable[int], cpu_folders: Sequence[str], earlier: Reading | None) -> Reading:
    at = time.monotonic()
    quotas = {path: _read_quota(reader, path) for path in (f"{folder}/cpu.stat" for folder in cpu_folders)}
    # Most threads sleep, and one that has not run since the earlier reading has nothing new in its stat file.
    asleep = {task.tid: task for task in earlier.tasks.values() if task.stat.state != "R"} if earlier else {}
    tasks = {}
    for pid in pids:
        for tid in thread_ids(reader, pid):
            schedule = procfs.parse_schedstat(reader.text(f"/proc/{pid}/task/{tid}/schedstat") or "")
            read_at, known = time.monotonic(), asleep.get(tid)
            stat = known.stat if known and schedule and known.schedule == schedule else read_stat(reader, pid, tid)
            if stat and stat.state not in "ZX":
                tasks[tid, stat.started] = Task(pid, tid, read_at, stat, schedule)
    return Reading(at, tasks, quotas)


def threads_between(reader: Reader, first: Reading, last: Reading, throttled: bool) -> list[Thread]:
    threads = []
    for key, task in last.tasks.items():
        if mask := read_mask(reader, task.tid):
            earlier = first.tasks.get(key) or _unborn(task, first.at)
            run, wait = rates(earlier, task, throttled)
            stat = task.stat
            moved = stat.cpu != earlier.stat.cpu
            threads.append(Thread(task.pid, task.tid, stat.name, mask, stat.cpu, run, wait, moved, stat.started))
    return threads


def rates(first: Task, last: Task, throttled: bool = False) -> tuple[float, float]:
    """The fractions of the time that a thread ran, and waited to run."""
    elapsed = last.at - first.at
    if first.schedule and last.schedule:
        run, wait = last.schedule.run - first.schedule.run, last.schedule.wait - first.schedule.wait
    else:
        run, wait = (last.stat.ticks - first.stat.ticks) / os.sysconf("SC_CLK_TCK"), 0.0
    run = min(max(run, 0.0), elapsed)
    # A delay is booked only once the thread runs again, and newer kernels book none while a quota holds it back.
    unbooked = throttled or not run or not (first.schedule and last.schedule)
    if unbooked and first.stat.state == last.stat.state == "R":
        wait = elapsed
    return run / elapsed, min(max(wait, 0.0), elapsed - run) / elapsed


def throttling_between(first: Reading, last: Reading) -> Throttling | None:
    """The worst throttling among the cgroup and its ancestors."""
    found = []
    for path, totals in last.quotas.items():
        earlier = first.quotas.get(path, totals)  # the server may have moved to another cgroup meanwhile
        periods, throttled, seconds = (new - old for new, old in zip(totals, earlier, strict=True))
        if periods > 0:
            found.append(Throttling(int(periods), int(throttled), seconds / (last.at - first.at), path))
    return max(found, key=lambda throttling: throttling.stalled, default=None)


def idle_between(first: dict[int, tuple[int, int]], last: dict[int, tuple[int, int]]) -> dict[int, float]:
    return {
        cpu: (idle - first[cpu][0]) / (total - first[cpu][1])
        for cpu, (idle, total) in last.items()
        if cpu in first and total > first[cpu][1]
    }


def read_mask(reader: Reader, tid: int) -> CpuSet | None:
    """A thread's mask, or None once it has exited."""
    cpus = reader.mask(tid)
    return _shared(cpus) if cpus else None


@lru_cache(maxsize=1024)
def _shared(cpus: frozenset[int]) -> CpuSet:
    """One object for equal masks, since thousands of threads have the same mask of hundreds of CPUs."""
    return CpuSet(cpus)


def _unborn(task: Task, at: float) -> Task:
    return Task(task.pid, task.tid, at, replace(task.stat, state="S", ticks=0, cpu=-1), Schedule(0.0, 0.0))


def _read_quota(reader: Reader, path: str) -> tuple[int, int, float]:
    totals = {name: natural(text) or 0 for name, text in reader.fields(path, None).items()}
    seconds = totals.get("throttled_usec", 0) / 1e6 + totals.get("throttled_time", 0) / 1e9
    return totals.get("nr_periods", 0), totals.get("nr_throttled", 0), seconds
