"""The plan of a running server, kept for `check`, `repin` and inner launchers.

It is a file because setproctitle overwrites /proc/PID/environ. Its name holds the PID namespace, the PID and the
start time, so neither a reused PID nor another container that shares /dev/shm can be mistaken for the server.
"""

from __future__ import annotations

import os
from _json import encode_basestring_ascii

from ..model.cpuset import CpuSet
from ..model.parsers import natural
from ..model.value import Value
from .files import remove, write_whole
from .reader import LiveReader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import Any

VERSION = 1
_FOLDERS = ("/dev/shm", "/tmp")
_PREFIX = "numalaunch-plan-"
_MAX_BYTES = 4 << 20
_MAX_ANCESTORS = 64


class LaunchRecord(Value):
    """It holds no secret: no command, and only the variables that the launcher changed."""

    pid: int
    plan: Mapping[str, Any]
    cpuset: CpuSet | None
    affinity_before: CpuSet
    options: Mapping[str, str]
    reserve: int
    span: str
    # The options that an inner launcher cannot find in its environment, and what the plan's variables were before.
    flags: Sequence[str] = ()
    env_before: Mapping[str, str | None] = {}
    own_list: bool = False
    path: str = ""

    @property
    def affinity(self) -> CpuSet:
        return CpuSet.parse(self.plan["affinity"])


def write(record: LaunchRecord) -> str | None:
    """Return the file's path, or None where nothing can be written, which never stops a launch."""
    namespace, stat = _namespace(record.pid), _stat(record.pid)
    if not namespace or not stat:
        return None
    for folder in _FOLDERS:
        for name, pid, started in _entries(folder, namespace):
            if pid == record.pid or _start_time(pid) != started:
                remove(f"{folder}/{name}")
        path = f"{folder}/{_PREFIX}{namespace}-{record.pid}-{stat[1]}"
        try:
            write_whole(path, _encoded(record), 0o644)
        except OSError:
            continue
        return path
    return None


def update(record: LaunchRecord) -> None:
    """Rewrite a record that `find` gave. It raises OSError."""
    write_whole(record.path, _encoded(record), 0o644, owner=os.lstat(record.path).st_uid)


def find(pid: int, *, own: bool = False) -> LaunchRecord | None:
    """The record of a process or of its nearest launched ancestor. `own` says that it is the calling process."""
    namespace = _namespace(pid)
    if not namespace:
        return None
    root = "" if own or not os.access(f"/proc/{pid}/root/", os.X_OK) else f"/proc/{pid}/root"
    files = {
        (inner_pid, started): f"{root}{folder}/{name}"
        for folder in _FOLDERS
        for name, inner_pid, started in _entries(root + folder, namespace)
    }
    for _ in range(_MAX_ANCESTORS if files else 0):
        stat = _stat(pid)
        if stat is None:
            break
        if any(started == stat[1] for _, started in files):
            status = LiveReader().fields(f"/proc/{pid}/status")
            path = files.get((natural(status.get("NSpid", str(pid)).rpartition("\t")[2]) or pid, stat[1]))
            if path and (record := _read(path, pid, status.get("Uid", "").split())):
                return record
        pid = stat[0]
    return None


def launched_pids() -> list[int]:
    """The live processes of this PID namespace that have a record."""
    namespace = _namespace(os.getpid())
    entries = (entry for folder in _FOLDERS for entry in _entries(folder, namespace))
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
    import json

    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if str(os.fstat(file.fileno()).st_uid) not in ("0", *uids):
                return None
            document = json.loads(file.read(_MAX_BYTES))
        if document["version"] != VERSION:
            return None
        plan = document["plan"]
        plan.update(affinity=str(CpuSet.parse(plan["affinity"])), env=dict(plan["env"]), memory=dict(plan["memory"]))
        return LaunchRecord(
            pid,
            plan,
            None if document["cpuset"] is None else CpuSet.parse(document["cpuset"]),
            CpuSet.parse(document["affinity_before"]),
            dict(document["options"]),
            int(document["reserve"]),
            str(document["span"]),
            [name for name in document["flags"] if name in document["options"]],
            dict(document["env_before"]),
            bool(document["own_list"]),
            path,
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _namespace(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except PermissionError:  # another user's process is most likely in our own namespace
        return _namespace(os.getpid()) if pid != os.getpid() else None
    except OSError:
        return None


def _stat(pid: int) -> tuple[int, int] | None:
    """A process's parent and start time."""
    fields = (LiveReader().text(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
    return (natural(fields[1]) or 0, natural(fields[19]) or 0) if len(fields) > 19 else None


def _start_time(pid: int) -> int | None:
    stat = _stat(pid)
    return stat[1] if stat else None


def _encoded(record: LaunchRecord) -> bytes:
    document = {
        "version": VERSION,
        "plan": record.plan,
        "cpuset": None if record.cpuset is None else str(record.cpuset),
        "affinity_before": str(record.affinity_before),
        "options": record.options,
        "reserve": record.reserve,
        "span": record.span,
        "flags": record.flags,
        "env_before": record.env_before,
        "own_list": record.own_list,
    }
    return _as_json(document).encode()


def _as_json(value: object) -> str:
    """The json package would bring in re, which takes half as long again as starting Python."""
    if isinstance(value, str):
        return encode_basestring_ascii(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{_as_json(key)}:{_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return "null" if value is None else str(value).lower()
