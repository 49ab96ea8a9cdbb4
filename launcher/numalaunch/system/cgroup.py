"""Find a process's cgroups through the mount table, and read their limits: v1, v2, mixed, or a legacy cpuset mount."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from ..model.cpuset import CpuSet
from ..model.parsers import natural
from .reader import Reader

FILESYSTEMS = ("cgroup", "cgroup2", "cpuset")
TOP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_KUBELET_MOUNTS = ("/dev/termination-log", "/var/run/secrets/kubernetes.io")
_UNIFIED = ""
_NO_MEMORY_LIMIT = 1 << 60  # v1 writes "unlimited" as a number near 2**63


class Mount(NamedTuple):
    root: str
    point: str
    kind: str
    options: str


class Cgroups:
    """The cgroups of one process. Each limit comes with the file that it was read from."""

    def __init__(self, reader: Reader, process: str = "self") -> None:
        self._reader, self._process = reader, process
        self._paths: dict[str, str] = {}
        for line in (reader.text(f"/proc/{process}/cgroup") or "").splitlines():
            fields = line.split(":", 2)
            if len(fields) == 3:
                self._paths.update(dict.fromkeys(fields[1].split(","), fields[2]))
        if not self._paths and (legacy := reader.text(f"/proc/{process}/cpuset")):
            self._paths = {"cpuset": legacy, _UNIFIED: legacy}
        self._mounts = {mount.point: mount for mount in read_mounts(reader)} if self._paths else {}

    def cpuset(self, kind: Literal["cpus", "mems"]) -> tuple[CpuSet, str] | None:
        """The effective "cpus" or "mems", from the nearest cgroup that has the controller."""
        unified, folders = self.folders("cpuset")
        # v1's own list is within its parent's, and empty only in cpuset_v2_mode. A noprefix mount drops "cpuset.".
        v1_names = (f"cpuset.{kind}", f"cpuset.effective_{kind}", kind)
        for folder in folders:
            for name in (f"cpuset.{kind}.effective",) if unified else v1_names:
                if found := self._reader.ids(f"{folder}/{name}"):
                    return found, f"{folder}/{name}"
        return None

    def quota(self) -> tuple[float, str] | None:
        """The tightest CPU quota over all visible ancestors, in CPUs."""
        unified, folders = self.folders("cpu")
        found = []
        for folder in folders:
            path = f"{folder}/cpu.max" if unified else f"{folder}/cpu.cfs_quota_us"
            words = (self._reader.text(path) or "").split()
            if words and (runtime := natural(words[0])):
                period = natural("".join(words[1:2])) if unified else self._reader.number(f"{folder}/cpu.cfs_period_us")
                if period:
                    found.append((runtime / period, path))
        return min(found, default=None)

    def memory_limits(self) -> list[tuple[int, str]]:
        """Of all visible ancestors, tightest first. Above memory.high, a server without swap all but stops."""
        unified, folders = self.folders("memory")
        names = ("memory.max", "memory.high") if unified else ("memory.limit_in_bytes",)
        paths = (f"{folder}/{name}" for folder in folders for name in names)
        found = ((self._reader.number(path) or _NO_MEMORY_LIMIT, path) for path in paths)
        return sorted(pair for pair in found if pair[0] < _NO_MEMORY_LIMIT)

    def is_pod_without_exclusive_cpus(self) -> bool:
        """Only a Guaranteed pod can have any, and the kubelet gives every other kind a positive OOM adjustment."""
        path = "".join(self._paths.values())
        if "kubepods" in path and ("burstable" in path or "besteffort" in path):
            return True
        # In a cgroup namespace of its own, a container sees none of that path.
        adjustment = self._reader.number(f"/proc/{self._process}/oom_score_adj")
        return bool(adjustment) and any(map(self._reader.exists, _KUBELET_MOUNTS))

    def folders(self, controller: str) -> tuple[bool, list[str]]:
        """Whether a controller is on v2, and its folders from the process's own up to the mount point."""
        mounts = [mount for mount in self._mounts.values() if controller in (mount.kind, *mount.options.split(","))]
        unified = not mounts
        if unified:
            mounts = [mount for mount in self._mounts.values() if mount.kind == "cgroup2"]
        own = _parts(self._paths.get(_UNIFIED if unified else controller, ".."))
        for mount in sorted(mounts, key=lambda mount: len(mount.root)):
            root = _parts(mount.root)
            below = own[len(root) :]
            if own[: len(root)] == root and ".." not in below:
                return unified, ["/".join([mount.point, *below[:depth]]) for depth in range(len(below), -1, -1)]
        return unified, []


def read_mounts(reader: Reader) -> list[Mount]:
    return list(_from_mountinfo(reader)) or list(_from_mounts(reader))


def _from_mountinfo(reader: Reader) -> Iterator[Mount]:
    for line in (reader.text("/proc/self/mountinfo") or "").splitlines():
        if " - c" in line:
            left, right = (half.split(" ") for half in line.split(" - ", 1))
            if len(left) >= 5 and len(right) >= 3 and right[0] in FILESYSTEMS:
                yield Mount(_unescape(left[3]), _unescape(left[4]), right[0], right[2])


def _from_mounts(reader: Reader) -> Iterator[Mount]:
    for line in (reader.text("/proc/mounts") or "").splitlines():
        fields = line.split(" ")
        if len(fields) >= 4 and fields[2] in FILESYSTEMS:
            yield Mount("/", _unescape(fields[1]), fields[2], fields[3])


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _unescape(path: str) -> str:
    """Undo the octal escapes that the mount table has for spaces, line breaks and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
