"""One watcher for each server. The lock is on a folder of its /proc, so it needs no file and cannot go stale."""

from __future__ import annotations

import fcntl
import os


def claim(pid: int) -> int | None:
    """A descriptor that holds the claim until it is closed, or None if another watcher has it. It raises OSError."""
    descriptor = os.open(f"/proc/{pid}/task", os.O_RDONLY)  # the folder above is the lock of a pool's workers
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_claimed(pid: int) -> bool:
    descriptor = claim(pid)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None
