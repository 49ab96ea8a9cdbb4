"""Where each user's leases are kept, and the lock on them. No other user can write there or hold the lock.

Root's folder is under /run, and everyone may read it. Any other user has a private folder in each of two places that
all can write to. Each lease goes into both, since one may be full, cleaned at logout, or private to a service.
"""

import fcntl
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

ROOT = 0
_LOCK = "lock"
_RETRY_SECONDS = 0.005


class LeaseFolders(NamedTuple):
    of_root: str = "/run/numalaunch-leases"
    shared: tuple[str, ...] = ("/dev/shm", "/tmp")

    def existing(self, user: int) -> list[str]:
        """Return the folders that hold a user's leases."""
        if user == ROOT:
            return [self.of_root] if _is_folder_of(self.of_root, ROOT) else []
        return [folder for parent in self.shared for folder in _folders_in(parent, user)]

    def made(self, user: int) -> list[str]:
        """Return the caller's folders, after making those that are missing. It raises OSError if there is none."""
        if user == ROOT:
            with suppress(FileExistsError):
                os.mkdir(self.of_root, 0o755)
                os.chmod(self.of_root, 0o755)
        else:
            for parent in self.shared:
                with suppress(OSError):
                    _make_folder_in(parent, user)
        if folders := self.existing(user):
            return folders
        places = self.of_root if user == ROOT else " or ".join(self.shared)
        raise OSError(f"there is no folder in {places} that only user {user} can write to")


@contextmanager
def locked(folders: Sequence[str], seconds: float) -> Iterator[None]:
    """Hold the lock of each folder. It raises TimeoutError after so many seconds, and OSError if none can be opened."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        failures = []
        for folder in folders:
            try:
                descriptor = os.open(f"{folder}/{_LOCK}", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            except OSError as error:
                failures.append(error)
                continue
            stack.callback(os.close, descriptor)
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another launch has held {folder}/{_LOCK} for {seconds:g} seconds")
                time.sleep(_RETRY_SECONDS)
        if len(failures) == len(folders):
            raise failures[0]
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _usual_folder(parent: str, user: int) -> str:
    return f"{parent}/numalaunch-leases-{user}"


def _folders_in(parent: str, user: int) -> list[str]:
    """Return the user's folder in a shared place, or those that stand in for it since another user took its name."""
    usual = _usual_folder(parent, user)
    if _is_folder_of(usual, user):
        return [usual]
    try:
        with os.scandir(parent) as entries:
            similar = (entry.path for entry in entries if entry.path.startswith(f"{usual}."))
            return sorted(path for path in similar if _is_folder_of(path, user))
    except OSError:
        return []


def _make_folder_in(parent: str, user: int) -> None:
    """Make the user's folder. Where its name is taken, make one with a name that nobody can foresee.

    Two launches may each make a stand-in. Both then lock all that they find, so they share at least the older one.
    """
    if _folders_in(parent, user):
        return
    usual = _usual_folder(parent, user)
    with suppress(FileExistsError):
        os.mkdir(usual, 0o700)
    if not _is_folder_of(usual, user):
        os.mkdir(f"{usual}.{os.urandom(8).hex()}", 0o700)


def _is_folder_of(path: str, user: int) -> bool:
    """Return whether this is a real folder that only the user can write to."""
    try:
        found = os.lstat(path)
    except OSError:
        return False
    others_may_write = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == user and not others_may_write
