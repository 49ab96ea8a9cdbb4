"""Match a running server's processes to the ranks of a plan, and give their threads masks within those. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from ..model.cpuset import CpuSet
from ..model.machine import Core, nodes_of
from ..model.phrases import plural
from ..model.plan import Plan, Rank
from .contention import IDLE_CPU
from .formatting import cpus_named
from .observation import Process, Server, Thread, masks_of
from .replan import compute_threads, rank_processes


class RankThreads(NamedTuple):
    """The processes of one rank, and those of their threads that get a core each."""

    rank: Rank
    processes: list[Process]
    pinned: list[Thread]

    @property
    def is_all_at_work(self) -> bool:
        return len(self.pinned) >= self.rank.threads

    def floating(self) -> RankThreads:
        """Return the same rank with no thread to pin."""
        return self._replace(pinned=[])


def threads_by_rank(server: Server, plan: Plan) -> list[RankThreads]:
    """Give each worker the rank whose CPUs it is on, or else whose nodes hold its pages."""
    workers = server.pool_workers or rank_processes(server, plan.engine, len(plan.ranks))
    rank_indices = range(len(plan.ranks))
    worker_indices = range(len(workers))

    def fit(pair: tuple[int, int]) -> tuple[bool, bool]:
        rank, worker = pair
        return _fit(server, plan.ranks[rank], workers[worker])

    worker_of: dict[int, int] = {}
    for rank, worker in sorted(product(rank_indices, worker_indices), key=fit, reverse=True):
        if rank not in worker_of and worker not in worker_of.values():
            worker_of[rank] = worker
    pairs = sorted(worker_of.items())
    # During a reload, a pool's old and new workers hold the same shares.
    for worker in worker_indices:
        if plan.ranks and worker not in worker_of.values():
            pairs.append(max(product(rank_indices, [worker]), key=fit))
    return [RankThreads(plan.ranks[rank], workers[worker], compute_threads(workers[worker])) for rank, worker in pairs]


def _fit(server: Server, rank: Rank, processes: Sequence[Process]) -> tuple[bool, bool]:
    """Tell whether most of a worker's CPUs are a rank's, and whether most of its pages are on the rank's nodes."""
    cpus = masks_of(thread for process in processes for thread in process.busy or process.threads)
    cpus_there = cpus & server.with_siblings(rank.cpus)
    pages = [item for process in processes if process.pages for item in process.pages.private.items()]
    all_bytes = sum(size for _, size in pages)
    bytes_there = sum(size for node, size in pages if node in rank.nodes)
    return 2 * len(cpus_there) > len(cpus), 2 * bytes_there > all_bytes


def area_of(server: Server, plan: Plan, rank: Rank) -> CpuSet:
    """Return the CPUs that any thread of a rank may use."""
    if len(plan.ranks) == 1:
        return plan.affinity
    return server.with_siblings(rank.cpus | rank.store | rank.reserved)


def masks_by_rank(server: Server, plan: Plan, ranks: Sequence[RankThreads], loose: set[int]) -> dict[int, CpuSet]:
    """Return a mask for each thread of a server.

    Helpers get the plan's whole mask. A rank's other threads stay put while they are in its area, unless `loose` names
    them.
    """
    masks = {thread.tid: plan.affinity for thread in server.threads}
    for rank, processes, pinned in ranks:
        area = area_of(server, plan, rank)
        for process in processes:
            for thread in process.threads:
                stays = thread.mask <= area and thread.tid not in loose
                masks[thread.tid] = thread.mask if stays else area & plan.affinity
        with_siblings = server.with_siblings(rank.cpus) & plan.affinity
        if len(pinned) > len(with_siblings):
            masks |= {thread.tid: with_siblings for thread in pinned}
        elif len(pinned) > len(rank.cpus):
            masks |= _one_cpu_each(server, pinned, with_siblings, first_choice=rank.cpus)
        else:
            masks |= _one_cpu_each(server, pinned, rank.cpus, first_choice=rank.cpus)
    return masks


def count_limits(ranks: Sequence[RankThreads]) -> Iterator[str]:
    """Say which ranks have more busy threads than cores."""
    for rank, _, pinned in ranks:
        if len(pinned) > len(rank.cpus):
            yield (
                f"cannot change a thread count: {len(pinned)} busy threads still share the cores of"
                f" {cpus_named(rank.cpus)}; restart with at most {plural(len(rank.cpus), 'thread')}"
            )


def _one_cpu_each(server: Server, threads: Sequence[Thread], slots: CpuSet, first_choice: CpuSet) -> dict[int, CpuSet]:
    """Give each thread a CPU. So that few move, one keeps the core that it is pinned to, or else the one it is on."""

    def strongest_claim_first(thread: Thread) -> tuple[int, bool, int]:
        return len(thread.mask), thread.mask.isdisjoint(slots), thread.tid

    free = set(slots)
    masks = {}
    displaced = []
    for thread in sorted(threads, key=strongest_claim_first):
        pinned_core = _pinned_core(server, thread)
        core = pinned_core or server.core_of.get(thread.cpu)
        free_there = free.intersection(core.cpus if core else ())
        if not free_there:
            displaced.append(thread)
            continue
        slot = min((free_there & thread.mask) or free_there)
        free.remove(slot)
        has_core_to_itself = slots == first_choice
        keeps_its_mask = pinned_core is not None and (has_core_to_itself or slot in thread.mask)
        masks[thread.tid] = thread.mask if keeps_its_mask else CpuSet([slot])

    present_nodes = nodes_of(server.cores_in(CpuSet(thread.cpu for thread in threads)))

    def best_first(cpu: int) -> tuple[bool, bool, bool, int]:
        is_sibling = cpu not in first_choice
        is_far = server.core_of[cpu].node not in present_nodes
        is_in_use = server.idle.get(cpu, 1) < IDLE_CPU
        return is_sibling, is_far, is_in_use, cpu

    displaced.sort(key=lambda thread: thread.tid)
    for thread, slot in zip(displaced, sorted(free, key=best_first), strict=False):
        masks[thread.tid] = CpuSet([slot])
    return masks


def _pinned_core(server: Server, thread: Thread) -> Core | None:
    """Return the core that a thread cannot leave, if there is one."""
    core = server.core_of.get(min(thread.mask))
    return core if core and thread.mask.issubset(core.cpus) else None
