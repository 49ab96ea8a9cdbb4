"""The leases of this host, one small file for each. There is no daemon, and nothing has to clean up.

A lease counts only while its holder lives, and the next launch deletes the files of those that have ended. Choosing
and recording happen under the lock of the caller's own folders. Reading takes no lock.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, get_args

from ..model.codec import field
from ..model.cpuset import MAX_ID, CpuSet, union
from ..model.lease import Lease, LeaseKind, Process
from .files import read_owned, remove, write_whole
from .lease_folders import ROOT, LeaseFolders, locked
from .lease_holders import boot_id, daemons_of, is_alive, mark_of, mark_on, running
from .reader import LiveReader
from .tasks import lineage, printable, users_of

VERSION = 1
_SUFFIX = ".json"
# Root also reads other users' folders, for `check`. These bound what one user can make it hold.
_MOST_FILES = 8192
_MOST_BYTES = 32 << 10
_MOST_CPUS = 4 * MAX_ID
_MOST_PID = 1 << 22
_READER = LiveReader()


class LeaseStore(NamedTuple):
    folders: LeaseFolders = LeaseFolders()
    wait_seconds: float = 5.0

    def leases(self, users: Iterable[int] = ()) -> list[Lease]:
        """Return the live leases of root, of the caller, and of these other users where the caller may read them."""
        owners = dict.fromkeys((ROOT, os.geteuid(), *users))
        return [lease for owner in owners for lease in self._of(owner)]

    def taken(self) -> CpuSet:
        """Return the CPUs that the caller cannot lease."""
        return union(lease.cpus for lease in self.leases())

    def lease_of(self, pid: int) -> Lease | None:
        """Return the lease that a process runs in: one that it or an ancestor holds, or whose mark it carries."""
        owners = users_of(_READER, pid) | {ROOT}
        leases = [lease for owner in sorted(owners) for lease in self._of(owner)]
        by_holder = {lease.holder.pid: lease for lease in leases}
        for ancestor in lineage(_READER, pid):
            if ancestor in by_holder:
                return by_holder[ancestor]
        mark = mark_on(pid)
        return next((lease for lease in leases if lease.kind == "launch" and mark_of(lease) == mark), None)

    def take(
        self, choose: Callable[[CpuSet], CpuSet], pid: int, kind: LeaseKind = "launch", container: str = ""
    ) -> Lease:
        """Record for a live process the CPUs that `choose` returns when it is given those that are taken.

        It raises OSError, which is a TimeoutError where the lock is not had in time, and whatever `choose` raises.
        """
        owner = os.geteuid()
        folders = self.folders.made(owner)
        with locked(folders, self.wait_seconds):
            leases = _renewed(folders, owner)
            if owner != ROOT:
                leases += self._of(ROOT)
            cpus = choose(union(lease.cpus for lease in leases))
            taker = _require_running(pid)
            lease = Lease(cpus, kind, owner, taker, os.getsid(pid), taker, container)
            _write(folders, lease)
        return lease

    def hand_over(self, name: str, pid: int) -> None:
        """Make another process the holder of one of the caller's leases, while its holder lives. It raises OSError."""
        owner = os.geteuid()
        lease = _read(self.folders.existing(owner), name, owner, boot_id())
        if lease is None:
            raise FileNotFoundError(f"there is no lease {printable(name)}")
        self.rewrite(lease._replace(holder=_require_running(pid)))

    def rewrite(self, lease: Lease) -> None:
        """Store a change to one of the caller's leases. It raises OSError."""
        _write(self.folders.existing(lease.owner), lease)

    def release(self, lease: Lease) -> None:
        """End one of the caller's leases before its holder ends."""
        _delete(self.folders.existing(lease.owner), lease.name)

    def _of(self, owner: int) -> list[Lease]:
        folders = self.folders.existing(owner)
        return _live(folders, _names(folders), owner)


def _require_running(pid: int) -> Process:
    process = running(pid)
    if process is None:
        raise ProcessLookupError(f"process {pid} has ended")
    return process


def _renewed(folders: Sequence[str], owner: int) -> list[Lease]:
    """Return the live leases, and delete every other. A daemon is recorded, so that nobody looks for it again."""
    names = _names(folders)
    leases = _live(folders, names, owner)
    for name in set(names).difference(lease.name for lease in leases):
        _delete(folders, name)
    for lease in leases:
        if lease.kind == "launch" and lease.holder != lease.taker:
            with suppress(OSError):
                _write(folders, lease)
    return leases


def _live(folders: Sequence[str], names: Iterable[str], owner: int) -> list[Lease]:
    boot = boot_id()
    live = []
    ended = []
    for lease in _stored(folders, names, owner, boot):
        if is_alive(lease.holder):
            live.append(lease)
            continue
        # Its holder may have handed it over and ended since the file was read.
        again = _read(folders, lease.name, owner, boot)
        if again and is_alive(again.holder):
            live.append(again)
        else:
            ended.append(lease)
    daemons = daemons_of(ended)
    return live + [lease._replace(holder=daemons[lease.name]) for lease in ended if lease.name in daemons]


def _names(folders: Sequence[str]) -> list[str]:
    files: list[str] = []
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as entries:
            files += (entry.name for entry in islice(entries, _MOST_FILES - len(files)))
    return sorted({file.removesuffix(_SUFFIX) for file in files if file.endswith(_SUFFIX)})


def _stored(folders: Sequence[str], names: Iterable[str], owner: int, boot: str) -> Iterator[Lease]:
    cpus = 0
    for name in names:
        if lease := _read(folders, name, owner, boot):
            yield lease
            cpus += len(lease.cpus)
            if cpus > _MOST_CPUS:
                return


def _read(folders: Sequence[str], name: str, owner: int, boot: str) -> Lease | None:
    """Return the lease with this name, unless it is missing, damaged, or from an earlier boot."""
    for folder in folders:
        data = read_owned(f"{folder}/{name}{_SUFFIX}", [owner], _MOST_BYTES)
        with suppress(ValueError, RecursionError):
            document = json.loads(data or b"")
            if field(document, "version", int) == VERSION and field(document, "boot", str) == boot:
                lease = _lease_from(document, owner)
                if lease.name == name:
                    return lease
    return None


def _lease_from(document: Any, owner: int) -> Lease:
    kind = document.get("kind")
    if kind not in get_args(LeaseKind) or (kind != "launch" and owner != ROOT):
        raise ValueError("only root holds leases for containers")
    return Lease(
        CpuSet.parse(field(document, "cpus", str)),
        kind,
        owner,
        _process_from(field(document, "taker", dict)),
        None if document.get("session") is None else field(document, "session", int),
        _process_from(field(document, "holder", dict)),
        printable(field(document, "container", str)),
    )


def _process_from(document: Any) -> Process:
    pid = field(document, "pid", int)
    if not 0 < pid <= _MOST_PID:
        raise ValueError("no process has this PID")
    return Process(pid, field(document, "started", int))


def _write(folders: Sequence[str], lease: Lease) -> None:
    """Write a lease into each folder that takes it. It raises OSError if none does."""
    document = {
        "version": VERSION,
        "boot": boot_id(),
        "cpus": str(lease.cpus),
        "kind": lease.kind,
        "taker": lease.taker._asdict(),
        "session": lease.session,
        "holder": lease.holder._asdict(),
        "container": lease.container,
    }
    failures = []
    for folder in folders:
        path = f"{folder}/{lease.name}{_SUFFIX}"
        try:
            write_whole(path, json.dumps(document).encode(), 0o644)
            os.chmod(path, 0o644)  # whatever the umask, since every user reads root's leases
        except OSError as error:
            failures.append(error)
    if len(failures) == len(folders):
        raise failures[0] if failures else FileNotFoundError("the folder of leases is gone")


def _delete(folders: Sequence[str], name: str) -> None:
    for folder in folders:
        remove(f"{folder}/{name}{_SUFFIX}")
