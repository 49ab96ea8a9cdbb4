"""Look at the program that a container will start, from the host and before its mounts exist.

The image is not trusted: links are followed by hand within the container's own tree, and only a regular file is read.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from .spec import Spec

# The kernel's own limits.
_MOST_LINKS = 40
_MOST_INTERPRETERS = 5
_FIRST_LINE_BYTES = 256


def starts_with_file_capabilities(spec: Spec) -> bool:
    """Return whether the container's program has file capabilities. For a script, those of its interpreter count."""
    try:
        path = _find_program(spec)
        for _ in range(_MOST_INTERPRETERS):
            with _regular_file(path) as opened:
                interpreter = _interpreter_of(opened)
                if not interpreter:
                    return "security.capability" in os.listxattr(opened)
            path = _on_host(spec, interpreter)
    except (OSError, ValueError):
        pass  # runc cannot start it either
    return False


def _find_program(spec: Spec) -> Path:
    """Return the host's path of the file that runc would start."""
    name = spec.command[0]
    if "/" in name:
        return _on_host(spec, name)
    for folder in spec.env.get("PATH", os.defpath).split(":"):
        try:
            path = _on_host(spec, os.path.join(folder, name))
            mode = path.lstat().st_mode
        except OSError:
            continue
        if stat.S_ISREG(mode) and mode & 0o111:
            return path
    raise FileNotFoundError(name)


def _on_host(spec: Spec, path: str) -> Path:
    """Return where a path of the container lies on the host, with every link resolved as the container would."""
    reached = PurePosixPath("/")
    remaining = os.path.join(spec.get("process", "cwd") or "/", path).split("/")
    links = 0
    while remaining:
        name = remaining.pop(0)
        step = reached.parent if name == ".." else reached / name
        if not _source_of(spec, step).is_symlink():
            reached = step
            continue
        links += 1
        if links > _MOST_LINKS:
            raise OSError("too many links")
        target = os.readlink(_source_of(spec, step))
        if target.startswith("/"):
            reached = PurePosixPath("/")
        remaining[:0] = target.split("/")
    return _source_of(spec, reached)


def _source_of(spec: Spec, path: PurePosixPath) -> Path:
    """Return the host's path for a path without links: in the last mount that covers it, or else in the image."""
    for mount in reversed(spec.mounts):
        destination = PurePosixPath("/", mount["destination"])
        if not path.is_relative_to(destination):
            continue
        is_bind = mount.get("type") == "bind" or not {"bind", "rbind"}.isdisjoint(mount.get("options") or ())
        if not is_bind:
            raise FileNotFoundError(path)  # a new tmpfs, /proc and the like hold no program
        return Path(os.path.realpath(mount["source"]), path.relative_to(destination))
    return Path(os.path.realpath(spec.root), path.relative_to("/"))


@contextmanager
def _regular_file(path: Path) -> Iterator[str]:
    """Yield a path that stays this very file. A device or a FIFO is refused before it is opened."""
    handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError("not a regular file")
        yield f"/proc/self/fd/{handle}"
    finally:
        os.close(handle)


def _interpreter_of(path: str) -> str | None:
    with open(path, "rb") as file:
        line = file.readline(_FIRST_LINE_BYTES)
    words = line[2:].split()
    return os.fsdecode(words[0]) if line.startswith(b"#!") and words else None
