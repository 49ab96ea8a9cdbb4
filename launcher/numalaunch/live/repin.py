"""Put a running server on a fresh plan, and read back what the kernel really did."""

from __future__ import annotations

import errno
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.machine import UNKNOWN_NODE, Device
from ..model.phrases import plural
from ..system import launch_record
from ..system.devices.pci import pci_device
from ..system.reader import LiveReader
from . import procfs
from .counters import read_mask
from .migrate import migrate_private_pages
from .moves import Moves, PageMove, plan_moves
from .observation import Launch, Server, Thread
from .phrases import size
from .recorded import with_launch
from .replan import replan
from .sampler import read_pages, sample
from .targets import Target, find_targets, in_container

_MOVED_ENOUGH = 0.75
_MASK_REMEDIES = {
    errno.EPERM: "run as the server's user, or with CAP_SYS_NICE",
    errno.EINVAL: "its cpuset forbids them",
}
_PAGE_REMEDIES = {
    errno.EPERM: "Docker's default seccomp profile refuses it even with SYS_NICE, so run repin on the host",
    errno.ENOMEM: "the node has too little free memory",
}


@dataclass
class Outcome:
    """`masks` and `migrated` hold what was read back, or under a dry run what would be asked for."""

    server: Server
    plan: Launch
    moves: Moves
    dry_run: bool
    masks: dict[int, CpuSet] = field(default_factory=dict)
    migrated: list[tuple[PageMove, int]] = field(default_factory=list)
    recorded: bool = False
    failures: list[str] = field(default_factory=list)


def repin(pids: Sequence[int], interval: float, dry_run: bool) -> Outcome:
    target = _sole_target(pids)
    (server,) = sample([target], interval)
    if server.launch and server.launch.pid != server.pid and len(server.launch.ranks) > 1:
        raise LaunchError(
            f"process {server.pid} is one part of a server whose ranks are planned together;"
            f" run `numalaunch repin {server.launch.pid}`"
        )
    plan = replan(server, target.record, list(_devices(server.launch)))
    outcome = Outcome(server, plan, plan_moves(server, plan), dry_run)
    if dry_run:
        outcome.masks = dict(outcome.moves.masks)
        outcome.migrated = [(move, move.size) for move in outcome.moves.pages]
        outcome.recorded = _needs_recording(outcome)
        return outcome
    _set_masks(outcome)
    masks_held = not outcome.failures
    for move in outcome.moves.pages if masks_held else ():
        _migrate(outcome, move)
    target.require_alive("while it was being repinned")
    if masks_held:
        _record(outcome, target)
    return outcome


def _sole_target(pids: Sequence[int]) -> Target:
    if 1 in pids and not in_container():
        raise LaunchError("process 1 is this host's init, whose tree is the whole system; name the server's PID")
    targets = find_targets(pids)
    if len(targets) > 1:
        listed = ", ".join(str(target.pid) for target in targets)
        raise LaunchError(f"found {len(targets)} servers ({listed}), and repin takes one at a time; name its PID")
    return targets[0]


def _devices(launch: Launch | None) -> Iterator[Device]:
    """A device that has no PCI address for a name is taken to be where its rank was put."""
    for rank in launch.ranks if launch else ():
        if rank.device:
            known = pci_device(LiveReader(), rank.device)
            if len(rank.nodes) > 1 and launch and len(launch.ranks) == 1:
                yield from (Device(rank.device, node) for node in rank.nodes)
            else:
                yield (
                    known if known.node != UNKNOWN_NODE else Device(rank.device, min(rank.nodes, default=UNKNOWN_NODE))
                )


def _set_masks(outcome: Outcome) -> None:
    wanted: Mapping[int, CpuSet] = outcome.moves.masks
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
        if held := read_mask(thread.tid):
            outcome.masks[thread.tid] = held
            refusals[errno.EINVAL] += held != wanted[thread.tid]
    outcome.failures += [
        f"{plural(count, 'thread')} did not get the planned CPUs ({os.strerror(code)});"
        f" {_MASK_REMEDIES.get(code, 'allow sched_setaffinity')}"
        for code, count in refusals.items()
        if count
    ]


def _is_same(thread: Thread) -> bool:
    """Its id may have gone to a stranger since the sample."""
    stat = procfs.read_stat(thread.pid, thread.tid)
    return stat is not None and stat.started == thread.started


def _migrate(outcome: Outcome, move: PageMove) -> None:
    pid = move.process.pid
    if not any(map(_is_same, move.process.threads)):
        return
    try:
        migrate_private_pages(pid, move.source, move.target)
    except ProcessLookupError:
        return
    except OSError as error:
        remedy = _PAGE_REMEDIES.get(error.errno or 0, "restart the server through numalaunch")
        outcome.failures.append(f"cannot migrate the pages of process {pid} ({error.strerror}); {remedy}")
        return
    pages = read_pages(pid)
    left = sum(pages.private.get(node, 0) for node in move.source) if pages else 0
    outcome.migrated.append((move, max(0, move.size - left)))
    if move.size - left < _MOVED_ENOUGH * move.size:
        outcome.failures.append(
            f"{size(left)} of process {pid} did not move: a device has pinned the pages, or the node is full"
        )


def _needs_recording(outcome: Outcome) -> bool:
    """A part of a server cannot speak for the whole."""
    launch = outcome.server.launch
    return launch is not None and launch.pid == outcome.server.pid and launch != outcome.plan


def _record(outcome: Outcome, target: Target) -> None:
    if target.record and _needs_recording(outcome):
        try:
            launch_record.update(with_launch(target.record, outcome.plan))
            outcome.recorded = True
        except OSError as error:
            outcome.failures.append(
                f"cannot write {target.record.path} ({error.strerror}), so check still compares with the old plan;"
                " run as the server's user"
            )
