"""The kernel's running totals for threads, quotas and CPUs, and the rates between two readings of them."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ..model.cpuset import CpuSet
from ..model.parsers import natural
from ..system.cgroup import Cgroups
from ..system.probe import CpuTime
from ..system.reader import Reader
from ..system.tasks import Stat, read_stat, thread_ids
from .discovery import Children, ProcessTree
from .observation import Thread, Throttling


class Schedule(NamedTuple):
    """Seconds on a CPU, and seconds waiting for one."""

    run: float
    wait: float


class QuotaTotals(NamedTuple):
    """How many periods a cgroup's quota has had, in how many it ran out, and for how long in all."""

    periods: int
    throttled: int
    seconds: float


@dataclass(frozen=True, slots=True)
class Task:
    """One thread at one moment. Each has its own time, since reading thousands takes a while."""

    pid: int
    tid: int
    at: float
    stat: Stat
    schedule: Schedule | None


@dataclass(frozen=True)
class Reading:
    """The totals of one process tree at one moment."""

    at: float
    # By thread id and start time, as ids are reused.
    tasks: dict[tuple[int, int], Task]
    # By the path of each cpu.stat file.
    quotas: dict[str, QuotaTotals]
    # Descendants that were left out.
    strays: tuple[int, ...] = ()


def take_reading(reader: Reader, tree: ProcessTree, children: Children) -> Reading:
    """Read the totals of each thread of a tree, and of each cgroup whose quota can stop it."""
    members = tree.members(reader, children)
    paths = [f"{folder}/cpu.stat" for folder in Cgroups(reader, str(tree.pid)).folders("cpu").paths]
    began = time.monotonic()
    quotas = {path: _read_quota(reader, path) for path in paths}
    tasks = {}
    for pid in members.pids:
        for tid in thread_ids(reader, pid):
            if task := _read_task(reader, pid, tid):
                tasks[tid, task.stat.started] = task
    return Reading(began, tasks, quotas, tuple(members.strays))


def _read_task(reader: Reader, pid: int, tid: int) -> Task | None:
    schedule = parse_schedstat(reader.text(f"/proc/{pid}/task/{tid}/schedstat") or "")
    read_at = time.monotonic()
    stat = read_stat(reader, pid, tid)
    if stat is None or stat.state in "ZX":
        return None
    return Task(pid, tid, read_at, stat, schedule)


def parse_schedstat(text: str) -> Schedule | None:
    """Read a thread's schedstat. Some kernels lack the file, and some fill it with zeros."""
    fields = text.split()
    if len(fields) < 3 or fields[2] == "0":
        return None
    return Schedule(run=int(fields[0]) / 1e9, wait=int(fields[1]) / 1e9)


def _read_quota(reader: Reader, path: str) -> QuotaTotals:
    totals = {name: natural(text) or 0 for name, text in reader.fields(path, None).items()}
    # cgroup v2 counts microseconds, and v1 nanoseconds.
    seconds = totals.get("throttled_usec", 0) / 1e6 + totals.get("throttled_time", 0) / 1e9
    return QuotaTotals(totals.get("nr_periods", 0), totals.get("nr_throttled", 0), seconds)


def threads_between(reader: Reader, first: Reading, last: Reading, throttled: bool) -> list[Thread]:
    """Return the threads that still exist, each with its mask and with how much it ran and waited."""
    threads = []
    for key, task in last.tasks.items():
        mask = read_mask(reader, task.tid)
        if not mask:
            continue
        earlier = first.tasks.get(key) or _before_its_start(task, first.at)
        run, wait = rates(earlier, task, throttled)
        stat = task.stat
        moved = stat.cpu != earlier.stat.cpu
        threads.append(Thread(task.pid, task.tid, stat.name, mask, stat.cpu, run, wait, moved, stat.started))
    return threads


def _before_its_start(task: Task, at: float) -> Task:
    """Return a first reading for a thread that began during the sample: asleep, on no CPU, with no time used."""
    return replace(task, at=at, stat=task.stat._replace(state="S", ticks=0, cpu=-1), schedule=Schedule(0.0, 0.0))


def rates(first: Task, last: Task, throttled: bool = False) -> tuple[float, float]:
    """Return the fractions of the time that a thread ran, and waited to run."""
    elapsed = last.at - first.at
    if first.schedule and last.schedule:
        run = last.schedule.run - first.schedule.run
        wait = last.schedule.wait - first.schedule.wait
        # A delay is booked only once the thread runs again, and newer kernels book none while a quota holds it back.
        wait_is_booked = run > 0 and not throttled
    else:
        run = (last.stat.ticks - first.stat.ticks) / os.sysconf("SC_CLK_TCK")
        wait = 0.0
        wait_is_booked = False
    stayed_runnable = first.stat.state == last.stat.state == "R"
    if stayed_runnable and not wait_is_booked:
        wait = elapsed
    run = min(max(run, 0.0), elapsed)
    wait = min(max(wait, 0.0), elapsed - run)
    return run / elapsed, wait / elapsed


def throttling_between(first: Reading, last: Reading) -> Throttling | None:
    """Return the worst throttling among the cgroup and its ancestors."""
    found = []
    for path, now in last.quotas.items():
        then = first.quotas.get(path, now)  # the server may have moved to another cgroup meanwhile
        if now.periods > then.periods:
            stalled = (now.seconds - then.seconds) / (last.at - first.at)
            found.append(Throttling(now.periods - then.periods, now.throttled - then.throttled, stalled, path))
    return max(found, key=lambda throttling: throttling.stalled, default=None)


def idle_between(first: Mapping[int, CpuTime], last: Mapping[int, CpuTime]) -> dict[int, float]:
    """Return the fraction of the time that each CPU was idle."""
    idle = {}
    for cpu, now in last.items():
        then = first.get(cpu, now)
        if now.total > then.total:
            idle[cpu] = (now.idle - then.idle) / (now.total - then.total)
    return idle


def read_mask(reader: Reader, tid: int) -> CpuSet | None:
    """Return a thread's mask, or None once it has exited."""
    cpus = reader.mask(tid)
    return _shared(cpus) if cpus else None


@lru_cache(maxsize=1024)
def _shared(cpus: frozenset[int]) -> CpuSet:
    """Return one object for equal masks, since thousands of threads have the same mask of hundreds of CPUs."""
    return CpuSet(cpus)
