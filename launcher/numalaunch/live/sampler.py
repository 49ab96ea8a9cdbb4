"""Read the kernel's running totals for process trees before and after a pause, and turn them into a sample."""

from __future__ import annotations

import mmap
import os
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ..engines.libraries import variables_of_loaded
from ..model.cpuset import NO_CPUS, CpuSet, union
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..model.parsers import natural
from ..system.cgroup import Cgroups
from ..system.probe import CpuTime, probe, read_cpu_times
from ..system.reader import Reader
from ..system.tasks import Stat, children_by_parent, listening_ports, read_command, read_stat, thread_ids
from ..system.topology import CPU_DIR, NODE_DIR
from .discovery import Children, ProcessTree, noting, recognised
from .observation import Pages, Process, Server, Thread, Throttling, grouped, masks_of
from .views import cgroups_of, sees_cgroup, view_of

_DRIVER_FOLDERS = ("/proc/driver/nvidia/gpus", "/sys/class/kfd", "/sys/class/accel")
_NODE_PAGES = re.compile(r" N(\d+)=(\d+)")
_FIELDS = re.compile(r" (anon|mapmax|kernelpagesize_kB)=(\d+)")
_POLICY = re.compile(r"\w+ (?:weighted )?(interleave|bind|prefer)(?: \(many\))?(?:=[\w|]+)?:([\d,-]+)")
# A GGUF file, by its name. Hugging Face's cache and Ollama's store keep it under a hash, among other things.
_NAMED_WEIGHTS = re.compile(r" file=\S*\.gguf(?:\\040\(deleted\))? ")
_HASHED_WEIGHTS = re.compile(r" file=\S*/blobs/(?:sha256-)?[0-9a-f]{64}")
_POOL_ASSISTANT = re.compile(r"multiprocessing\.(resource_tracker|forkserver)")
_DEVICE = re.compile(r"/dev/(nvidia|kfd|dri/render|davinci|accel|neuron|vfio)|\[vfio-device\]")


def sample(
    reader: Reader, trees: Sequence[ProcessTree], interval: float, unseen: dict[int, str], with_pages: bool = True
) -> tuple[Server, ...]:
    """Sample all trees over the same period. `unseen` receives those that exit meanwhile.

    Counting pages walks page tables, so it can be left out.
    """
    views = [view_of(reader, tree.pid) for tree in trees]
    began = time.monotonic()
    firsts = _read_trees(reader, trees, views)
    # The CPUs are timed between the two readings, which would themselves keep one from being idle.
    cpu_times = read_cpu_times(reader)
    # Each thread is timed from its own first reading, so the time that the others' took is part of its sample.
    time.sleep(max(interval / 2, interval - (time.monotonic() - began)))
    idle = idle_between(cpu_times, read_cpu_times(reader))
    servers = []
    for view, tree, first, last in zip(views, trees, firsts, _read_trees(reader, trees, views), strict=True):
        with noting(unseen, tree.pid):
            servers.append(read_server(view, tree, first, last, idle, with_pages))
    return tuple(servers)


def _read_trees(reader: Reader, trees: Sequence[ProcessTree], views: Sequence[Reader]) -> list[Reading]:
    """The running totals of each tree, through its own view."""
    children = children_by_parent(reader)
    return [_take_reading(view, tree, children) for tree, view in zip(trees, views, strict=True)]


def read_server(
    reader: Reader, tree: ProcessTree, first: Reading, last: Reading, idle: Mapping[int, float], with_pages: bool
) -> Server:
    """What a tree did between two readings, and where it is now."""
    throttling = throttling_between(first, last)
    threads = threads_between(reader, first, last, bool(throttling and throttling.throttled))
    stats = {task.pid: task.stat for task in last.tasks.values()}
    commands = {pid: read_command(pid) for pid in stats}
    processes = tuple(
        _process(reader, own, stats[pid], commands[pid], with_pages, stats[pid].parent == tree.pid)
        for pid, own in grouped(threads, lambda thread: thread.pid).items()
    )
    cgroup_seen = sees_cgroup(reader, tree.pid)
    machine = _machine(reader, tree.pid, masks_of(threads), cgroup_seen)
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
        ports=_ports(processes) if tree.identity else None,
        command=next(filter(None, (recognised(commands[each.pid], each.name) for each in processes)), None),
    )


def _ports(processes: Sequence[Process]) -> tuple[int, ...] | None:
    """Those of the first process that listens. Its workers' own ports are for each other."""
    return next((ports for process in processes if (ports := listening_ports(process.pid)) != ()), ())


def read_pages(reader: Reader, pid: int, name: str) -> Pages | None:
    """A process's pages, or None if they may not be read. Without NUMA, or once it has exited, there are none."""
    path = f"/proc/{pid}/numa_maps"
    text = reader.text(path)
    return None if text is None and reader.forbids(path) else parse_numa_maps(text or "", "llama" in name)


def _process(
    reader: Reader, threads: list[Thread], stat: Stat, command: str, with_pages: bool, under_master: bool
) -> Process:
    pid = threads[0].pid
    name = next((thread.name for thread in threads if thread.tid == pid), threads[0].name)
    maps = reader.text(f"/proc/{pid}/maps")
    # Where its mappings may not be read, any process may be driving the host's accelerators.
    accelerated = any(map(reader.names, _DRIVER_FOLDERS)) if maps is None else bool(_DEVICE.search(maps))
    pages = read_pages(reader, pid, name) if with_pages else None
    assists, kind = under_master and bool(_POOL_ASSISTANT.search(command)), hash(re.sub(r"\d+", "", command))
    variables = variables_of_loaded(maps or "")
    resident = stat.resident_pages * mmap.PAGESIZE
    return Process(pid, name, tuple(threads), pages, resident, accelerated, stat.parent, assists, kind, variables)


def _machine(reader: Reader, pid: int, masks: CpuSet, cgroup_seen: bool) -> Machine:
    """The machine as a process has it. Where its cpuset is hidden, only the masks in its cgroups are known."""
    if cgroups_of(reader, pid) == cgroups_of(reader, os.getpid()):
        masks |= reader.mask(os.getpid()) or NO_CPUS
    online = reader.ids(f"{CPU_DIR}/online") if cgroup_seen else None
    return probe(reader, process=str(pid), affinity=online or masks)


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
    at: float
    # By thread id and start time, as ids are reused.
    tasks: dict[tuple[int, int], Task]
    # Periods, throttled periods and throttled seconds, by cpu.stat file.
    quotas: dict[str, tuple[int, int, float]]
    # Descendants that were left out.
    strays: tuple[int, ...] = ()


def _take_reading(reader: Reader, tree: ProcessTree, children: Children) -> Reading:
    pids, strays = tree.members(reader, children)
    paths = [f"{folder}/cpu.stat" for folder in Cgroups(reader, str(tree.pid)).folders("cpu").paths]
    reading = Reading(time.monotonic(), {}, {path: _read_quota(reader, path) for path in paths}, tuple(strays))
    for pid in pids:
        for tid in thread_ids(reader, pid):
            schedule = parse_schedstat(reader.text(f"/proc/{pid}/task/{tid}/schedstat") or "")
            read_at, stat = time.monotonic(), read_stat(reader, pid, tid)
            if stat and stat.state not in "ZX":
                reading.tasks[tid, stat.started] = Task(pid, tid, read_at, stat, schedule)
    return reading


def threads_between(reader: Reader, first: Reading, last: Reading, throttled: bool) -> list[Thread]:
    threads = []
    for key, task in last.tasks.items():
        if mask := read_mask(reader, task.tid):
            earlier = first.tasks.get(key)
            if earlier is None:  # it began during the sample
                unborn = task.stat._replace(state="S", ticks=0, cpu=-1)
                earlier = replace(task, at=first.at, stat=unborn, schedule=Schedule(0.0, 0.0))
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


def idle_between(first: dict[int, CpuTime], last: dict[int, CpuTime]) -> dict[int, float]:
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


def _read_quota(reader: Reader, path: str) -> tuple[int, int, float]:
    totals = {name: natural(text) or 0 for name, text in reader.fields(path, None).items()}
    seconds = totals.get("throttled_usec", 0) / 1e6 + totals.get("throttled_time", 0) / 1e9
    return totals.get("nr_periods", 0), totals.get("nr_throttled", 0), seconds


class Schedule(NamedTuple):
    """Seconds on a CPU, and seconds waiting for one."""

    run: float
    wait: float


def parse_schedstat(text: str) -> Schedule | None:
    """Some kernels lack the file, and some fill it with zeros."""
    fields = text.split()
    if len(fields) < 3 or fields[2] == "0":
        return None
    return Schedule(int(fields[0]) / 1e9, int(fields[1]) / 1e9)


def parse_numa_maps(text: str, maps_only_gguf: bool = False) -> Pages:
    """The kernel escapes spaces and `=` in file names, so no name can pass for a field."""
    private, interleaved, shared = Counter[int](), Counter[int](), Counter[int]()
    named, weights, weights_are_shared = set(), Counter[int](), False
    for line in text.splitlines():
        policy = _POLICY.match(line)
        interleaves = policy is not None and policy[1] == "interleave"
        if policy and not interleaves:
            named.add(policy[2])
        counts = {int(node): int(count) for node, count in _NODE_PAGES.findall(line)}
        fields = {name: int(value) for name, value in _FIELDS.findall(line)}
        own = "mapmax" not in fields and fields.get("anon") == sum(counts.values())
        kind = (interleaved if interleaves else private) if own else shared
        sizes = {node: count * fields.get("kernelpagesize_kB", 4) << 10 for node, count in counts.items()}
        kind.update(sizes)
        if not own and (_NAMED_WEIGHTS.search(line) or (maps_only_gguf and _HASHED_WEIGHTS.search(line))):
            weights.update(sizes)
            weights_are_shared |= "mapmax" in fields
    policy_nodes = union(map(CpuSet.parse, named))
    return Pages(dict(private), dict(interleaved), dict(shared), policy_nodes, dict(weights), weights_are_shared)
