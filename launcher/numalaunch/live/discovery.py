"""Find the process trees to look at: by PID, by launch record, or by an engine's command or process title."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from ..command.wrappers import past_wrappers
from ..engines.registry import all_engines, engines_mentioned
from ..model.codec import MemoryBudget
from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.parsers import natural
from ..system import launch_record, tasks
from ..system.cgroup import Cgroups
from ..system.launch_record import LaunchRecord
from ..system.reader import Reader
from ..system.tasks import NAME_BYTES, Stat, children_by_parent, read_processes, read_stat, thread_ids, users_of
from .observation import Identity
from .views import cgroups_of

_HOST_PID_NAMESPACE = 4026531836  # fixed in the kernel's ABI

Children = Mapping[int, Sequence[int]]
_TITLES = {engine.process_title[:NAME_BYTES]: engine.name for engine in all_engines() if engine.process_title}
# The kubelet keeps a link here for each container, and its name says all.
_LOG_LINKS = "/var/log/containers"
_LINK = re.compile(r"([a-z0-9.-]+)_([a-z0-9-]+)_([a-z0-9-]+)-([0-9a-f]{64})\.log")
_ID = re.compile(r"\b[0-9a-f]{64}\b")
_SHORT_ID = 12
# What the unusually large launch records of one look may take together.
_LARGE_RECORDS_BYTES = 24 << 20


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

    def members(self, reader: Reader, children: Children) -> tuple[list[int], list[int]]:
        """Its PID and its descendants' with the same cpuset, and those with another. Never the caller's own."""
        home = cgroups_of(reader, self.pid)
        groups = {pid: cgroups_of(reader, pid) for pid in _descendants(children, self.pid)}
        elsewhere = (pid for pid, own in groups.items() if own not in ("", home))
        strays = [pid for pid in elsewhere if _cpuset(reader, pid) != _cpuset(reader, self.pid)]
        return [self.pid, *sorted(groups.keys() - strays)], sorted(strays)


def find_trees(reader: Reader, pids: Sequence[int], unseen: dict[int, str]) -> list[ProcessTree]:
    """The servers behind these PIDs, or with none the likeliest ones here. `unseen` receives why one has no tree."""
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


@contextmanager
def noting(unseen: dict[int, str], pid: int) -> Iterator[None]:
    """Put the reason why a process cannot be looked at into `unseen`, so that it costs no other its row."""
    try:
        yield
    except LaunchError as error:
        unseen[pid] = str(error)


def sole_tree(reader: Reader, pids: Sequence[int]) -> ProcessTree:
    """The one server that `repin` may change. With no PID, the caller's own servers come before other users'."""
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
    return launch_record.pid_namespace(os.getpid()) not in (None, _HOST_PID_NAMESPACE)


def _own_servers(reader: Reader) -> list[int]:
    """The servers that the caller's user launched, or that run as that user."""
    return [
        pid
        for pid, owner in launch_record.record_owners().items()
        if os.geteuid() in {owner, *users_of(reader, pid)} and _is_launched(reader, pid)
    ]


def _default_pids(reader: Reader) -> list[int]:
    if launched := [pid for pid in launch_record.record_owners() if _is_launched(reader, pid)]:
        return launched
    first = read_stat(reader, 1)
    # In a pod that shares its PID namespace, PID 1 is the sandbox's placeholder.
    if _in_container() and os.getpid() != 1 and first and first.name not in ("pause", "systemd"):
        return [1]
    raise LaunchError("found no server that numalaunch started, and no container's main process; name a PID")


def _servers_behind(reader: Reader, children: Children, pid: int) -> list[int]:
    """The servers that were launched under a wrapper such as tini or a supervisor, or else the process itself."""
    launched = {child for child in _descendants(children, pid) if _is_launched(reader, child)}
    return sorted(child for child in launched if launched.isdisjoint(_descendants(children, child))) or [pid]


def _descendants(children: Children, pid: int) -> set[int]:
    found, waiting = {pid}, [pid]
    while waiting:
        new = set(children.get(waiting.pop(), ())) - found
        found |= new
        waiting += new
    return found - {pid, os.getpid()}


def _identify(reader: Reader, pid: int) -> int:
    """The start time of a process that can be looked at."""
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
    if stat.kernel or pid == os.getpid():
        what = "a kernel thread" if stat.kernel else "this command"
        raise LaunchError(f"process {pid} ({stat.name}) is {what}; name the server's PID")
    owner = status.get("Uid", "").split()[1:2]
    if owner not in ([], [str(os.geteuid())]) and reader.forbids(f"/proc/{pid}/maps"):
        raise LaunchError(
            f"process {pid} ({stat.name}) belongs to another user (UID {owner[0]}), so its memory and its plan"
            f" cannot be read; run as that user, as with `docker exec -u {owner[0]}`"
        )
    return stat.started


def _is_zombie(reader: Reader, pid: int, stat: Stat) -> bool:
    """A main thread can exit and leave the others running."""
    return stat.state in "ZX" and len(thread_ids(reader, pid)) <= 1


def _cpuset(reader: Reader, pid: int) -> CpuSet | None:
    found = Cgroups(reader, str(pid)).cpuset("cpus")
    return found[0] if found else None


def _is_launched(reader: Reader, pid: int) -> bool:
    """Whether a process runs and has a record. A damaged one counts, so that it is reported as that server's."""
    stat = read_stat(reader, pid)
    if stat is None or pid == os.getpid() or _is_zombie(reader, pid, stat):
        return False
    try:
        return launch_record.record_of(pid) is not None
    except launch_record.DamagedRecord:
        return True


def all_trees(reader: Reader, unseen: dict[int, str]) -> list[ProcessTree]:
    """The servers, none within another. `unseen` receives those that cannot be looked at, each with the reason."""
    _require_proc(reader)
    stats = {pid: stat for pid, stat in read_processes(reader).items() if not stat.kernel and pid != os.getpid()}
    budget = MemoryBudget(_LARGE_RECORDS_BYTES)
    launched: dict[int, LaunchRecord] = {}
    for pid in stats:
        with noting(unseen, pid):
            if record := launch_record.record_of(pid, shared=budget):
                launched[pid] = record
    # As with a named PID, a wrapper stands for what was launched under it.
    wrappers = {ancestor for pid in launched for ancestor in _ancestors(stats, pid)}
    found = {pid: Identity(record.plan.engine) for pid, record in launched.items() if pid not in wrappers}
    for pid in stats.keys() - wrappers - found.keys():
        if identity := recognised(tasks.read_command(pid), stats[pid].name):
            found[pid] = identity
    containers, taken = ContainerNames(reader), found.keys() | unseen.keys()
    trees = (
        ProcessTree(pid, stats[pid].started, launched.get(pid), replace(found[pid], container=containers.of(pid)))
        for pid in sorted(found.keys() - unseen.keys())
        if pid in launched or taken.isdisjoint(_ancestors(stats, pid))
    )
    return [tree for tree in trees if tree.is_alive(reader)]


def recognised(line: str, name: str) -> Identity | None:
    """The engine that a process's command or title shows. The command is only matched: no path in it is opened."""
    with suppress(LaunchError, RecursionError):
        if any(engines_mentioned(line)) and (identity := _by_command(line.split("\0"), name)):
            return identity
    return next((Identity(engine) for title, engine in _TITLES.items() if name.startswith(title)), None)


def _by_command(words: list[str], process_name: str) -> Identity | None:
    program = past_wrappers(words, {})
    # A wrapper such as tini or sh -c has the engine's words too. Only an interpreter is the program that it runs.
    is_itself = len(program.words) == len(words) or words[0] == program.python
    if program.inner_flags is not None or not (is_itself or process_name == program.name[:NAME_BYTES]):
        return None
    engines = [engine for engine in engines_mentioned(program.name) if engine.recognises(program)]
    if not engines:
        return None
    engine = engines[-1]  # a plugin stands before its host, and only the installation tells them apart
    flags = {flag.replace("_", "-"): flag for flag in engine.threads_flags}
    for word, following in reversed(list(pairwise([*program.words, ""]))):
        typed, equals, value = word.replace("_", "-").partition("=")
        if typed in flags:
            return Identity(engine.name, natural(value or following) or 0, flags[typed] + (equals or " "))
    return Identity(engine.name)


def _ancestors(stats: Mapping[int, Stat], pid: int) -> set[int]:
    found: set[int] = set()
    while pid in stats and (pid := stats[pid].parent) not in found:
        found.add(pid)
    return found


class ContainerNames:
    """Names the container of a process from what its node shows, with no call to a runtime or an API server."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        links = filter(None, map(_LINK.fullmatch, reader.names(_LOG_LINKS)))
        self._known = {link[4]: {"namespace": link[2], "pod": link[1], "container": link[3]} for link in links}

    def of(self, pid: int) -> dict[str, str]:
        """Those of `namespace`, `pod` and `container` that are known. A runtime puts its id in the cgroup's path."""
        ids = _ID.findall(cgroups_of(self._reader, pid))
        named = (self._known[each] for each in ids if each in self._known)
        return next(named, {"container": ids[-1][:_SHORT_ID]} if ids else {})
