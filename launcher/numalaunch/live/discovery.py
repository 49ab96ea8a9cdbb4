"""Find the process trees to look at: by PID, by container, by launch record, or by what an engine looks like."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..model.codec import MemoryBudget
from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..system import launch_record, tasks
from ..system.cgroup import Cgroups
from ..system.launch_record import LaunchRecord
from ..system.reader import Reader
from ..system.tasks import Stat, children_by_parent, read_processes, read_stat, thread_ids, users_of
from .containers import ContainerNames, Containers
from .observation import Identity
from .recognition import recognised
from .views import cgroups_of

HOST_PID_NAMESPACE = 4026531836  # fixed in the kernel's ABI

Children = Mapping[int, Sequence[int]]
# What the unusually large launch records of one look may take together.
_LARGE_RECORDS_BYTES = 24 << 20


class Members(NamedTuple):
    """The processes of a tree that have its cpuset, the root first, and the `strays` that have another."""

    pids: list[int]
    strays: list[int]


@dataclass(frozen=True)
class ProcessTree:
    """A process and its descendants. `started` tells it from a later one with the same PID."""

    pid: int
    started: int
    record: LaunchRecord | None = None
    identity: Identity | None = None

    def is_alive(self, reader: Reader) -> bool:
        stat = read_stat(reader, self.pid)
        return stat is not None and stat.started == self.started and not _is_zombie(reader, self.pid, stat)

    def require_alive(self, reader: Reader, when: str) -> None:
        if not self.is_alive(reader):
            raise LaunchError(f"process {self.pid} exited {when}; see the server's log for the reason")

    def members(self, reader: Reader, children: Children) -> Members:
        """Return the processes of the tree. The caller's own is never one of them."""
        home = cgroups_of(reader, self.pid)
        members = Members([self.pid], [])
        for pid in sorted(_descendants(children, self.pid)):
            is_elsewhere = cgroups_of(reader, pid) not in ("", home)
            if is_elsewhere and _cpuset(reader, pid) != _cpuset(reader, self.pid):
                members.strays.append(pid)
            else:
                members.pids.append(pid)
        return members


def find_trees(reader: Reader, pids: Sequence[int], unseen: dict[int, str]) -> list[ProcessTree]:
    """Return the servers behind these PIDs, or else the likeliest here. `unseen` receives why one has no tree."""
    _require_proc(reader)
    children = children_by_parent(reader)
    budget = MemoryBudget(_LARGE_RECORDS_BYTES)
    found: dict[int, ProcessTree] = {}
    for pid in pids or _default_pids(reader):
        with noting(unseen, pid):
            _identify(reader, pid)
            for server in _servers_behind(reader, children, pid):
                with noting(unseen, server):
                    found[server] = found.get(server) or tree_of(reader, server, budget)
    for pid in found:
        if inner := found.keys() & _descendants(children, pid):
            raise LaunchError(f"process {min(inner)} is part of the tree of process {pid}; name only one of them")
    return list(found.values())


def pids_of_containers(reader: Reader, names: Sequence[str]) -> list[int]:
    """Return the PIDs that stand for the servers in these containers.

    That is a container's main process, unless its servers were started beside that, as with `docker exec`.
    """
    _require_proc(reader)
    stats = _other_processes(reader)
    containers = Containers(reader, stats)
    pids = []
    for name in names:
        members = set(containers.named(name).pids)
        servers = [pid for pid in members if _is_launched(reader, pid) or _engine_of(pid, stats[pid])]
        above_servers = {ancestor for pid in servers for ancestor in (pid, *_ancestors(stats, pid))}
        roots = [pid for pid in members if stats[pid].parent not in members]
        main = min(roots, key=lambda pid: (stats[pid].started, pid))
        pids += sorted(above_servers.intersection(roots)) or [main]
    return pids


@contextmanager
def noting(unseen: dict[int, str], pid: int) -> Iterator[None]:
    """Put the reason why a process cannot be looked at into `unseen`, so that it costs no other its row."""
    try:
        yield
    except LaunchError as error:
        unseen[pid] = str(error)


def sole_tree(reader: Reader, pids: Sequence[int]) -> ProcessTree:
    """Return the one server that `repin` may change. With no PID, the caller's own come before other users'."""
    if 1 in pids and not _in_container():
        raise LaunchError("process 1 is this host's init, whose tree is the whole system; name the server's PID")
    unseen: dict[int, str] = {}
    trees = find_trees(reader, pids or _own_servers(reader), unseen)
    if unseen:
        raise LaunchError(next(iter(unseen.values())))
    if len(trees) > 1:
        listed = ", ".join(str(tree.pid) for tree in trees)
        raise LaunchError(f"found {len(trees)} servers ({listed}), and repin takes one at a time; name its PID")
    return trees[0]


def tree_of(reader: Reader, pid: int, budget: MemoryBudget | None = None) -> ProcessTree:
    return ProcessTree(pid, _identify(reader, pid), launch_record.find(pid, shared=budget))


def _require_proc(reader: Reader) -> None:
    if not reader.exists("/proc/self/task"):
        raise LaunchError("there is no /proc to read; check and repin need Linux, with /proc mounted")


def _in_container() -> bool:
    return launch_record.pid_namespace(os.getpid()) not in (None, HOST_PID_NAMESPACE)


def _own_servers(reader: Reader) -> list[int]:
    """Return the servers that the caller's user launched, or that run as that user."""
    owners = launch_record.record_owners()
    own = (pid for pid, owner in owners.items() if os.geteuid() in {owner, *users_of(reader, pid)})
    return [pid for pid in own if _is_launched(reader, pid)]


def _default_pids(reader: Reader) -> list[int]:
    """Return the servers that numalaunch started, or else the main process of the container that this runs in."""
    if launched := [pid for pid in launch_record.record_owners() if _is_launched(reader, pid)]:
        return launched
    first = read_stat(reader, 1)
    # In a pod that shares its PID namespace, PID 1 is the sandbox's placeholder.
    may_be_a_server = first is not None and first.name not in ("pause", "systemd") and os.getpid() != 1
    if _in_container() and may_be_a_server:
        return [1]
    raise LaunchError("found no server that numalaunch started, and no container's main process; name a PID")


def _servers_behind(reader: Reader, children: Children, pid: int) -> list[int]:
    """Return the servers launched under a wrapper such as tini or a supervisor, or else the process itself."""
    launched = {child for child in _descendants(children, pid) if _is_launched(reader, child)}
    innermost = [child for child in launched if launched.isdisjoint(_descendants(children, child))]
    return sorted(innermost) or [pid]


def _descendants(children: Children, pid: int) -> set[int]:
    found = {pid}
    waiting = [pid]
    while waiting:
        new = set(children.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found - {pid, os.getpid()}


def _identify(reader: Reader, pid: int) -> int:
    """Return the start time of a process, or raise an error that says why it cannot be looked at."""
    stat = read_stat(reader, pid)
    if not stat:
        if reader.mask(pid):
            raise LaunchError(f"process {pid} belongs to another user and /proc hides it (hidepid); run as that user")
        raise LaunchError(f"there is no process {pid} here; inside a container, use the PID that its own ps shows")
    status = reader.fields(f"/proc/{pid}/status")
    if status.get("Tgid", str(pid)) != str(pid):
        raise LaunchError(f"{pid} is a thread of process {status['Tgid']}; name that PID")
    if _is_zombie(reader, pid, stat):
        raise LaunchError(f"process {pid} ({stat.name}) has exited and awaits its parent; see the server's log")
    if stat.kernel:
        raise LaunchError(f"process {pid} ({stat.name}) is a kernel thread; name the server's PID")
    if pid == os.getpid():
        raise LaunchError(f"process {pid} ({stat.name}) is this command; name the server's PID")
    users = status.get("Uid", "").split()
    effective_user = int(users[1]) if len(users) > 1 else os.geteuid()
    if effective_user != os.geteuid() and reader.forbids(f"/proc/{pid}/maps"):
        raise LaunchError(
            f"process {pid} ({stat.name}) belongs to another user (UID {effective_user}), so its memory and its plan"
            f" cannot be read; run as that user, as with `docker exec -u {effective_user}`, or as root on the host"
        )
    return stat.started


def _is_zombie(reader: Reader, pid: int, stat: Stat) -> bool:
    """Tell whether a whole process has exited. A main thread can exit and leave the others running."""
    return stat.state in "ZX" and len(thread_ids(reader, pid)) <= 1


def _cpuset(reader: Reader, pid: int) -> CpuSet | None:
    found = Cgroups(reader, str(pid)).cpuset("cpus")
    return found.ids if found else None


def _is_launched(reader: Reader, pid: int) -> bool:
    """Tell whether a process runs and has a record. A damaged one counts, so that it is reported as its own."""
    stat = read_stat(reader, pid)
    if stat is None or pid == os.getpid() or _is_zombie(reader, pid, stat):
        return False
    try:
        return launch_record.record_of(pid) is not None
    except launch_record.DamagedRecord:
        return True


def all_trees(reader: Reader, unseen: dict[int, str]) -> list[ProcessTree]:
    """Return every server in sight. `unseen` receives those that cannot be looked at, each with the reason."""
    _require_proc(reader)
    stats = _other_processes(reader)
    launched = _records_of(stats, unseen)
    # As with a named PID, a wrapper stands for what was launched under it.
    wrappers = {ancestor for pid in launched for ancestor in _ancestors(stats, pid)}
    found = {pid: Identity(record.plan.engine) for pid, record in launched.items() if pid not in wrappers}
    for pid in stats.keys() - wrappers - found.keys():
        if identity := _engine_of(pid, stats[pid]):
            found[pid] = identity

    containers = ContainerNames(reader)
    servers = found.keys() | unseen.keys()
    trees = []
    for pid in sorted(found.keys() - unseen.keys()):
        is_part_of_another = pid not in launched and not servers.isdisjoint(_ancestors(stats, pid))
        if not is_part_of_another:
            identity = replace(found[pid], container=containers.of(pid))
            trees.append(ProcessTree(pid, stats[pid].started, launched.get(pid), identity))
    return [tree for tree in trees if tree.is_alive(reader)]


def _other_processes(reader: Reader) -> dict[int, Stat]:
    """Return every process in sight but the caller and the kernel's threads."""
    return {pid: stat for pid, stat in read_processes(reader).items() if not stat.kernel and pid != os.getpid()}


def _records_of(pids: Iterable[int], unseen: dict[int, str]) -> dict[int, LaunchRecord]:
    budget = MemoryBudget(_LARGE_RECORDS_BYTES)
    records = {}
    for pid in pids:
        with noting(unseen, pid):
            if record := launch_record.record_of(pid, shared=budget):
                records[pid] = record
    return records


def _engine_of(pid: int, stat: Stat) -> Identity | None:
    return recognised(tasks.read_command(pid), stat.name)


def _ancestors(stats: Mapping[int, Stat], pid: int) -> set[int]:
    found: set[int] = set()
    while pid in stats and stats[pid].parent not in found:  # reused PIDs could form a circle
        pid = stats[pid].parent
        found.add(pid)
    return found
