"""Parse the /proc files that psutil does not offer for each thread or node."""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import NamedTuple

from ..model.cpuset import CpuSet
from .observation import Pages, union

_KERNEL_THREAD = 0x00200000
_NODE_PAGES = re.compile(rb" N(\d+)=(\d+)")
_FIELDS = re.compile(rb" (anon|mapmax|kernelpagesize_kB)=(\d+)")
_POLICY = re.compile(rb"\w+ (?:weighted )?(interleave|bind|prefer)(?: \(many\))?(?:=[\w|]+)?:([\d,-]+)")
_DEVICE = re.compile(rb"/dev/(nvidia|kfd|dri/render|davinci|accel|neuron|vfio)|\[vfio-device\]")


class Stat(NamedTuple):
    """Times are in clock ticks."""

    name: str
    state: str
    kernel: bool
    ticks: int
    started: int
    cpu: int


class Schedule(NamedTuple):
    """Seconds on a CPU, and seconds waiting for one."""

    run: float
    wait: float


def read(path: str) -> bytes:
    """Raises OSError. A task that has exited can give ENOENT, ESRCH or an empty file."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 1 << 16), b""))
    finally:
        os.close(descriptor)


def read_optional(path: str) -> bytes:
    try:
        return read(path)
    except OSError:
        return b""


def read_stat(pid: int, tid: int) -> Stat | None:
    return parse_stat(read_optional(f"/proc/{pid}/task/{tid}/stat"))


def read_cgroups(pid: int) -> bytes:
    return read_optional(f"/proc/{pid}/cgroup")


def thread_ids(pid: int) -> list[int]:
    try:
        return sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def parse_stat(data: bytes) -> Stat | None:
    """The name is whatever the thread chose, parentheses and newlines included."""
    head, _, tail = data.rpartition(b") ")
    fields = tail.split()
    if not head or len(fields) < 37:
        return None
    return Stat(
        name=printable(head.partition(b"(")[2].decode(errors="replace")),
        state=fields[0].decode(),
        kernel=bool(int(fields[6]) & _KERNEL_THREAD),
        ticks=int(fields[11]) + int(fields[12]),
        started=int(fields[19]),
        cpu=int(fields[36]),
    )


def parse_schedstat(data: bytes) -> Schedule | None:
    """Some kernels lack the file, and some fill it with zeros."""
    fields = data.split()
    if len(fields) < 3 or fields[2] == b"0":
        return None
    return Schedule(int(fields[0]) / 1e9, int(fields[1]) / 1e9)


def parse_cpu_times(data: bytes) -> dict[int, tuple[int, int]]:
    """Idle and total ticks by CPU id. psutil's list drops the ids, which have holes when CPUs are offline."""
    times = {}
    for name, *fields in (line.split() for line in data.splitlines() if line[:3] == b"cpu" and line[3:4].isdigit()):
        ticks = [int(field) for field in fields[:8]]
        times[int(name[3:])] = sum(ticks[3:5]), sum(ticks)
    return times


def parse_numa_maps(data: bytes) -> Pages:
    """The kernel escapes spaces and `=` in file names, so no name can pass for a field."""
    private, interleaved, shared = Counter[int](), Counter[int](), Counter[int]()
    named = set()
    for line in data.splitlines():
        policy = _POLICY.match(line)
        interleaves = policy is not None and policy[1] == b"interleave"
        if policy and not interleaves:
            named.add(policy[2].decode())
        counts = {int(node): int(count) for node, count in _NODE_PAGES.findall(line)}
        fields = {name: int(value) for name, value in _FIELDS.findall(line)}
        own = b"mapmax" not in fields and fields.get(b"anon") == sum(counts.values())
        kind = (interleaved if interleaves else private) if own else shared
        kind.update({node: count * fields.get(b"kernelpagesize_kB", 4) << 10 for node, count in counts.items()})
    return Pages(dict(private), dict(interleaved), dict(shared), union(map(CpuSet.parse, named)))


def maps_accelerator(maps: bytes) -> bool:
    return _DEVICE.search(maps) is not None


def printable(name: str) -> str:
    return name if name.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in name)
