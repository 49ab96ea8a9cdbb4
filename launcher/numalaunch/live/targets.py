"""Turn PIDs, or none, into the process trees to look at."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..system import launch_record
from ..system.cgroup import Cgroups
from ..system.launch_record import LaunchRecord
from ..system.reader import LiveReader
from . import procfs

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # fixed in the kernel's ABI


@dataclass(frozen=True)
class Target:
    """`started` tells the process from a later one with the same PID."""

    pid: int
    started: int
    record: LaunchRecord | None

    def require_alive(self, when: str) -> None:
        stat = procfs.read_stat(self.pid, self.pid)
        if not stat or stat.started != self.started or _is_zombie(self.pid, stat):
            raise LaunchError(f"process {self.pid} exited {when}; see the server's log for the reason")

    def tree(self) -> tuple[list[int], list[int]]:
        """Its PID and its descendants' with the same cpuset, and those with another. Never the caller's own."""
        home = procfs.read_cgroups(self.pid)
        groups = {pid: procfs.read_cgroups(pid) for pid in _descendants(self.pid)}
        strays = [pid for pid, own in groups.items() if own not in (b"", home) and _cpuset(pid) != _cpuset(self.pid)]
        return [self.pid, *sorted(groups.keys() - strays)], sorted(strays)


def find_targets(pids: Sequence[int]) -> list[Target]:
    if not os.path.isdir("/proc/self/task"):
        raise LaunchError("there is no /proc to read; check and repin need Linux, with /proc mounted")
    for pid in pids:
        _identify(pid)
    found = dict.fromkeys(server for pid in pids or _default_pids() for server in _servers_behind(pid))
    for pid in found:
        if inner := found.keys() & _descendants(pid):
            raise LaunchError(f"process {min(inner)} is part of the tree of process {pid}; name only one of them")
    return [Target(pid, _identify(pid), launch_record.find(pid)) for pid in found]


def in_container() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE
    except OSError:
        return False


def _default_pids() -> list[int]:
    if launched := list(filter(_is_running, launch_record.launched_pids())):
        return sorted(launched)
    first = procfs.read_stat(1, 1)
    # In a pod that shares its PID namespace, PID 1 is the sandbox's placeholder.
    if in_container() and os.getpid() != 1 and first and first.name not in ("pause", "systemd"):
        return [1]
    raise LaunchError("found no server that numalaunch started, and no container's main process; name a PID")


def _servers_behind(pid: int) -> list[int]:
    """A wrapper such as tini or a supervisor stands for the servers that were launched under it."""
    launched = [
        child
        for child in filter(_is_running, _descendants(pid))
        if (record := launch_record.find(child)) and record.pid == child
    ]
    return sorted(child for child in launched if set(launched).isdisjoint(_descendants(child))) or [pid]


def _descendants(pid: int) -> set[int]:
    try:
        return {child.pid for child in psutil.Process(pid).children(recursive=True)} - {os.getpid()}
    except psutil.Error:
        return set()


def _identify(pid: int) -> int:
    """The start time of a process that can be looked at."""
    stat = procfs.read_stat(pid, pid)
    if not stat:
        if _is_hidden(pid):
            raise LaunchError(f"process {pid} belongs to another user and /proc hides it (hidepid); run as that user")
        raise LaunchError(f"there is no process {pid} here; inside a container, use the PID that its own ps shows")
    status = LiveReader().fields(f"/proc/{pid}/status")
    if status.get("Tgid", str(pid)) != str(pid):
        raise LaunchError(f"{pid} is a thread of process {status['Tgid']}; name that PID")
    if _is_zombie(pid, stat):
        raise LaunchError(f"process {pid} ({stat.name}) has exited and awaits its parent; see the server's log")
    if stat.kernel or pid == os.getpid():
        what = "a kernel thread" if stat.kernel else "this command"
        raise LaunchError(f"process {pid} ({stat.name}) is {what}; name the server's PID")
    owner = status.get("Uid", "").split()[1:2]
    if owner not in ([], [str(os.geteuid())]) and not _may_inspect(pid):
        raise LaunchError(
            f"process {pid} ({stat.name}) belongs to another user (UID {owner[0]}), so its memory and its plan"
            f" cannot be read; run as that user, as with `docker exec -u {owner[0]}`"
        )
    return stat.started


def _is_zombie(pid: int, stat: procfs.Stat) -> bool:
    """A main thread can exit and leave the others running."""
    return stat.state in "ZX" and len(procfs.thread_ids(pid)) <= 1


def _is_hidden(pid: int) -> bool:
    try:
        os.sched_getaffinity(pid)
    except OSError:
        return False
    return True


def _may_inspect(pid: int) -> bool:
    try:
        os.close(os.open(f"/proc/{pid}/maps", os.O_RDONLY))
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def _cpuset(pid: int) -> CpuSet | None:
    found = Cgroups(LiveReader(), str(pid)).cpuset("cpus")
    return found[0] if found else None


def _is_running(pid: int) -> bool:
    stat = procfs.read_stat(pid, pid)
    return stat is not None and pid != os.getpid() and not _is_zombie(pid, stat)
