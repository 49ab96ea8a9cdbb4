"""Readers for looking at many processes, and at those of other containers."""

import glob
import os
import re

from ..system.cgroup import Cgroups, read_mounts
from ..system.reader import LiveReader, Reader

_OWN_MOUNTS = "/proc/self/mountinfo"
_CGROUP_FOLDER = "/sys/fs/cgroup"
# The cgroup v2 paths in /proc/PID/cgroup and in mountinfo, which the kernel gives from the reader's cgroup namespace.
_UNIFIED_PATH = re.compile(r"^(0::)(/.*)$", re.MULTILINE)
_UNIFIED_ROOT = re.compile(r"^(\d+ \d+ \S+ )(/\S*)(?= .* - cgroup2 )", re.MULTILINE)


class OneLook(LiveReader):
    """Reads the topology and the mounts once, however many servers ask.

    In a container that has the node's cgroups mounted, it also gives their paths as the node knows them.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[str, str | None] = {}
        self._home = _own_namespace_root(LiveReader())

    def text(self, path: str) -> str | None:
        if path.endswith("/cgroup"):
            return self._from_the_top(_UNIFIED_PATH, super().text(path))
        is_same_for_all = path.startswith(("/sys/devices/", _OWN_MOUNTS))
        if not is_same_for_all:
            return super().text(path)
        if path not in self._kept:
            self._kept[path] = self._from_the_top(_UNIFIED_ROOT, super().text(path))
        return self._kept[path]

    def _from_the_top(self, pattern: re.Pattern[str], text: str | None) -> str | None:
        """Rewrite the cgroup paths in a text so that they start at the node's root."""
        if not (text and self._home):
            return text
        return pattern.sub(lambda match: match[1] + os.path.normpath(self._home + match[2]), text)


def _own_namespace_root(reader: Reader) -> str:
    """Return this process's cgroup within a mount from above its namespace, whose root reads as `/../..`."""
    mounts = [mount for mount in read_mounts(reader) if mount.kind == "cgroup2"]
    above = [mount for mount in mounts if set(mount.root.split("/")) == {"", ".."}]
    if top := max(above, key=lambda mount: len(mount.root), default=None):
        for folder in glob.iglob(glob.escape(top.point) + top.root.replace("..", "*")):
            if str(os.getpid()) in (reader.text(f"{folder}/cgroup.procs") or "").split():
                return folder.removeprefix(top.point)
    return ""


class _ThroughItsRoot(LiveReader):
    """Reads cgroup files where a process has them mounted. Only regular ones, since it may have mounted anything."""

    def __init__(self, reader: Reader, pid: int) -> None:
        super().__init__()
        self._reader = reader
        self._pid = pid

    def text(self, path: str) -> str | None:
        if path == _OWN_MOUNTS:
            path = f"/proc/{self._pid}/mountinfo"
        elif path.startswith(_CGROUP_FOLDER):
            path = f"/proc/{self._pid}/root{path}"
        return self._reader.text(path) if os.path.isfile(path) else None


def view_of(reader: Reader, pid: int) -> Reader:
    """Return a reader that finds this process's cgroups if any can. A container has only its own mounted."""
    foreign = cgroups_of(reader, pid) != cgroups_of(reader, os.getpid())
    if foreign and not sees_cgroup(reader, pid) and reader.exists(f"/proc/{pid}/root{_CGROUP_FOLDER}"):
        return _ThroughItsRoot(reader, pid)
    return reader


def sees_cgroup(reader: Reader, pid: int) -> bool:
    """Tell whether a process's cpuset is mounted here, or it has no cgroup at all."""
    return not cgroups_of(reader, pid) or bool(Cgroups(reader, str(pid)).folders("cpuset").paths)


def cgroups_of(reader: Reader, pid: int) -> str:
    """Return a text that is the same for processes in the same cgroups."""
    return reader.text(f"/proc/{pid}/cgroup") or ""
