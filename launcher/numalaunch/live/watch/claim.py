"""One watcher for each server. The lock is on the server's folder in /proc, so it needs no file and cannot go stale."""

from __future__ import annotations

import fcntl
import os


def claim(pid: int) -> int | None:
    """A descriptor that holds the claim until it is closed, or None if another watcher has it. It raises OSError."""
    descriptor = os.open(f"/proc/{pid}", os.O_RDONLY)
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
