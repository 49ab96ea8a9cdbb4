"""Read the kernel's running totals for a process tree, and turn two readings into rates."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ...model.cpuset import CpuSet
from ...model.parsers import natural
from ...system.reader import Reader
from ...system.tasks import Stat, read_stat, thread_ids
from ..observation import Throttling
from ..processes import Thread
from . import procfs
from .procfs import Schedule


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
    """The worst among the cgroup and its ancestors."""
    found = []
    for path, totals in last.quotas.items():
        periods, throttled, seconds = (new - old for new, old in zip(totals, first.quotas[path], strict=True))
        if periods > 0:
            found.append(Throttling(int(periods), int(throttled), seconds / (last.at - first.at), path))
    return max(found, key=lambda throttling: throttling.stalled, default=None)


def read_cpu_times(reader: Reader) -> dict[int, tuple[int, int]]:
    return procfs.parse_cpu_times(reader.text("/proc/stat") or "")


def idle_between(first: dict[int, tuple[int, int]], last: dict[int, tuple[int, int]]) -> dict[int, float]:
    return {
        cpu: (idle - first[cpu][0]) / (total - first[cpu][1])
        for cpu, (idle, total) in last.items()
        if cpu in first and total > first[cpu][1]
    }


def read_mask(reader: Reader, tid: int) -> CpuSet | None:
    """None once the thread has exited."""
    cpus = reader.mask(tid)
    return _shared(cpus) if cpus else None


@lru_cache(maxsize=1024)
def _shared(cpus: frozenset[int]) -> CpuSet:
    """Thousands of threads have the same mask of hundreds of CPUs."""
    return CpuSet(cpus)


def _unborn(task: Task, at: float) -> Task:
    return Task(task.pid, task.tid, at, replace(task.stat, state="S", ticks=0, cpu=-1), Schedule(0.0, 0.0))


def _read_quota(reader: Reader, path: str) -> tuple[int, int, float]:
    totals = {name: natural(text) or 0 for name, text in reader.fields(path, None).items()}
    seconds = totals.get("throttled_usec", 0) / 1e6 + totals.get("throttled_time", 0) / 1e9
    return totals.get("nr_periods", 0), totals.get("nr_throttled", 0), seconds
