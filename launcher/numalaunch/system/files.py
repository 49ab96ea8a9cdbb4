"""Write a file whole or not at all, also in a folder that others can write to."""

from __future__ import annotations

import contextlib
import os


def write_whole(path: str, data: bytes, mode: int = 0o666, *, owner: int | None = None) -> None:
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
