"""One watcher for each server, by locks on the `fd` folders of its /proc.

They need no file and cannot go stale. Only root and the process's own user can open them, so nobody else can hold one.
Claiming or relieving a process that has ended raises OSError.
"""

import fcntl
import os
import time
from contextlib import ExitStack, suppress

# Another watcher holds a lock for an instant when it only looks.
_TRIES = 5
_PAUSE = 0.05


def claim(pid: int, held: ExitStack) -> bool:
    """Become the watcher of a process until `held` closes. Return False if it has one."""
    return _lock(f"/proc/{pid}/fd", fcntl.LOCK_EX, held)


def is_claimed(pid: int) -> bool:
    with ExitStack() as held:
        return not claim(pid, held)


def relieve(pid: int, held: ExitStack) -> None:
    """Tell the watcher of a wrapper, until `held` closes, that a server below it has a watcher of its own."""
    _lock(f"/proc/{pid}/task/{pid}/fd", fcntl.LOCK_SH, held)


def is_relieved(pid: int) -> bool:
    """Tell whether a server below this process has a watcher of its own."""
    with suppress(OSError), ExitStack() as held:
        return not _lock(f"/proc/{pid}/task/{pid}/fd", fcntl.LOCK_EX, held)
    return False


def _lock(path: str, kind: int, held: ExitStack) -> bool:
    """Take a lock unless another holds it. A folder that we may not open counts as free: two watchers beat none."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:
        return True
    held.callback(os.close, descriptor)
    for _ in range(_TRIES):
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_PAUSE)
        else:
            return True
    return False
