"""The user who runs the systemd units, and the folders that this user may enter."""

import getpass
import os
import pwd
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..model.notes import Note, warning
from ..model.phrases import quoted
from .unit_file import unit_name


def own_user() -> str:
    """Return this process's user by name, or by number if it has no name that a unit can hold."""
    try:
        return unit_name(getpass.getuser())
    except (KeyError, OSError, ValueError):
        return str(os.getuid())


def exists(user: str) -> bool:
    """Return whether systemd can run a unit as this user. A number needs no account."""
    return user.isdigit() or _account(user) is not None


def closed_folders(given_user: str | None, out: str) -> Iterator[Note]:
    """Warn of each folder that the units need and their user may not enter. Call it once `out` is written."""
    user = given_user or own_user()
    uid, groups = _identity(user)
    for folder in _folders_leading_to(out, ".", sys.executable):
        if not _may_enter(folder, uid, groups):
            problem = f"{user} may not enter {quoted(str(folder))}, which the units need"
            yield warning("user-has-no-access", f"{problem}; open it with chmod, or use a folder such as /opt")


def _account(user: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)
    except (KeyError, OverflowError):
        return None


def _identity(user: str) -> tuple[int | None, list[int]]:
    """Return the user's number, if it is known, and the user's groups."""
    if account := _account(user):
        return account.pw_uid, os.getgrouplist(account.pw_name, account.pw_gid)
    if user.isdigit():
        return int(user), []
    return None, []


def _folders_leading_to(*paths: str) -> list[Path]:
    steps: set[Path] = set()
    for path in paths:
        resolved = Path(os.path.realpath(path))
        steps.update([resolved, *resolved.parents])
    return sorted(filter(os.path.isdir, steps))


def _may_enter(folder: Path, uid: int | None, groups: Sequence[int]) -> bool:
    if uid == 0:
        return True
    status = folder.stat()
    if status.st_uid == uid:
        return bool(status.st_mode & stat.S_IXUSR)
    if status.st_gid in groups:
        return bool(status.st_mode & stat.S_IXGRP)
    return bool(status.st_mode & stat.S_IXOTH)
