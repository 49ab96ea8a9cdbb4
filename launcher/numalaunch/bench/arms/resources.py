"""The memory, CPUs and ports that servers need and use, so that arms fit and keep out of each other's way."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import psutil

from ...model.cpuset import NO_CPUS, CpuSet, union
from ...model.errors import LaunchError
from ...model.machine import Core, Machine, cpus_of
from ...model.phrases import gibibytes
from ...replicas.values import LAST_PORT
from ...resolve.planning import Job
from ...system.reader import LiveReader
from ..request import BenchRequest
from ..results.stored import ReplicaCpus

# vLLM polls for a second after its last request. A server that polls for ever slows every round alike.
_LONGEST_IDLE_WAIT = 2
# A process is idle if it takes less than this much CPU time in a window.
_IDLE_CPU_SECONDS = 0.015
_WINDOW_SECONDS = 0.1
_COUNTING_ERROR_SECONDS = 0.03


@dataclass(frozen=True)
class MemoryNeed:
    """The least that some servers take. `nodes` counts workers that size their cache as a part of a node."""

    private: int = 0
    mapped: int = 0
    nodes: float = 0

    @classmethod
    def of(cls, jobs: Iterable[Job]) -> MemoryNeed:
        """Return the need of several servers, from one job for each."""
        needs = []
        for job in jobs:
            load = job.workload
            mapped = load.memory.weight_bytes if job.engine and job.engine.serving.maps_weights else 0
            private = load.cache.size + load.memory.weight_bytes - mapped
            needs.append(cls(load.ranks * private, mapped, load.ranks * load.cache.node_fraction))
        return cls.together(needs)

    @classmethod
    def together(cls, needs: Sequence[MemoryNeed]) -> MemoryNeed:
        """Add needs up. Servers that map the same weights share one copy."""
        return cls(
            private=sum(need.private for need in needs),
            mapped=max(need.mapped for need in needs),
            nodes=sum(need.nodes for need in needs),
        )


@dataclass(frozen=True)
class FreeMemory:
    size: int
    nodes: int

    @classmethod
    def on(cls, machine: Machine) -> FreeMemory:
        """Return what this machine has free or can reclaim now, within the cgroup's limit and the allowed nodes."""
        totals = [machine.nodes[node].total or 0 for node in machine.usable_nodes]
        bounds = (psutil.virtual_memory().available, machine.memory_limit, sum(totals))
        return cls(min(bound for bound in bounds if bound), max(1, len(totals)))

    def shortage(self, need: MemoryNeed) -> str | None:
        """Say why the need does not fit, or return None if it does."""
        size = need.private + need.mapped
        if size > self.size:
            return f"weights and caches take at least {gibibytes(size)}, and {gibibytes(self.size)} is free"
        if need.nodes > self.nodes:
            return f"with no cache size set, the servers take {need.nodes / self.nodes:.0%} of it"
        return None


def held_by(pids: Iterable[int]) -> int:
    """Return the memory of these process trees that a copy of them would need again."""
    return sum(sizes.get("RssAnon", 0) for sizes in _memory_sizes(pids))


def peak_memory(pids: Iterable[int]) -> int:
    """Add up each process's most resident memory in these trees. Their mapped files count once."""
    processes = list(_memory_sizes(pids))
    files = [sizes.get("RssFile", 0) for sizes in processes]
    return sum(sizes.get("VmHWM", 0) for sizes in processes) - sum(files) + max(files, default=0)


def _memory_sizes(pids: Iterable[int]) -> Iterator[dict[str, int]]:
    for process in _trees_of(pids):
        status = LiveReader().text(f"/proc/{process.pid}/status") or ""
        yield {name: int(kib) << 10 for name, kib in re.findall(r"(\w+):\s*(\d+) kB", status)}


def _trees_of(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            found += [root, *root.children(recursive=True)]
    return found


def replica_cpus(pids: Mapping[str, int], cores: Sequence[Core]) -> dict[str, ReplicaCpus]:
    """Read each replica's CPUs from its threads' masks, which also works for an arm that numalaunch did not place."""
    siblings = {cpu: core.cpus for core in cores for cpu in core.cpus}
    found: dict[str, ReplicaCpus] = {}
    for name, pid in pids.items():
        masks = set(_thread_masks(pid))
        pinned = [mask for mask in masks if mask.issubset(siblings.get(min(mask), ()))]
        found[name] = {"allowed": str(union(masks)), "pinned": str(union(pinned))}
    return found


def spare_cpus(replicas: Iterable[ReplicaCpus], cores: Sequence[Core]) -> CpuSet:
    """Return the CPUs of the whole cores that no replica uses. A spare SMT sibling would take from its core."""
    used = union(CpuSet.parse(replica["allowed"]) for replica in replicas)
    if not used:
        return NO_CPUS
    return cpus_of(core for core in cores if used.isdisjoint(core.cpus))


def move_to_cpus(pids: Iterable[int], cpus: CpuSet) -> None:
    """Move process trees to these CPUs. A container's nginx may be another user's, and then stays where it is."""
    for process in _trees_of(pids):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(process.pid, cpus)


@contextlib.contextmanager
def running_on(cpus: CpuSet) -> Iterator[None]:
    """Hold this process to the CPUs for one round. A server that is started later must inherit the whole mask."""
    with contextlib.ExitStack() as afterwards:
        if cpus:
            afterwards.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, cpus)
        yield


def _thread_masks(pid: int) -> Iterator[CpuSet]:
    if not hasattr(os, "sched_getaffinity"):
        return
    for process in _trees_of([pid]):
        with contextlib.suppress(psutil.Error):
            for thread in process.threads():
                with contextlib.suppress(OSError):
                    yield CpuSet(os.sched_getaffinity(thread.id))


async def until_idle(pids: Iterable[int], seconds: float = _LONGEST_IDLE_WAIT) -> None:
    """Wait for loaded servers to fall idle, so that they take no CPU from another arm's round."""
    processes = _trees_of(pids)
    deadline = time.monotonic() + seconds
    while processes and time.monotonic() < deadline:
        before = _cpu_seconds(processes)
        await asyncio.sleep(_WINDOW_SECONDS)
        if all(used - before.get(pid, 0) < _IDLE_CPU_SECONDS for pid, used in _cpu_seconds(processes).items()):
            return


class OtherWork:
    """Measures how much of some CPUs goes to anything but the given process trees, from the moment it is made."""

    def __init__(self, cpus: Iterable[int], pids: Iterable[int]) -> None:
        self.cpus = {f"cpu{cpu}" for cpu in cpus}
        self.pids = list(pids)
        self.ours = self._our_seconds()
        self.busy = self._busy_seconds()
        self.began = time.monotonic()

    def share(self) -> float:
        """Return the others' part of the CPUs' time so far. The kernel counts in ticks, so a few are no evidence."""
        busy = self._busy_seconds() - self.busy
        seconds = time.monotonic() - self.began
        ours = self._our_seconds() - self.ours
        theirs = max(0, busy - ours - _COUNTING_ERROR_SECONDS)
        return min(1, theirs / (seconds * len(self.cpus)))

    def _our_seconds(self) -> float:
        return sum(_cpu_seconds(_trees_of(self.pids)).values())

    def _busy_seconds(self) -> float:
        """Return the time spent in programs or in a hypervisor's other guests. Interrupts may be the load's own."""
        ticks = 0
        for line in (LiveReader().text("/proc/stat") or "").splitlines():
            row = line.split()
            if row and row[0] in self.cpus:
                user_nice_system = row[1:4]
                stolen = row[8:9]
                ticks += sum(map(int, user_nice_system + stolen))
        return ticks / os.sysconf("SC_CLK_TCK")


def _cpu_seconds(processes: Iterable[psutil.Process]) -> dict[int, float]:
    used = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            used[process.pid] = times.user + times.system + times.children_user + times.children_system
    return used


def ports_for_arms(request: BenchRequest, arms: int, each: int) -> list[list[int]]:
    """Choose `each` ports for every arm. Arms that run one after another share those that the user named."""
    if request.port and not request.takes_turns:
        return [choose_ports(each, request.port)] * arms
    ports = choose_ports(arms * each, request.port)
    return [ports[start : start + each] for start in range(0, len(ports), each)]


def choose_ports(count: int, first: int | None) -> list[int]:
    """Return consecutive ports from `first`, or any that are free."""
    if first is not None and first + count - 1 > LAST_PORT:
        raise LaunchError(f"{first} from --port leaves no room for {count} ports below {LAST_PORT}; choose a lower one")
    with contextlib.ExitStack() as held:
        ports = range(first, first + count) if first else [0] * count
        return [held.enter_context(_bound(port)).getsockname()[1] for port in ports]


def require_free(port: int) -> None:
    """Refuse a port that is in use, since a stranger on it would pass the health check and take the load."""
    _bound(port).close()


def _bound(port: int) -> socket.socket:
    probe = socket.socket()
    try:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, int(port != 0))
        probe.bind(("127.0.0.1", port))
    except OSError as error:
        probe.close()
        raise LaunchError(
            f"cannot listen on port {port}: {error.strerror}. nginx takes --port and the replicas the ports after it; "
            "choose another --port, or leave it out to use free ones"
        ) from None
    return probe
