"""What must change to put a server on a plan. Pure, and nothing for a server that is on it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...model.cpuset import CpuSet
from ...model.machine import nodes_of
from ...model.phrases import plural
from ...model.plan import Plan, Rank
from ..observation import Server
from ..phrases import cpus_named
from ..processes import Thread
from ..rules.contention import IDLE_CPU, stacked_threads, too_many_threads
from .pages import PageMove, page_move
from .replan import compute_threads, have_own_cores
from .teams import Team, is_unfinished, teams_of


@dataclass(frozen=True)
class Moves:
    """`masks` holds, by thread id, only the masks that change. `limits` are what no move can repair."""

    masks: Mapping[int, CpuSet]
    pages: tuple[PageMove, ...]
    limits: tuple[str, ...]
    # Whether threads are still to be pinned, which only their work can show.
    awaits_load: bool = False


def plan_moves(server: Server, plan: Plan, unattended: bool = False) -> Moves:
    """Unattended, it restores the launch's layout: it pins threads only where the engine did, or to end a stack."""
    stacked = {thread.tid for thread in stacked_threads(server)}
    loose = stacked | _held_by_former_plan(server, plan)
    limits: list[str] = []
    awaits_load = unattended and not server.launch and server.is_idle
    # Unattended, a rank gets an area of its own only if the launch gave it one.
    only_a_mask = unattended and server.launch and plan.enforced_by != "engine" and not stacked
    if plan.pinned and not server.accelerated and not only_a_mask:
        teams = teams_of(server, plan, bool(stacked), unattended)
        awaits_load |= unattended and is_unfinished(server, plan, teams)
        masks = _masks_by_rank(server, plan, teams, loose, limits)
    else:
        limits += [f"cannot change a thread count: {finding.message}" for finding in too_many_threads(server)]
        loosened = loose - (_settled_workers(server) if stacked else set())
        masks = {t.tid: plan.affinity for t in server.threads if t.tid in loosened or not t.mask <= plan.affinity}
    if not unattended:
        limits[:0] = _general_limits(server, plan)
    elif awaits_load and server.launch:
        limits.append("its computing threads get their cores once they are at work")
    changed = {t.tid: masks[t.tid] for t in server.threads if masks.get(t.tid, t.mask) != t.mask}
    pages = [move for process in server.processes for move in page_move(server, process, changed, limits)]
    return Moves(changed, tuple(pages), tuple(limits), awaits_load)


def _held_by_former_plan(server: Server, plan: Plan) -> set[int]:
    """From Linux 6.2 a mask outlasts a change of the cpuset, so one that the last plan gave would not grow."""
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
    """A worker that has a core keeps it, and the helpers stacked on it move away."""
    threads = compute_threads(server.titled_workers)
    return {thread.tid for thread in threads} if have_own_cores(server, threads) else set()


def _masks_by_rank(
    server: Server, plan: Plan, teams: Sequence[Team], loose: set[int], limits: list[str]
) -> dict[int, CpuSet]:
    """Helper processes get the whole mask, as at launch. A rank's other threads stay put while they are on its CPUs."""
    masks = dict.fromkeys((thread.tid for thread in server.threads), plan.affinity)
    for rank, processes, threads in teams:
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
    """Move as few as possible: a thread keeps the core that it is pinned to, or else the one it is on."""
    free, masks = set(slots), {}
    waiting = []
    for thread in sorted(threads, key=lambda thread: (len(thread.mask), thread.mask.isdisjoint(slots), thread.tid)):
        core = server.core_of.get(min(thread.mask))
        pinned = core is not None and thread.mask.issubset(core.cpus)
        here = core if pinned else server.core_of.get(thread.cpu)
        if here and (mine := free.intersection(here.cpus)):
            slot = min(mine & thread.mask or mine)
            free.remove(slot)
            masks[thread.tid] = (
                thread.mask if pinned and (slots == first_choice or slot in thread.mask) else CpuSet([slot])
            )
        else:
            waiting.append(thread)
    near = nodes_of(server.cores_in(CpuSet(thread.cpu for thread in threads)))

    def preference(cpu: int) -> tuple[bool, bool, bool, int]:
        return cpu not in first_choice, server.core_of[cpu].node not in near, server.idle.get(cpu, 1) < IDLE_CPU, cpu

    for thread, slot in zip(sorted(waiting, key=lambda thread: thread.tid), sorted(free, key=preference), strict=False):
        masks[thread.tid] = CpuSet([slot])
    return masks
