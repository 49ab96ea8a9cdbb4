"""Read and write files in folders that others can write to."""

import contextlib
import os
import stat
from collections.abc import Collection


def owner_among(path: str, users: Collection[int]) -> int | None:
    """Return a regular file's owner, if that is one of these users. It opens nothing, so a FIFO is safe."""
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_uid if _is_file_of(found, users) else None


def read_owned(path: str, users: Collection[int], most_bytes: int) -> bytes | None:
    """Read the start of a regular file of one of these users. It is checked again once open, against a swap."""
    if owner_among(path, users) is None:
        return None
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
            return file.read(most_bytes) if _is_file_of(os.fstat(file.fileno()), users) else None
    except OSError:
        return None


def _is_file_of(found: os.stat_result, users: Collection[int]) -> bool:
    """Tell whether a regular file is these users'. One with two names is not, since anyone may have made either."""
    return stat.S_ISREG(found.st_mode) and found.st_uid in users and found.st_nlink <= 1


def write_whole(path: str, data: bytes, mode: int = 0o666, *, owner: int | None = None) -> None:
    """Write a file whole or not at all. A link in its place is replaced, never followed."""
    partial = f"{path}.{os.urandom(4).hex()}"
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            if owner is not None and owner != os.geteuid():
                os.fchown(file.fileno(), owner, -1)
        os.replace(partial, path)
    except BaseException:
        remove(partial)
        raise


def remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
