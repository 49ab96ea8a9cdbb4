"""Watch process trees for a moment. All of them are watched over the same period."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import psutil

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.machine import Machine
from ..model.phrases import plural
from ..system.cgroup import Cgroups
from ..system.probe import probe
from ..system.reader import LiveReader
from ..system.topology import CPU_DIR, NODE_DIR
from . import counters, procfs
from .counters import Reading
from .findings import CODES
from .observation import Gap, Pages, Process, Server, Thread, union
from .recorded import launch_of
from .targets import Target

_READER = LiveReader()
_NEED_A_PLAN = {"cpuset-changed", "outside-plan"}
_NEED_DELAYS = {"threads-stacked", "too-many-threads", "replicas-overlap"}


def sample(targets: Sequence[Target], interval: float, codes: Collection[str] = CODES) -> tuple[Server, ...]:
    """`codes` are the findings to be judged. Counting pages walks the server's page tables, so it is done on need."""
    folders = [Cgroups(_READER, str(target.pid)).folders("cpu")[1] for target in targets]

    def read_all(trees: Sequence[tuple[list[int], list[int]]]) -> list[Reading]:
        return [counters.take_reading(_READER, pids, cgroup) for (pids, _), cgroup in zip(trees, folders, strict=True)]

    firsts = read_all([target.tree() for target in targets])
    # The CPUs are timed between the two readings, which would themselves keep one from being idle.
    cpu_times = counters.read_cpu_times()
    time.sleep(interval)
    idle = counters.idle_between(cpu_times, counters.read_cpu_times())
    trees = [target.tree() for target in targets]
    servers = []
    for target, (_, strays), first, last in zip(targets, trees, firsts, read_all(trees), strict=True):
        server = _describe(target, first, last, "remote-pages" in codes)
        servers.append(replace(server, idle=idle, gaps=tuple(_gaps(server, last, strays, set(codes)))))
    return tuple(servers)


def read_pages(pid: int) -> Pages | None:
    try:
        return procfs.parse_numa_maps(procfs.read(f"/proc/{pid}/numa_maps"))
    except PermissionError:
        return None
    except OSError:  # a kernel without NUMA, or a process that has just exited
        return Pages()


def _describe(target: Target, first: Reading, last: Reading, with_pages: bool) -> Server:
    throttling = counters.throttling_between(first, last)
    by_pid: dict[int, list[Thread]] = defaultdict(list)
    for thread in counters.threads_between(first, last, bool(throttling and throttling.throttled)):
        by_pid[thread.pid].append(thread)
    processes = tuple(_process(pid, threads, with_pages) for pid, threads in by_pid.items())
    machine = _machine(target.pid, union(thread.mask for threads in by_pid.values() for thread in threads))
    target.require_alive("while it was being sampled")
    return Server(
        target.pid,
        processes,
        machine,
        launch_of(target.record) if target.record else None,
        throttling,
        memory_nodes=_READER.ids(f"{NODE_DIR}/has_memory") or NO_CPUS,
    )


def _process(pid: int, threads: list[Thread], with_pages: bool) -> Process:
    try:
        resident = psutil.Process(pid).memory_info().rss
    except psutil.Error:
        resident = 0
    name = next((thread.name for thread in threads if thread.tid == pid), threads[0].name)
    accelerated = procfs.maps_accelerator(procfs.read_optional(f"/proc/{pid}/maps"))
    return Process(pid, name, tuple(threads), read_pages(pid) if with_pages else None, resident, accelerated)


def _machine(pid: int, masks: CpuSet) -> Machine:
    """Where its cpuset cannot be seen, only the masks of those who share its cgroups are known to be allowed."""
    if procfs.read_cgroups(pid) == procfs.read_cgroups(os.getpid()):
        masks |= os.sched_getaffinity(0)
    online = None if _cgroup_unseen(pid) else _READER.ids(f"{CPU_DIR}/online")
    return probe(_READER, process=str(pid), affinity=online or masks, sizes=False)


def _cgroup_unseen(pid: int) -> bool:
    return bool(procfs.read_cgroups(pid)) and not Cgroups(_READER, str(pid)).folders("cpuset")[1]


def _gaps(server: Server, last: Reading, strays: list[int], codes: set[str]) -> Iterator[Gap]:
    if codes & _NEED_DELAYS and not any(task.schedule for task in last.tasks.values()):
        yield Gap("no-schedstat", "this kernel keeps no run-queue delays, so waiting is estimated from thread states")
    if "remote-pages" in codes and (closed := [process.pid for process in server.processes if process.pages is None]):
        yield Gap("pages-unreadable", f"may not read the pages of {_listed(closed)}; run with CAP_SYS_PTRACE")
    if _cgroup_unseen(server.pid):
        yield Gap(
            "cgroup-unseen", "its cpuset and quota are not visible from here; run in its container or on the host"
        )
    if strays:
        yield Gap("other-cpuset", f"left out {_listed(strays)}, in another cpuset; name each on its own")
    if not server.launch and codes & _NEED_A_PLAN and codes != set(CODES):
        yield Gap(
            "no-plan",
            f"there is no record of a launch, so {' and '.join(sorted(codes & _NEED_A_PLAN))} cannot be found",
        )


def _listed(pids: Sequence[int]) -> str:
    return f"{plural(len(pids), 'PID')} ({', '.join(map(str, pids[:8]))}{', ...' * (len(pids) > 8)})"
