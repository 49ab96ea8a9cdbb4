"""`repin`: put a running server on a fresh plan, and read back what the kernel really did."""

import ctypes
import errno
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from numalaunch_native import Numa

from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.phrases import plural
from ..model.plan import Plan
from ..system import launch_record
from ..system.launch_record import LaunchRecord
from ..system.reader import LiveReader
from ..system.tasks import read_stat
from .discovery import ProcessTree, sole_tree
from .formatting import size
from .moves import Caller, Moves, PageMove, Status, plan_moves
from .observation import Server, Thread
from .pages import read_pages
from .readings import read_mask
from .replan import record_after, replan
from .sampler import sample

_READER = LiveReader()
# A migration has failed if it moved less than this share of the pages.
_MOVED_ENOUGH = 0.75
_MASK_REMEDIES = {
    errno.EPERM: "run as the server's user, or with CAP_SYS_NICE",
    errno.EINVAL: "its cpuset forbids them",
}
_PAGE_REMEDIES = {
    errno.EPERM: "Docker's default seccomp profile refuses it even with SYS_NICE, so run repin on the host",
    errno.ENOMEM: "the node has too little free memory",
}
_CAPABILITY_VERSION = 0x20080522
_SYS_NICE = 1 << 23
_Header = ctypes.c_uint32 * 2  # the version, and 0 for this thread
_Sets = ctypes.c_uint32 * 6  # effective, permitted and inheritable: the low words, then the high


@dataclass
class Outcome:
    """`masks` and `migrated` hold what was read back, or under a dry run what would be asked for."""

    server: Server
    plan: Plan
    moves: Moves
    dry_run: bool
    masks: dict[int, CpuSet] = field(default_factory=dict)
    migrated: list[tuple[PageMove, int]] = field(default_factory=list)
    recorded: bool = False
    failures: list[str] = field(default_factory=list)


def repin(pids: Sequence[int], interval: float, dry_run: bool) -> Outcome:
    """Sample one server, and move it onto the plan for its present cpuset."""
    return repin_tree(sole_tree(_READER, pids), interval, dry_run=dry_run)


def repin_tree(tree: ProcessTree, interval: float, caller: Caller = Caller.USER, *, dry_run: bool = False) -> Outcome:
    """Sample a process tree, plan its moves and, unless this is a dry run, make them."""
    server = _sample_whole_server(tree, interval)
    plan = replan(server)
    outcome = Outcome(server, plan, plan_moves(server, plan, caller), dry_run)
    if dry_run:
        outcome.masks = dict(outcome.moves.masks)
        outcome.migrated = [(move, move.size) for move in outcome.moves.pages]
        outcome.recorded = _new_record(outcome) is not None
        return outcome
    _set_masks(outcome)
    masks_held = not outcome.failures
    if masks_held:
        for move in outcome.moves.pages:
            _migrate(outcome, move)
    tree.require_alive(_READER, "while it was being repinned")
    if masks_held:
        _record(outcome)
    return outcome


def _sample_whole_server(tree: ProcessTree, interval: float) -> Server:
    """Sample a tree, and refuse one that is only a part of a server with several ranks."""
    unseen: dict[int, str] = {}
    servers = sample(_READER, [tree], interval, unseen)
    if not servers:
        raise LaunchError(unseen[tree.pid])
    server = servers[0]
    launch = server.launch
    if launch and launch.pid != server.pid and len(launch.plan.ranks) > 1:
        raise LaunchError(
            f"process {server.pid} is one part of a server whose ranks are planned together;"
            f" run `numalaunch repin {launch.pid}`"
        )
    return server


def _set_masks(outcome: Outcome) -> None:
    """Set each thread's mask, and note what was read back and what was refused."""
    wanted = outcome.moves.masks
    refusals = Counter[int]()
    for thread in outcome.server.threads:
        if thread.tid not in wanted or not _is_same(thread):
            continue
        try:
            os.sched_setaffinity(thread.tid, wanted[thread.tid])
        except ProcessLookupError:
            continue
        except OSError as error:
            refusals[error.errno or 0] += 1
            continue
        if held := read_mask(_READER, thread.tid):
            outcome.masks[thread.tid] = held
            if held != wanted[thread.tid]:  # the kernel silently cuts a mask down to the cpuset
                refusals[errno.EINVAL] += 1
    outcome.failures += [
        f"{plural(count, 'thread')} did not get the planned CPUs ({os.strerror(code)});"
        f" {_MASK_REMEDIES.get(code, 'allow sched_setaffinity')}"
        for code, count in refusals.items()
    ]


def _is_same(thread: Thread) -> bool:
    """Tell whether a thread is still the one that was sampled, since its id may have gone to a stranger."""
    stat = read_stat(_READER, thread.pid, thread.tid)
    return stat is not None and stat.started == thread.started


def _migrate(outcome: Outcome, move: PageMove) -> None:
    """Move a process's pages, and note how many really moved."""
    pid = move.process.pid
    if not any(map(_is_same, move.process.threads)):
        return
    try:
        _migrate_private_pages(pid, move.source, move.target)
    except ProcessLookupError:
        return
    except OSError as error:
        remedy = _PAGE_REMEDIES.get(error.errno or 0, "restart the server through numalaunch")
        outcome.failures.append(f"cannot migrate the pages of process {pid} ({error.strerror}); {remedy}")
        return
    pages = read_pages(_READER, pid, move.process.name)
    left = sum(pages.movable.get(node, 0) for node in move.source) if pages else 0
    outcome.migrated.append((move, max(0, move.size - left)))
    if move.size - left < _MOVED_ENOUGH * move.size:
        outcome.failures.append(
            f"{size(left)} of process {pid} did not move: a device has pinned the pages, or the node is full"
        )


def _new_record(outcome: Outcome) -> LaunchRecord | None:
    """Return the record if it changes. A part of a server cannot speak for the whole."""
    server = outcome.server
    launch = server.launch
    if launch is None or launch.pid != server.pid or outcome.moves.status is Status.TOO_FEW_CPUS:
        return None
    record = record_after(launch, outcome.plan, server.machine)
    return record if record != launch else None


def _record(outcome: Outcome) -> None:
    if record := _new_record(outcome):
        try:
            launch_record.update(record)
            outcome.recorded = True
        except OSError as error:
            outcome.failures.append(
                f"cannot write {record.path} ({error.strerror}), so check still compares with the old plan;"
                " run as the server's user"
            )


def _migrate_private_pages(pid: int, source: CpuSet, target: CpuSet) -> None:
    """Move a process's own pages. CAP_SYS_NICE is put aside, or the kernel would also move those that others map."""
    held = _Sets()
    _call("capget", held)
    with ExitStack() as afterwards:
        if held[0] & _SYS_NICE:
            _call("capset", _Sets(held[0] & ~_SYS_NICE, *held[1:]))
            afterwards.callback(_call, "capset", held)
        Numa().migrate_pages(pid, source, target)


def _call(name: str, sets: ctypes.Array[ctypes.c_uint32]) -> None:
    if ctypes.CDLL(None, use_errno=True)[name](_Header(_CAPABILITY_VERSION, 0), sets):
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
