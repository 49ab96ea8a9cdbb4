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
_DOCKER_MARKS = ("/.dockerenv", "/run/.containerenv")
_UNIFIED = ""
_NO_MEMORY_LIMIT = 1 << 60  # v1 writes "unlimited" as a number near 2**63


class Mount(NamedTuple):
    root: str
    point: str
    kind: str
    options: str


class Ids(NamedTuple):
    """A list of CPUs or nodes, and the file that it was read from."""

    ids: CpuSet
    source: str


class Quota(NamedTuple):
    cpus: float
    source: str


class MemoryLimit(NamedTuple):
    size: int
    source: str


class Folders(NamedTuple):
    """A controller's folders, from the process's own up to the mount point. There are none if it is not mounted."""

    is_v2: bool
    paths: list[str]


class Cgroups:
    """The cgroups of one process. Each limit comes with the file that it was read from."""

    def __init__(self, reader: Reader, process: str = "self") -> None:
        self._reader = reader
        self._process = process
        self._paths = _read_membership(reader, process)
        self._mounts = {mount.point: mount for mount in read_mounts(reader)} if self._paths else {}

    def cpuset(self, kind: Literal["cpus", "mems"]) -> Ids | None:
        """Return the effective "cpus" or "mems", from the nearest cgroup that has the controller."""
        folders = self.folders("cpuset")
        v2_names = [f"cpuset.{kind}.effective"]
        # v1's own list is within its parent's, and empty only in cpuset_v2_mode. A noprefix mount drops "cpuset.".
        v1_names = [f"cpuset.{kind}", f"cpuset.effective_{kind}", kind]
        names = v2_names if folders.is_v2 else v1_names
        for folder in folders.paths:
            for name in names:
                if found := self._reader.ids(f"{folder}/{name}"):
                    return Ids(found, f"{folder}/{name}")
        return None

    def isolated_partition(self) -> str | None:
        """Return the file that puts the process in a cpuset partition without load balancing, if one does.

        The nearest valid partition decides. A member, and a partition that reads as `isolated invalid (...)`, take
        their CPUs from the partition above them.
        """
        folders = self.folders("cpuset")
        if not folders.is_v2:
            return None
        for folder in folders.paths:
            path = f"{folder}/cpuset.cpus.partition"
            kind = self._reader.text(path)
            if kind == "isolated":
                return path
            if kind == "root":
                break
        return None

    def quota(self) -> Quota | None:
        """Return the tightest CPU quota over all visible ancestors."""
        folders = self.folders("cpu")
        read_quota = self._v2_quota if folders.is_v2 else self._v1_quota
        return min(filter(None, map(read_quota, folders.paths)), default=None)

    def _v2_quota(self, folder: str) -> Quota | None:
        path = f"{folder}/cpu.max"
        numbers = [natural(word) for word in (self._reader.text(path) or "").split()]
        if len(numbers) < 2:
            return None
        runtime, period = numbers[:2]
        return Quota(runtime / period, path) if runtime and period else None

    def _v1_quota(self, folder: str) -> Quota | None:
        path = f"{folder}/cpu.cfs_quota_us"
        runtime = self._reader.number(path)
        if not runtime:
            return None
        period = self._reader.number(f"{folder}/cpu.cfs_period_us")
        return Quota(runtime / period, path) if period else None

    def memory_limits(self) -> list[MemoryLimit]:
        """Return the memory limits of all visible ancestors, tightest first."""
        folders = self.folders("memory")
        # memory.high counts as a limit, because above it a server without swap all but stops.
        names = ("memory.max", "memory.high") if folders.is_v2 else ("memory.limit_in_bytes",)
        limits = []
        for folder in folders.paths:
            for name in names:
                size = self._reader.number(f"{folder}/{name}")
                if size and size < _NO_MEMORY_LIMIT:
                    limits.append(MemoryLimit(size, f"{folder}/{name}"))
        return sorted(limits)

    def is_pod_without_exclusive_cpus(self) -> bool:
        """Tell whether the process is in a pod that is not Guaranteed, and so cannot have exclusive CPUs."""
        path = "".join(self._paths.values())
        if "kubepods" in path and ("burstable" in path or "besteffort" in path):
            return True
        # In a cgroup namespace of its own, a container sees none of that path. The kubelet gives every pod that is
        # not Guaranteed a positive OOM adjustment.
        adjustment = self._reader.number(f"/proc/{self._process}/oom_score_adj")
        return bool(adjustment) and any(map(self._reader.exists, _KUBELET_MOUNTS))

    def has_docker_marks(self) -> bool:
        """Return whether the signs are there that OpenVINO Model Server needs before it reads the quota."""
        path = "".join(self._paths.values())
        return "docker" in path or "kubepods" in path or any(map(self._reader.exists, _DOCKER_MARKS))

    def folders(self, controller: str) -> Folders:
        """Find a controller's folders: in a v1 mount that has it, or else in the v2 mount."""
        mounts = [mount for mount in self._mounts.values() if controller in (mount.kind, *mount.options.split(","))]
        is_v2 = not mounts
        if is_v2:
            mounts = [mount for mount in self._mounts.values() if mount.kind == "cgroup2"]
        own = _parts(self._paths.get(_UNIFIED if is_v2 else controller, ".."))
        for mount in sorted(mounts, key=lambda mount: len(mount.root)):
            root = _parts(mount.root)
            below = own[len(root) :]
            is_within_mount = own[: len(root)] == root and ".." not in below
            if is_within_mount:
                depths = range(len(below), -1, -1)
                return Folders(is_v2, ["/".join([mount.point, *below[:depth]]) for depth in depths])
        return Folders(is_v2, [])


def _read_membership(reader: Reader, process: str) -> dict[str, str]:
    """Return the path of a process's cgroup for each controller. That of v2 is under the empty name."""
    paths: dict[str, str] = {}
    for line in (reader.text(f"/proc/{process}/cgroup") or "").splitlines():
        fields = line.split(":", 2)
        if len(fields) == 3:
            _, controllers, path = fields
            paths.update(dict.fromkeys(controllers.split(","), path))
    if not paths and (legacy := reader.text(f"/proc/{process}/cpuset")):
        return {"cpuset": legacy, _UNIFIED: legacy}
    return paths


def read_mounts(reader: Reader) -> list[Mount]:
    """Return the cgroup mounts, from mountinfo or else from the older /proc/mounts."""
    return list(_from_mountinfo(reader)) or list(_from_mounts(reader))


def _from_mountinfo(reader: Reader) -> Iterator[Mount]:
    for line in (reader.text("/proc/self/mountinfo") or "").splitlines():
        if " - c" not in line:  # a quick way past the many other mounts of a busy host
            continue
        mount, filesystem = (half.split(" ") for half in line.split(" - ", 1))
        if len(mount) >= 5 and len(filesystem) >= 3 and filesystem[0] in FILESYSTEMS:
            yield Mount(root=_unescape(mount[3]), point=_unescape(mount[4]), kind=filesystem[0], options=filesystem[2])


def _from_mounts(reader: Reader) -> Iterator[Mount]:
    for line in (reader.text("/proc/mounts") or "").splitlines():
        fields = line.split(" ")
        if len(fields) >= 4 and fields[2] in FILESYSTEMS:
            yield Mount(root="/", point=_unescape(fields[1]), kind=fields[2], options=fields[3])


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _unescape(path: str) -> str:
    """Undo the octal escapes that the mount table has for spaces, line breaks and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
