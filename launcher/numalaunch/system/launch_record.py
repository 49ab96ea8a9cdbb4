"""The plan of a running server, kept for `check`, `repin` and inner launchers.

It is a file because setproctitle overwrites /proc/PID/environ. Its name holds the PID namespace, the PID and the
start time, so neither a reused PID nor another container that shares /dev/shm can be mistaken for the server.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..model.codec import plan_document, workload_document
from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.machine import Device
from ..model.parsers import natural
from ..model.plan import Plan, Workload
from .files import remove, write_whole
from .reader import LiveReader
from .record_reader import fields_of
from .tasks import read_stat

VERSION = 1
FOLDERS = ("/dev/shm", "/tmp")
_PREFIX = "numalaunch-plan-"
_MAX_BYTES = 4 << 20
_MAX_ANCESTORS = 64


class DamagedRecord(LaunchError):
    pass


@dataclass(frozen=True)
class LaunchRecord:
    """It holds no secret: no command, and only the variables that the launcher changed."""

    pid: int
    plan: Plan
    # What the plan was made from, so that `repin` decides by the same rules.
    workload: Workload
    options: Mapping[str, str]
    devices: tuple[Device, ...]
    cpuset: CpuSet | None
    affinity_before: CpuSet
    # The options that an inner launcher cannot find in its environment, and what the plan's variables were before.
    flags: tuple[str, ...] = ()
    env_before: Mapping[str, str | None] = field(default_factory=dict)
    quota: float | None = None
    # The record as the launch wrote it, once `repin` has changed the plan.
    at_launch: LaunchRecord | None = None
    path: str = ""

    @property
    def original(self) -> LaunchRecord:
        """A pool that has changed its number of workers has been planned afresh."""
        return self.at_launch if self.at_launch and len(self.at_launch.plan.ranks) == len(self.plan.ranks) else self

    @property
    def was_narrowed(self) -> bool:
        """Whether the launcher was started on less than its cpuset, as under taskset."""
        return self.affinity_before != self.cpuset


def write(record: LaunchRecord) -> str | None:
    """Return the file's path, or None where nothing can be written, which never stops a launch."""
    namespace, own_start = _namespace(record.pid), _start_time(record.pid)
    if not namespace or own_start is None:
        return None
    for folder in FOLDERS:
        for name, pid, started in _entries(folder, namespace):
            if pid == record.pid or _start_time(pid) != started:
                remove(f"{folder}/{name}")
        path = f"{folder}/{_PREFIX}{namespace}-{record.pid}-{own_start}"
        try:
            write_whole(path, encoded(record), 0o644)
        except OSError:
            continue
        return path
    return None


def update(record: LaunchRecord) -> None:
    """Rewrite a record that `find` gave. It raises OSError."""
    write_whole(record.path, encoded(record), 0o644, owner=os.lstat(record.path).st_uid)


def find(pid: int, *, own: bool = False) -> LaunchRecord | None:
    """The record of a process or of its nearest launched ancestor. `own` says that it is the calling process."""
    files = files_in_sight(pid, own=own)
    for _ in range(_MAX_ANCESTORS if files else 0):
        stat = read_stat(LiveReader(), pid)
        if stat is None or stat.started < min(started for _, started in files):
            break  # its ancestors are older still
        if any(started == stat.started for _, started in files):
            status = LiveReader().fields(f"/proc/{pid}/status")
            path = files.get((natural(status.get("NSpid", str(pid)).rpartition("\t")[2]) or pid, stat.started))
            if path and (record := _read(path, pid, status.get("Uid", "").split())):
                return record
        pid = stat.parent
    return None


def files_in_sight(pid: int, *, own: bool = False) -> dict[tuple[int, int], str]:
    """The records of a process's PID namespace that its folders hold, by the PID in there and the start time."""
    namespace = _namespace(pid)
    root = "" if own or not os.access(f"/proc/{pid}/root/", os.X_OK) else f"/proc/{pid}/root"
    return {
        (inner_pid, started): f"{root}{folder}/{name}"
        for folder in (FOLDERS if namespace else ())
        for name, inner_pid, started in _entries(root + folder, namespace)
    }


def launched_pids() -> list[int]:
    """The live processes of this PID namespace that have a record."""
    namespace = _namespace(os.getpid())
    entries = (entry for folder in FOLDERS for entry in _entries(folder, namespace))
    return sorted({pid for _, pid, started in entries if _start_time(pid) == started})


def _entries(folder: str, namespace: int | None) -> Iterator[tuple[str, int, int]]:
    try:
        names = os.listdir(folder)
    except OSError:
        return
    prefix = f"{_PREFIX}{namespace}-"
    for name in names:
        if name.startswith(prefix):
            pid, started = map(natural, name[len(prefix) :].partition("-")[::2])
            if pid and started is not None:
                yield name, pid, started


def _read(path: str, pid: int, uids: Sequence[str]) -> LaunchRecord | None:
    """Anyone can write to these folders, so only a file of root's or of the process's own user counts."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if str(os.fstat(file.fileno()).st_uid) not in ("0", *uids):
                return None
            document = json.loads(file.read(_MAX_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(document, dict) or document.get("version") != VERSION:
        return None
    try:
        first = document.get("at_launch")
        at_launch = None if first is None else LaunchRecord(pid, **fields_of(first), path=path)
        return LaunchRecord(pid, **fields_of(document), at_launch=at_launch, path=path)
    except ValueError as error:
        message = f"the launch record of process {pid} is damaged ({error}); restart the server, or delete {path}"
        raise DamagedRecord(message) from None


def _namespace(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except PermissionError:  # another user's process is most likely in our own namespace
        return _namespace(os.getpid()) if pid != os.getpid() else None
    except OSError:
        return None


def _start_time(pid: int) -> int | None:
    stat = read_stat(LiveReader(), pid)
    return stat.started if stat else None


def encoded(record: LaunchRecord) -> bytes:
    return json.dumps(_document(record), separators=(",", ":")).encode()


def _document(record: LaunchRecord) -> dict[str, object]:
    workload = record.workload
    return {
        "version": VERSION,
        "plan": plan_document(record.plan),
        "workload": workload_document(workload),
        "options": dict(record.options),
        "devices": [{"name": device.name, "node": device.node} for device in record.devices],
        "cpuset": None if record.cpuset is None else str(record.cpuset),
        "affinity_before": str(record.affinity_before),
        "flags": record.flags,
        "env_before": dict(record.env_before),
        "quota": record.quota,
        "at_launch": record.at_launch and _document(record.at_launch),
        # All that a release which does not know `workload` reads of it.
        "reserve": workload.reserve,
        "span": workload.span,
        "own_list": workload.binding.own_list is not None and record.plan.pinned,
    }
