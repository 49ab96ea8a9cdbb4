"""Tell whether the holder of a lease still lives, and which processes come from it.

A server may close its descriptors, rewrite its environment and leave its parent. So the mark that its descendants
carry is the soft RLIMIT_LOCKS, which they all inherit, anyone can read, and Linux has not enforced since 2.4.
"""

import os
import resource
from collections.abc import Collection
from contextlib import suppress

from ..model.lease import Lease, Process
from ..model.parsers import natural
from .launch_record import DamagedRecord, record_of
from .reader import LiveReader
from .tasks import WATCHER_NAME, process_ids, read_stat, thread_ids, users_of

_RLIMIT_LOCKS = 10
_PID_BITS = 22
_INITIAL_PID_NAMESPACE = 0xEFFFFFFC
_READER = LiveReader()


def sees_every_process() -> bool:
    """Return whether this process is in the initial PID namespace, where a PID means the same to every launch."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino == _INITIAL_PID_NAMESPACE
    except OSError:
        return False


def misleading_namespace() -> str | None:
    """Return the kind of a namespace in which live leases would not be recognised, if this process is in one."""
    if not sees_every_process():
        return "PID"
    user_map = _READER.text("/proc/self/uid_map")
    knows_root = user_map is None or any(line.split()[:2] == ["0", "0"] for line in user_map.splitlines())
    if not knows_root:  # root's folder then seems to be nobody's
        return "user"
    offsets = (line.split() for line in (_READER.text("/proc/self/timens_offsets") or "").splitlines())
    shifts_start_times = any(clock == "boottime" and shift != ["0", "0"] for clock, *shift in offsets)
    return "time" if shifts_start_times else None


def boot_id() -> str:
    return _READER.text("/proc/sys/kernel/random/boot_id") or ""


def running(pid: int) -> Process | None:
    """Return the process with this PID, unless it has ended. A zombie has, once its last thread is gone."""
    stat = read_stat(_READER, pid)
    if stat is None:
        return None
    has_ended = stat.state in "ZX" and len(thread_ids(_READER, pid)) <= 1
    return None if has_ended else Process(pid, stat.started)


def is_alive(process: Process) -> bool:
    return running(process.pid) == process or _is_hidden(process.pid)


def _is_hidden(pid: int) -> bool:
    """Return whether a process exists that /proc does not show, as under `hidepid`."""
    if read_stat(_READER, pid):
        return False
    try:
        os.getsid(pid)
    except OSError:
        return False
    return True


def mark_this_process(lease: Lease) -> None:
    """Mark this process and all that it starts. Under a low hard limit the lease only cannot pass to a daemon."""
    with suppress(OSError, ValueError):
        _, hard = resource.getrlimit(_RLIMIT_LOCKS)
        resource.setrlimit(_RLIMIT_LOCKS, (mark_of(lease), hard))


def mark_of(lease: Lease) -> int:
    return lease.taker.started << _PID_BITS | lease.taker.pid


def mark_on(pid: int) -> int | None:
    """Return the mark that a process carries, if any."""
    with suppress(OSError):  # much faster than the file, but only for root and the process's own user
        soft, _ = resource.prlimit(pid, _RLIMIT_LOCKS)
        return None if soft == resource.RLIM_INFINITY else soft
    _, _, rest = (_READER.text(f"/proc/{pid}/limits") or "").partition("Max file locks")
    return natural(rest.lstrip().partition(" ")[0])


def daemons_of(leases: Collection[Lease]) -> dict[str, Process]:
    """Return, by the name of each lease, a daemon that its server left behind.

    Unlike a worker that a killed server left, a daemon has a session of its own, or is an engine that a start script
    put in the background, and so has a launch record. It must be the owner's, since any user can copy a mark.
    """
    by_mark = {mark_of(lease): lease for lease in leases if lease.kind == "launch"}
    daemons: dict[str, Process] = {}
    for pid in process_ids(_READER) if by_mark else ():
        lease = by_mark.get(mark_on(pid) or 0)
        if lease and _is_daemon_of(lease, pid) and (process := running(pid)):
            daemons.setdefault(lease.name, process)
    return daemons


def _is_daemon_of(lease: Lease, pid: int) -> bool:
    stat = read_stat(_READER, pid)
    if stat is None or stat.name == WATCHER_NAME or lease.owner not in users_of(_READER, pid):
        return False
    try:
        is_daemon = lease.session is not None and os.getsid(pid) not in (lease.session, lease.taker.pid)
        return is_daemon or record_of(pid, own=True) is not None
    except (OSError, DamagedRecord):
        return False
