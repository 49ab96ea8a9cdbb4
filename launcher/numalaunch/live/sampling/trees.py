"""Turn PIDs, or none, into the process trees to look at."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...model.cpuset import CpuSet
from ...model.errors import LaunchError
from ...system import launch_record
from ...system.cgroup import Cgroups
from ...system.launch_record import LaunchRecord
from ...system.reader import Reader
from ...system.tasks import Stat, children_by_parent, read_stat, thread_ids
from ..observation import Identity
from .views import cgroups_of

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # fixed in the kernel's ABI

Children = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class ProcessTree:
    """A process and its descendants. `started` tells it from a later one with the same PID."""

    pid: int
    started: int
    record: LaunchRecord | None
    identity: Identity | None = None

    def is_alive(self, reader: Reader) -> bool:
        stat = read_stat(reader, self.pid)
        return stat is not None and stat.started == self.started and not _is_zombie(reader, self.pid, stat)

    def require_alive(self, reader: Reader, when: str) -> None:
        if not self.is_alive(reader):
            raise LaunchError(f"process {self.pid} exited {when}; see the server's log for the reason")

    def members(self, reader: Reader, children: Children) -> tuple[list[int], list[int]]:
        """Its PID and its descendants' with the same cpuset, and those with another. Never the caller's own."""
        home = cgroups_of(reader, self.pid)
        groups = {pid: cgroups_of(reader, pid) for pid in _descendants(children, self.pid)}
        elsewhere = (pid for pid, own in groups.items() if own not in ("", home))
        strays = [pid for pid in elsewhere if _cpuset(reader, pid) != _cpuset(reader, self.pid)]
        return [self.pid, *sorted(groups.keys() - strays)], sorted(strays)


def find_trees(reader: Reader, pids: Sequence[int], unseen: dict[int, str] | None = None) -> list[ProcessTree]:
    """The servers behind these PIDs, or with none the likeliest ones here.

    One that cannot be looked at is an error, unless there is an `unseen` to receive the reason.
    """
    require_proc(reader)
    children = children_by_parent(reader)
    found: dict[int, ProcessTree] = {}
    for pid in pids or _default_pids(reader):
        try:
            _identify(reader, pid)
            found.update({each: tree_of(reader, each) for each in _servers_behind(reader, children, pid)})
        except LaunchError as error:
            if unseen is None:
                raise
            unseen[pid] = str(error)
    for pid in found:
        if inner := found.keys() & _descendants(children, pid):
            raise LaunchError(f"process {min(inner)} is part of the tree of process {pid}; name only one of them")
    return list(found.values())


def sole_tree(reader: Reader, pids: Sequence[int]) -> ProcessTree:
    """The one server that `repin` may change."""
    if 1 in pids and not _in_container(reader):
        raise LaunchError("process 1 is this host's init, whose tree is the whole system; name the server's PID")
    trees = find_trees(reader, pids)
    if len(trees) > 1:
        listed = ", ".join(str(tree.pid) for tree in trees)
        raise LaunchError(f"found {len(trees)} servers ({listed}), and repin takes one at a time; name its PID")
    return trees[0]


def tree_of(reader: Reader, pid: int) -> ProcessTree:
    return ProcessTree(pid, _identify(reader, pid), launch_record.find(pid))


def require_proc(reader: Reader) -> None:
    if not reader.exists("/proc/self/task"):
        raise LaunchError("there is no /proc to read; check and repin need Linux, with /proc mounted")


def _in_container(reader: Reader) -> bool:
    return reader.link("/proc/self/ns/pid") not in (None, _HOST_PID_NAMESPACE)


def _default_pids(reader: Reader) -> list[int]:
    if launched := [pid for pid in launch_record.launched_pids() if _is_running(reader, pid)]:
        return launched
    first = read_stat(reader, 1)
    # In a pod that shares its PID namespace, PID 1 is the sandbox's placeholder.
    if _in_container(reader) and os.getpid() != 1 and first and first.name not in ("pause", "systemd"):
        return [1]
    raise LaunchError("found no server that numalaunch started, and no container's main process; name a PID")


def _servers_behind(reader: Reader, children: Children, pid: int) -> list[int]:
    """A wrapper such as tini or a supervisor stands for the servers that were launched under it."""
    launched = {
        child
        for child in _descendants(children, pid)
        if _is_running(reader, child) and (record := launch_record.find(child)) and record.pid == child
    }
    return sorted(child for child in launched if launched.isdisjoint(_descendants(children, child))) or [pid]


def _descendants(children: Children, pid: int) -> set[int]:
    found, waiting = {pid}, [pid]
    while waiting:
        new = set(children.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found - {pid, os.getpid()}


def _identify(reader: Reader, pid: int) -> int:
    """The start time of a process that can be looked at."""
    stat = read_stat(reader, pid)
    if not stat:
        if reader.mask(pid):
            raise LaunchError(f"process {pid} belongs to another user and /proc hides it (hidepid); run as that user")
        raise LaunchError(f"there is no process {pid} here; inside a container, use the PID that its own ps shows")
    status = reader.fields(f"/proc/{pid}/status")
    if status.get("Tgid", str(pid)) != str(pid):
        raise LaunchError(f"{pid} is a thread of process {status['Tgid']}; name that PID")
    if _is_zombie(reader, pid, stat):
        raise LaunchError(f"process {pid} ({stat.name}) has exited and awaits its parent; see the server's log")
    if stat.kernel or pid == os.getpid():
        what = "a kernel thread" if stat.kernel else "this command"
        raise LaunchError(f"process {pid} ({stat.name}) is {what}; name the server's PID")
    owner = status.get("Uid", "").split()[1:2]
    if owner not in ([], [str(os.geteuid())]) and reader.forbids(f"/proc/{pid}/maps"):
        raise LaunchError(
            f"process {pid} ({stat.name}) belongs to another user (UID {owner[0]}), so its memory and its plan"
            f" cannot be read; run as that user, as with `docker exec -u {owner[0]}`"
        )
    return stat.started


def _is_zombie(reader: Reader, pid: int, stat: Stat) -> bool:
    """A main thread can exit and leave the others running."""
    return stat.state in "ZX" and len(thread_ids(reader, pid)) <= 1


def _cpuset(reader: Reader, pid: int) -> CpuSet | None:
    found = Cgroups(reader, str(pid)).cpuset("cpus")
    return found[0] if found else None


def _is_running(reader: Reader, pid: int) -> bool:
    stat = read_stat(reader, pid)
    return stat is not None and pid != os.getpid() and not _is_zombie(reader, pid, stat)
