"""What must change to put a server on a plan. Pure, and nothing for a server that is on it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..model.cpuset import CpuSet, union
from ..model.machine import nodes_of
from ..model.phrases import plural
from ..model.plan import Plan, Rank
from .contention import IDLE_CPU, stacked_threads, too_many_threads
from .drift import home_nodes
from .observation import Process, Server, Thread
from .phrases import cpus_named, nodes_named
from .replan import compute_threads, have_own_cores, rank_processes

# Under a policy that cannot be changed, a few new pages always land on the old node.
_WORTH_MOVING_BYTES = 4 << 20
_WORTH_MOVING_SHARE = 0.01


@dataclass(frozen=True)
class PageMove:
    process: Process
    source: CpuSet
    target: CpuSet
    size: int


@dataclass(frozen=True)
class Moves:
    """`masks` holds, by thread id, only the masks that change. `limits` are what no move can repair."""

    masks: Mapping[int, CpuSet]
    pages: tuple[PageMove, ...]
    limits: tuple[str, ...]


def plan_moves(server: Server, plan: Plan) -> Moves:
    stacked = {thread.tid for thread in stacked_threads(server)}
    limits = list(_general_limits(server, plan))
    if plan.pinned and not server.accelerated:
        masks = _masks_by_rank(server, plan, stacked, limits)
    else:
        limits += [f"cannot change a thread count: {finding.message}" for finding in too_many_threads(server)]
        loosened = stacked - _settled_workers(server)
        masks = {t.tid: plan.affinity for t in server.threads if t.tid in loosened or not t.mask <= plan.affinity}
    changed = {t.tid: masks[t.tid] for t in server.threads if masks.get(t.tid, t.mask) != t.mask}
    pages = [move for process in server.processes for move in _page_move(server, process, changed, limits)]
    return Moves(changed, tuple(pages), tuple(limits))


def _general_limits(server: Server, plan: Plan) -> Iterator[str]:
    if server.is_idle:
        yield "no thread was at work, so none gets a core of its own; run repin again under load"
    elif server.accelerated:
        yield "the server uses an accelerator, so its threads get no cores of their own"
    elif plan.ranks and not plan.pinned:
        yield "the plan pins nothing here, as `numalaunch plan` explains, so threads get no cores of their own"


def _settled_workers(server: Server) -> set[int]:
    """A worker that has a core keeps it, and the helpers stacked on it move away."""
    threads = compute_threads([process for process in server.processes if process.titled_worker])
    return {thread.tid for thread in threads} if have_own_cores(server, threads) else set()


def _masks_by_rank(server: Server, plan: Plan, stacked: set[int], limits: list[str]) -> dict[int, CpuSet]:
    """Helper processes get the whole mask, as at launch. A rank's other threads stay put while they are on its CPUs."""
    masks = dict.fromkeys((thread.tid for thread in server.threads), plan.affinity)
    for rank, processes in _matched(server, plan):
        area = plan.affinity if len(plan.ranks) == 1 else server.with_siblings(rank.cpus | rank.store | rank.reserved)
        for thread in (thread for process in processes for thread in process.threads):
            masks[thread.tid] = (
                thread.mask if thread.mask <= area and thread.tid not in stacked else area & plan.affinity
            )
        threads = compute_threads(processes)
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


def _matched(server: Server, plan: Plan) -> list[tuple[Rank, list[Process]]]:
    """Give each worker the rank whose CPUs it is on, or else whose nodes hold its pages."""
    groups = rank_processes(server, plan.engine, len(plan.ranks))

    def fit(pair: tuple[int, int]) -> tuple[float, float]:
        rank, processes = plan.ranks[pair[0]], groups[pair[1]]
        masks = union(thread.mask for process in processes for thread in process.busy or process.threads)
        pages = [item for process in processes if process.pages for item in process.pages.private.items()]
        near = sum(size for node, size in pages if node in rank.nodes) / max(1, sum(size for _, size in pages))
        return round(len(masks & rank.cpus) / len(masks)), round(near)

    pairs = [(rank, group) for rank in range(len(plan.ranks)) for group in range(len(groups))]
    chosen: dict[int, int] = {}
    for rank, group in sorted(pairs, key=fit, reverse=True):
        if rank not in chosen and group not in chosen.values():
            chosen[rank] = group
    return [(plan.ranks[rank], groups[group]) for rank, group in sorted(chosen.items())]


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


def _page_move(server: Server, process: Process, masks: Mapping[int, CpuSet], limits: list[str]) -> Iterator[PageMove]:
    threads = tuple(replace(thread, mask=masks.get(thread.tid, thread.mask)) for thread in process.threads)
    home = home_nodes(server, replace(process, threads=threads))
    if not process.pages or not home:
        return
    pages, usable = process.pages, home & server.machine.usable_nodes
    target = usable & server.named_nodes or usable
    far = {node: size for node, size in pages.private.items() if node not in home}
    if sum(far.values()) >= max(_WORTH_MOVING_BYTES, _WORTH_MOVING_SHARE * sum(pages.private.values())):
        if target:
            yield PageMove(process, CpuSet(far), target, sum(far.values()))
        else:
            limits.append(f"cannot move the pages of process {process.pid}: its cpuset.mems lacks {nodes_named(home)}")
    if target and pages.policy_nodes and pages.policy_nodes.isdisjoint(home):
        limits.append(
            f"cannot change the memory policy of process {process.pid}: its new pages will still come from"
            f" {nodes_named(pages.policy_nodes)} until it is restarted"
        )
