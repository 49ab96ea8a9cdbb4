"""Which threads and pages must move to put a server on a plan. Pure, and none for a server that is on it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..model.cpuset import CpuSet, union
from ..model.machine import nodes_of
from ..model.phrases import plural
from ..model.plan import Plan, Rank
from .contention import IDLE_CPU, stacked_threads, too_many_threads
from .drift import home_nodes
from .formatting import cpus_named, nodes_named
from .observation import Process, Server, Thread, grouped, masks_of, store_of
from .replan import ENGINES_WITH_HELPERS, compute_threads, have_own_cores, rank_processes

# Under a policy that cannot be changed, a few new pages always land on the old node.
_WORTH_MOVING_BYTES = 4 << 20
_WORTH_MOVING_SHARE = 0.01


@dataclass(frozen=True)
class Moves:
    """`masks` holds, by thread id, only the masks that change. `limits` are what no move can repair."""

    masks: Mapping[int, CpuSet]
    pages: tuple[PageMove, ...]
    limits: tuple[str, ...]
    # Whether threads are still to be pinned, which only their work can show.
    awaits_load: bool = False
    # Whether the server stays off the plan, which has too few CPUs for its threads.
    would_stack: bool = False


def plan_moves(server: Server, plan: Plan, unattended: bool = False) -> Moves:
    """The moves onto a plan. Unattended, threads are pinned only where the engine had done so, or to end a stack."""
    stacked = {thread.tid for thread in stacked_threads(server)}
    loose = stacked | _held_by_former_plan(server, plan)
    limits: list[str] = []
    awaits_load = unattended and not server.launch and server.is_idle
    # Unattended, a rank gets an area of its own only if the launch gave it one.
    only_a_mask = unattended and server.launch and plan.enforced_by != "engine" and not stacked
    if plan.pinned and not server.accelerated and not only_a_mask:
        ranks = _threads_by_rank(server, plan, bool(stacked), unattended)
        awaits_load |= unattended and _is_unfinished(server, plan, ranks)
        masks = _masks_by_rank(server, plan, ranks, loose, limits)
    else:
        limits += [f"cannot change a thread count: {finding.message}" for finding in too_many_threads(server)]
        loosened = loose - (_settled_workers(server) if stacked else set())
        masks = {t.tid: plan.affinity for t in server.threads if t.tid in loosened or not t.mask <= plan.affinity}
    if would_stack := _would_stack(server, masks):
        masks, awaits_load = {}, unattended
        limits = [
            "cannot change a thread count: busy threads that are apart would share a CPU, so they stay; restart it"
        ]
    if store := store_of(server.plan if would_stack else plan) & server.machine.allowed:
        masks |= {t.tid: t.mask if t.mask <= store else store for t in server.threads if t.is_store}
    if not unattended:
        limits[:0] = _general_limits(server, plan)
    elif awaits_load and server.launch and not would_stack:
        limits.append("its computing threads get their cores once they are at work")
    changed = {t.tid: masks[t.tid] for t in server.threads if masks.get(t.tid, t.mask) != t.mask}
    pages = [move for process in server.processes for move in _page_move(server, process, changed, limits)]
    return Moves(changed, tuple(pages), tuple(limits), awaits_load, would_stack)


def _would_stack(server: Server, masks: Mapping[int, CpuSet]) -> bool:
    """Whether fewer busy threads could then run at once: of the server, or of a process that had a CPU for each."""
    computing = {thread.tid for thread in server.computing}
    # Helpers that float over several CPUs share them by design.
    busy = [t for t in server.busy if t.tid in computing or len(masks.get(t.tid, t.mask)) == 1]
    groups = [busy]
    for own in grouped(busy, lambda thread: thread.pid).values():
        cpus = masks_of(own)
        if sum(not cpus.isdisjoint(thread.mask) for thread in busy) <= len(cpus):
            groups.append(own)
    return any(_at_once(masks.get(t.tid, t.mask) for t in group) < _at_once(t.mask for t in group) for group in groups)


def _at_once(masks: Iterable[CpuSet]) -> int:
    """How many threads with these masks get a CPU each, if the narrowest choose first."""
    taken: set[int] = set()
    for mask, count in sorted(Counter(masks).items(), key=lambda item: (len(item[0]), min(item[0]))):
        taken.update(sorted(mask - taken)[:count])
    return len(taken)


def _held_by_former_plan(server: Server, plan: Plan) -> set[int]:
    """The threads that still have a mask of the last plan. From Linux 6.2 it would not grow with the cpuset."""
    former = server.plan
    if former is None or former is plan:
        return set()
    given = [former.affinity]
    for rank in former.ranks:
        given += [_area(server, former, rank), server.with_siblings(rank.cpus) & former.affinity]
    masks = {cpus & server.machine.allowed for cpus in given}
    return {thread.tid for thread in server.threads if thread.mask in masks}


def _area(server: Server, plan: Plan, rank: Rank) -> CpuSet:
    return plan.affinity if len(plan.ranks) == 1 else server.with_siblings(rank.cpus | rank.store | rank.reserved)


def _general_limits(server: Server, plan: Plan) -> Iterator[str]:
    if server.is_worker_pool and plan.pinned:
        return
    if server.is_idle:
        yield "no thread was at work, so none gets a core of its own; run repin again under load"
    elif server.accelerated:
        yield "the server uses an accelerator, so its threads get no cores of their own"
    elif plan.ranks and not plan.pinned:
        yield "the plan pins nothing here, as `numalaunch plan` explains, so threads get no cores of their own"


def _settled_workers(server: Server) -> set[int]:
    """The workers' threads, if each has a core. They keep it, and the helpers that are stacked on it move away."""
    threads = compute_threads(server.titled_workers)
    return {thread.tid for thread in threads} if have_own_cores(server, threads) else set()


def _masks_by_rank(
    server: Server, plan: Plan, ranks: Sequence[RankThreads], loose: set[int], limits: list[str]
) -> dict[int, CpuSet]:
    """A mask for each thread. Helpers get the whole, and a rank's other threads stay put while on its CPUs."""
    masks = dict.fromkeys((thread.tid for thread in server.threads), plan.affinity)
    for rank, processes, threads in ranks:
        area = _area(server, plan, rank)
        for thread in (thread for process in processes for thread in process.threads):
            masks[thread.tid] = thread.mask if thread.mask <= area and thread.tid not in loose else area & plan.affinity
        cores = server.with_siblings(rank.cpus) & plan.affinity
        if len(threads) <= len(cores):
            masks.update(_one_each(server, threads, rank.cpus if len(threads) <= len(rank.cpus) else cores, rank.cpus))
        else:
            masks.update(dict.fromkeys((thread.tid for thread in threads), cores))
        if len(threads) > len(rank.cpus):
            limits.append(
                f"cannot change a thread count: {len(threads)} busy threads still share the cores of"
                f" {cpus_named(rank.cpus)}; restart with at most {plural(len(rank.cpus), 'thread')}"
            )
    return masks


def _one_each(server: Server, threads: Sequence[Thread], slots: CpuSet, first_choice: CpuSet) -> dict[int, CpuSet]:
    """Give each thread a CPU. So that few move, one keeps the core that it is pinned to, or else the one it is on."""
    free, masks = set(slots), {}
    waiting = []
    for thread in sorted(threads, key=lambda thread: (len(thread.mask), thread.mask.isdisjoint(slots), thread.tid)):
        core = server.core_of.get(min(thread.mask))
        pinned = core is not None and thread.mask.issubset(core.cpus)
        here = core if pinned else server.core_of.get(thread.cpu)
        if here and (mine := free.intersection(here.cpus)):
            slot = min(mine & thread.mask or mine)
            free.remove(slot)
            stays = pinned and (slots == first_choice or slot in thread.mask)
            masks[thread.tid] = thread.mask if stays else CpuSet([slot])
        else:
            waiting.append(thread)
    near = nodes_of(server.cores_in(CpuSet(thread.cpu for thread in threads)))

    def preference(cpu: int) -> tuple[bool, bool, bool, int]:
        return cpu not in first_choice, server.core_of[cpu].node not in near, server.idle.get(cpu, 1) < IDLE_CPU, cpu

    for thread, slot in zip(sorted(waiting, key=lambda thread: thread.tid), sorted(free, key=preference), strict=False):
        masks[thread.tid] = CpuSet([slot])
    return masks


class RankThreads(NamedTuple):
    """The processes of one rank, and those of their threads that get a core each."""

    rank: Rank
    processes: list[Process]
    pinned: list[Thread]


def _threads_by_rank(server: Server, plan: Plan, stacked: bool, unattended: bool) -> list[RankThreads]:
    """Choose the threads to pin. Those of a pool's worker float, as do those of an engine told not to pin them."""
    ranks = [RankThreads(rank, processes, compute_threads(processes)) for rank, processes in _matched(server, plan)]
    if server.launch is None or (stacked and not server.is_worker_pool):
        return ranks
    has_helpers = plan.engine in ENGINES_WITH_HELPERS
    if server.is_worker_pool or (plan.enforced_by != "engine" and has_helpers):
        return [each._replace(pinned=[]) for each in ranks]
    if not unattended:
        return ranks
    # A server that is loading is busy too, and the workers that it starts would inherit what its helpers were given.
    known = (each for each in ranks if not has_helpers or len(each.pinned) > 1 or each.processes[0].titled_worker)
    return [each if len(each.pinned) >= each.rank.threads else each._replace(pinned=[]) for each in known]


def _is_unfinished(server: Server, plan: Plan, ranks: Sequence[RankThreads]) -> bool:
    """Whether the engine had pinned threads that this sample did not show at work."""
    pins_threads = plan.enforced_by == "engine" and not server.is_worker_pool
    return pins_threads and sum(bool(each.pinned) for each in ranks) < len(plan.ranks)


def _matched(server: Server, plan: Plan) -> list[tuple[Rank, list[Process]]]:
    """Give each worker the rank whose CPUs it is on, or else whose nodes hold its pages."""
    groups = server.pool_workers or rank_processes(server, plan.engine, len(plan.ranks))

    def fit(pair: tuple[int, int]) -> tuple[float, float]:
        rank, processes = plan.ranks[pair[0]], groups[pair[1]]
        masks = union(thread.mask for process in processes for thread in process.busy or process.threads)
        pages = [item for process in processes if process.pages for item in process.pages.private.items()]
        near = sum(size for node, size in pages if node in rank.nodes) / max(1, sum(size for _, size in pages))
        return round(len(masks & server.with_siblings(rank.cpus)) / len(masks)), round(near)

    pairs = [(rank, group) for rank in range(len(plan.ranks)) for group in range(len(groups))]
    chosen: dict[int, int] = {}
    for rank, group in sorted(pairs, key=fit, reverse=True):
        if rank not in chosen and group not in chosen.values():
            chosen[rank] = group
    # During a reload, a pool's old and new workers hold the same shares.
    spare = sorted(set(range(len(groups))) - set(chosen.values())) if plan.ranks else []
    doubled = [max(((rank, group) for rank in range(len(plan.ranks))), key=fit) for group in spare]
    return [(plan.ranks[rank], groups[group]) for rank, group in [*sorted(chosen.items()), *doubled]]


@dataclass(frozen=True)
class PageMove:
    process: Process
    source: CpuSet
    target: CpuSet
    size: int


def _page_move(server: Server, process: Process, masks: Mapping[int, CpuSet], limits: list[str]) -> Iterator[PageMove]:
    """The pages that must follow a process's threads to their new masks. `limits` receives what cannot follow."""
    threads = tuple(replace(thread, mask=masks.get(thread.tid, thread.mask)) for thread in process.threads)
    home = home_nodes(server, replace(process, threads=threads))
    if not process.pages or not home:
        return
    pages, usable = process.pages, home & server.machine.usable_nodes
    target = usable & server.named_nodes or usable
    far = {node: size for node, size in pages.movable.items() if node not in home}
    if sum(far.values()) >= max(_WORTH_MOVING_BYTES, _WORTH_MOVING_SHARE * sum(pages.movable.values())):
        if target:
            yield PageMove(process, CpuSet(far), target, sum(far.values()))
        else:
            limits.append(f"cannot move the pages of process {process.pid}: its cpuset.mems lacks {nodes_named(home)}")
    if target and pages.policy_nodes and pages.policy_nodes.isdisjoint(home):
        limits.append(
            f"cannot change the memory policy of process {process.pid}: its new pages will still come from"
            f" {nodes_named(pages.policy_nodes)} until it is restarted"
        )
