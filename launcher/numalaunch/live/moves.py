"""Decide which threads and pages must move to put a server on a plan. Pure, and none for a server that is on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ..model.cpuset import CpuSet
from ..model.plan import Plan
from .contention import stacked_threads, too_many_threads
from .drift import home_nodes
from .formatting import cpus_named, nodes_named
from .observation import Process, Server, Thread, grouped, masks_of, store_of
from .rank_masks import RankThreads, area_of, count_limits, masks_by_rank, threads_by_rank
from .replan import ENGINES_WITH_HELPERS, compute_threads, have_own_cores

# Pages are moved once this much of them is remote, in bytes and as a share. Under a policy that cannot be changed, a
# few new pages always land on the old node.
_WORTH_MOVING_BYTES = 4 << 20
_WORTH_MOVING_SHARE = 0.01
_WOULD_STACK = "cannot change a thread count: busy threads that are apart would share a CPU, so they stay; restart it"


class Caller(Enum):
    """Who asks for the moves."""

    # The user, who runs `repin` under load. Each computing thread gets a core.
    USER = auto()
    # The watcher, which may meet a server at any time. It pins only what the engine had pinned, or to end a stack.
    WATCHER = auto()


class Status(Enum):
    """Where the moves leave a server."""

    # It is as near to the plan as this caller takes it.
    DONE = auto()
    # Threads are still to be pinned, and only their work can show which.
    AWAITS_LOAD = auto()
    # The plan has too few CPUs for its busy threads, so they stay where they are, within any lease.
    TOO_FEW_CPUS = auto()


@dataclass(frozen=True)
class PageMove:
    process: Process
    source: CpuSet
    target: CpuSet
    size: int


@dataclass(frozen=True)
class Moves:
    """`masks` holds, by thread id, only the masks that change. `limits` say what no move can repair."""

    status: Status
    masks: Mapping[int, CpuSet]
    pages: tuple[PageMove, ...]
    limits: tuple[str, ...]


class _Layout(NamedTuple):
    """The masks that the threads should have, by thread id, whether or not they have them already."""

    status: Status
    masks: dict[int, CpuSet]
    limits: list[str]


def plan_moves(server: Server, plan: Plan, caller: Caller = Caller.USER) -> Moves:
    """Return the moves that put a server on a plan."""
    layout = _lay_out(server, plan, caller)
    plan_in_force: Plan | None = plan
    back_in_lease = _lease_masks(server)
    if _would_stack(_with_masks(server, back_in_lease), layout.masks):
        layout = _Layout(Status.TOO_FEW_CPUS, back_in_lease, [_WOULD_STACK])
        plan_in_force = server.plan
    wanted = layout.masks | _store_masks(server, plan_in_force)
    changed = {t.tid: wanted[t.tid] for t in server.threads if wanted.get(t.tid, t.mask) != t.mask}

    limits = list(_why_nothing_is_pinned(server, plan)) if caller is Caller.USER else []
    limits += layout.limits
    if layout.status is Status.AWAITS_LOAD and server.launch:
        limits.append("its computing threads get their cores once they are at work")
    if server.lost_its_lease:
        limits.append(
            f"its cpuset no longer has {cpus_named(server.lease)} of its lease, so it runs on cores that others may"
            " hold; restart it for a new lease"
        )
    pages = []
    for process in server.processes:
        page_move, page_limits = _follow_threads(server, process, changed)
        if page_move:
            pages.append(page_move)
        limits += page_limits
    return Moves(layout.status, changed, tuple(pages), tuple(limits))


def _lay_out(server: Server, plan: Plan, caller: Caller) -> _Layout:
    """Give each rank an area of its own where that is due, and otherwise keep every thread inside the plan's mask."""
    stacked = {thread.tid for thread in stacked_threads(server)}
    is_watched = caller is Caller.WATCHER
    launch_set_only_a_mask = server.launch is not None and plan.enforced_by != "engine"
    restores_only_a_mask = is_watched and launch_set_only_a_mask and not stacked
    if plan.pinned and not server.accelerated and not restores_only_a_mask:
        layout = _layout_by_rank(server, plan, stacked, caller)
    else:
        layout = _layout_within_mask(server, plan, stacked)
    nothing_shows_its_layout = server.launch is None and server.is_idle
    if is_watched and nothing_shows_its_layout:
        return layout._replace(status=Status.AWAITS_LOAD)
    return layout


def _layout_by_rank(server: Server, plan: Plan, stacked: set[int], caller: Caller) -> _Layout:
    ranks = _threads_to_pin(server, plan, stacked, caller)
    masks = masks_by_rank(server, plan, ranks, loose=stacked | _held_by_former_plan(server, plan))
    status = Status.DONE
    if caller is Caller.WATCHER and _lacks_pinned_threads(server, plan, ranks):
        status = Status.AWAITS_LOAD
    return _Layout(status, masks, list(count_limits(ranks)))


def _layout_within_mask(server: Server, plan: Plan, stacked: set[int]) -> _Layout:
    loose = stacked | _held_by_former_plan(server, plan)
    if stacked:
        loose -= _settled_workers(server)
    moving = (thread for thread in server.threads if thread.tid in loose or not thread.mask <= plan.affinity)
    masks = {thread.tid: plan.affinity for thread in moving}
    limits = [f"cannot change a thread count: {finding.message}" for finding in too_many_threads(server)]
    return _Layout(Status.DONE, masks, limits)


def _threads_to_pin(server: Server, plan: Plan, stacked: set[int], caller: Caller) -> list[RankThreads]:
    """Choose the threads to pin. Those of a pool's worker float, as do those of an engine told not to pin them."""
    ranks = threads_by_rank(server, plan)
    ends_a_stack = bool(stacked) and not server.is_worker_pool
    if server.launch is None or ends_a_stack:
        return ranks
    was_told_not_to_pin = plan.engine in ENGINES_WITH_HELPERS and plan.enforced_by != "engine"
    if server.is_worker_pool or was_told_not_to_pin:
        return [each.floating() for each in ranks]
    if caller is Caller.USER:
        return ranks
    known = [each for each in ranks if _is_surely_a_rank(plan, each)]
    return [each if each.is_all_at_work else each.floating() for each in known]


def _is_surely_a_rank(plan: Plan, candidate: RankThreads) -> bool:
    """Tell a rank from the helper of a server that is loading.

    Such a helper is busy too, and the workers that it starts would inherit whatever mask it was given.
    """
    if plan.engine not in ENGINES_WITH_HELPERS:
        return True
    return len(candidate.pinned) > 1 or candidate.processes[0].titled_worker


def _lacks_pinned_threads(server: Server, plan: Plan, ranks: Sequence[RankThreads]) -> bool:
    """Tell whether the engine had pinned threads that this sample did not show at work."""
    engine_pins_threads = plan.enforced_by == "engine" and not server.is_worker_pool
    pinned_ranks = [each for each in ranks if each.pinned]
    return engine_pins_threads and len(pinned_ranks) < len(plan.ranks)


def _held_by_former_plan(server: Server, plan: Plan) -> set[int]:
    """Return the threads that still have a mask of the last plan. From Linux 6.2 it would not grow with the cpuset."""
    former = server.plan
    if former is None or former is plan:
        return set()
    given = [former.affinity]
    for rank in former.ranks:
        given.append(area_of(server, former, rank))
        given.append(server.with_siblings(rank.cpus) & former.affinity)
    masks = {cpus & server.machine.allowed for cpus in given}
    return {thread.tid for thread in server.threads if thread.mask in masks}


def _settled_workers(server: Server) -> set[int]:
    """Return the workers' threads if each has a core. They keep it, and the helpers that are stacked on it move."""
    threads = compute_threads(server.titled_workers)
    return {thread.tid for thread in threads} if have_own_cores(server, threads) else set()


def _store_masks(server: Server, plan: Plan | None) -> dict[int, CpuSet]:
    """Give the store's threads its cores. One that is within them keeps its mask."""
    store = store_of(plan) & server.machine.allowed
    if not store:
        return {}
    return {t.tid: t.mask if t.mask <= store else store for t in server.threads if t.is_store}


def _lease_masks(server: Server) -> dict[int, CpuSet]:
    """Bring back the threads that may leave the server's lease. They go even if that stacks them, as at the launch."""
    if not server.lease or server.lost_its_lease:
        return {}
    lease = server.within_lease.allowed
    return {thread.tid: (thread.mask & lease) or lease for thread in server.threads if not thread.mask <= lease}


def _with_masks(server: Server, masks: Mapping[int, CpuSet]) -> Server:
    """Return the server as it would be with these masks."""
    if not masks:
        return server
    return replace(server, processes=tuple(_process_with_masks(process, masks) for process in server.processes))


def _process_with_masks(process: Process, masks: Mapping[int, CpuSet]) -> Process:
    threads = (replace(thread, mask=masks.get(thread.tid, thread.mask)) for thread in process.threads)
    return replace(process, threads=tuple(threads))


def _would_stack(server: Server, masks: Mapping[int, CpuSet]) -> bool:
    """Tell whether fewer busy threads could then run at once: of the server, or of a process with a CPU for each."""

    def new_mask(thread: Thread) -> CpuSet:
        return masks.get(thread.tid, thread.mask)

    def loses_cpus(group: Sequence[Thread]) -> bool:
        return _at_once(map(new_mask, group)) < _at_once(thread.mask for thread in group)

    computing = {thread.tid for thread in server.computing}
    # Helpers that float over several CPUs share them by design.
    busy = [thread for thread in server.busy if thread.tid in computing or len(new_mask(thread)) == 1]
    groups = [busy]
    for own in grouped(busy, lambda thread: thread.pid).values():
        cpus = masks_of(own)
        rivals = [thread for thread in busy if not cpus.isdisjoint(thread.mask)]
        if len(rivals) <= len(cpus):
            groups.append(own)
    return any(map(loses_cpus, groups))


def _at_once(masks: Iterable[CpuSet]) -> int:
    """Count the threads with these masks that get a CPU each, if the narrowest choose first."""
    counts = Counter(masks)
    taken: set[int] = set()
    for mask in sorted(counts, key=lambda mask: (len(mask), min(mask))):
        taken.update(sorted(mask - taken)[: counts[mask]])
    return len(taken)


def _why_nothing_is_pinned(server: Server, plan: Plan) -> Iterator[str]:
    """Tell a user why no thread gets a core of its own. The workers of a pool need none."""
    if server.is_worker_pool and plan.pinned:
        return
    if server.is_idle:
        yield "no thread was at work, so none gets a core of its own; run repin again under load"
    elif server.accelerated:
        yield "the server uses an accelerator, so its threads get no cores of their own"
    elif plan.ranks and not plan.pinned:
        yield "the plan pins nothing here, as `numalaunch plan` explains, so threads get no cores of their own"


def _follow_threads(server: Server, process: Process, masks: Mapping[int, CpuSet]) -> tuple[PageMove | None, list[str]]:
    """Return the pages that must follow a process's threads to their new masks, and what cannot follow."""
    home = home_nodes(server, _process_with_masks(process, masks))
    pages = process.pages
    if not pages or not home:
        return None, []
    far = {node: size for node, size in pages.movable.items() if node not in home}
    far_bytes = sum(far.values())
    is_worth_moving = far_bytes >= max(_WORTH_MOVING_BYTES, _WORTH_MOVING_SHARE * sum(pages.movable.values()))

    usable = home & server.machine.usable_nodes
    if not usable:
        lacks = f"cannot move the pages of process {process.pid}: its cpuset.mems lacks {nodes_named(home)}"
        return None, [lacks] if is_worth_moving else []
    limits = []
    if pages.policy_nodes and pages.policy_nodes.isdisjoint(home):
        limits.append(
            f"cannot change the memory policy of process {process.pid}: its new pages will still come from"
            f" {nodes_named(pages.policy_nodes)} until it is restarted"
        )
    if not is_worth_moving:
        return None, limits
    target = (usable & server.named_nodes) or usable
    return PageMove(process, CpuSet(far), target, far_bytes), limits
