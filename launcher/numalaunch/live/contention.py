"""Findings about CPU time: threads that wait, for each other or for a neighbour, and cores that go unused."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..engines.registry import all_engines
from ..model.cpuset import NO_CPUS, CpuSet, union
from ..model.machine import cpus_of
from ..model.phrases import plural
from .findings import Finding, Remark
from .formatting import cpus_named
from .observation import Process, Server, Thread, grouped, masks_of

# In CPUs: how much more than its CPUs a group must ask for, and how long it must wait in all.
CROWDED_BY = 0.25
IDLE_CPU = 0.7
SATURATED = 0.8
LARGE_CPUSET = 4
# An API server and a scheduler, which share the reserve by design.
HELPERS_PER_RANK = 2
THROTTLED_PERIODS = 0.2
THROTTLED_TIME = 0.1
LONG_WAIT = 0.25
# They size their pools to their masks, and a healthy worker with one core keeps dozens of sleeping threads on it.
_SELF_PINNING = {engine.name for engine in all_engines() if engine.worker_title}


def _crowded(threads: Sequence[Thread], cpus: int) -> bool:
    """Whether the threads would wait for each other even with these CPUs to themselves, so no neighbour is to blame."""
    demand, wait = sum(thread.demand for thread in threads), sum(thread.wait for thread in threads)
    return demand >= cpus + CROWDED_BY and wait >= CROWDED_BY


def _mean_wait(threads: Sequence[Thread]) -> str:
    return f"{sum(thread.wait for thread in threads) / len(threads):.0%}"


def _wait_evidence(threads: Sequence[Thread]) -> dict[str, object]:
    return {
        "tids": sorted(thread.tid for thread in threads),
        "run": round(sum(thread.run for thread in threads), 3),
        "wait": round(sum(thread.wait for thread in threads), 3),
    }


class _Stack(NamedTuple):
    cpus: CpuSet
    threads: list[Thread]
    spare: CpuSet


def threads_stacked(server: Server) -> Iterator[Finding]:
    if stacks := _stacks(server):
        cpus, spare = union(stack.cpus for stack in stacks), union(stack.spare for stack in stacks)
        threads = [thread for stack in stacks for thread in stack.threads]
        yield Finding(
            "threads-stacked",
            (server.pid,),
            f"{len(threads)} busy threads share {cpus_named(cpus)} and wait {_mean_wait(threads)} of the time,"
            f" while the server leaves {cpus_named(spare)} unused",
            {"cpus": str(cpus), "unused_cpus": str(spare), **_wait_evidence(threads)},
        )


def stacked_threads(server: Server) -> list[Thread]:
    return [thread for stack in _stacks(server) for thread in stack.threads]


def _stacks(server: Server) -> list[_Stack]:
    stacks = list(_stacked_by_masks(server))
    taken = {thread.tid for stack in stacks for thread in stack.threads}
    return [*stacks, *_stacked_by_scheduler(server, [thread for thread in server.computing if thread.tid not in taken])]


def _stacked_by_masks(server: Server) -> Iterator[_Stack]:
    pooled = {thread.tid for thread in server.pooled}
    computing = {thread.tid for thread in server.computing}
    taken = CpuSet(thread.cpu for thread in server.pooled)
    free_cores, free_cpus = server.compute_cpus - server.with_siblings(taken), server.compute_cpus - taken
    for cpus, threads in _confined_groups(server.busy):
        if _is_one_workers_share(server, cpus, threads):
            continue
        own = [thread for thread in threads if thread.tid in pooled]
        on_reserve = server.plan is not None and cpus <= server.plan.reserved
        if _crowded(own, len(cpus)):
            # A pool on too few CPUs is wrong even while a neighbour happens to fill the others.
            if spare := free_cores - cpus or free_cpus - cpus:
                yield _Stack(cpus, threads, spare)
            continue
        # On one core the helpers starve the worker. On several they are only sharing what was left for them.
        workers = [thread for thread in threads if thread.tid in computing]
        on_one_core = len(server.cores_in(cpus)) == 1
        too_tight = bool(workers) if on_one_core else _crowded(workers, len(cpus) + HELPERS_PER_RANK)
        elsewhere = server.own_cpus - server.with_siblings(cpus)
        if too_tight and not on_reserve and (spare := _idle_cores(server, elsewhere)):
            yield _Stack(cpus, threads, spare)


def _is_one_workers_share(server: Server, cpus: CpuSet, threads: Sequence[Thread]) -> bool:
    """Whether one worker of a pool only fills its share. The other cores are the other workers', however idle."""
    pids = {thread.pid for thread in threads}
    alone = any(pids <= {process.pid for process in group} for group in server.pool_workers)
    return alone and server.plan is not None and any(rank.cpus <= cpus for rank in server.plan.ranks)


def _confined_groups(threads: Sequence[Thread]) -> Iterator[tuple[CpuSet, list[Thread]]]:
    """The smallest masks that hold more demand than CPUs, with the threads that cannot leave them."""
    left = grouped(threads, lambda thread: thread.mask)
    for cpus in sorted(left, key=len):
        inner = [mask for mask in left if mask <= cpus]
        members = [thread for mask in inner for thread in left[mask]]
        if _crowded(members, len(cpus)):
            yield cpus, members
            left = {mask: group for mask, group in left.items() if mask not in inner}


def _stacked_by_scheduler(server: Server, threads: list[Thread]) -> Iterator[_Stack]:
    """Threads that are free to move but never moved, as on isolated CPUs, where the kernel balances no load."""
    if server.throttling and server.throttling.throttled:
        return
    idle = _idle_cpus(server)
    stuck = (thread for thread in threads if not thread.moved and not idle.isdisjoint(thread.mask))
    for cpu, group in grouped(stuck, lambda thread: thread.cpu).items():
        if _crowded(group, 1):
            yield _Stack(CpuSet([cpu]), group, idle & masks_of(group))


def too_many_threads(server: Server) -> Iterator[Finding]:
    # Threads that may leave the plan's CPUs do not compete for those alone.
    cpus = server.compute_cpus | masks_of(server.pooled or server.computing)
    quota = server.machine.quota
    capacity = min(len(cpus), math.ceil(quota or len(cpus)))
    ranks = max(1, len(server.plan.ranks) if server.plan else 0)
    threads = server.pooled
    # Each worker of a pool has an event loop beside its computing threads.
    if not _crowded(threads, capacity + (ranks if server.is_worker_pool else 0)):
        threads = server.computing
        if not _crowded(threads, capacity + HELPERS_PER_RANK * ranks):
            return
    limit = f"a quota of {plural(quota, 'CPU')}" if quota and capacity < len(cpus) else plural(capacity, "CPU")
    yield Finding(
        "too-many-threads",
        (server.pid,),
        f"{len(threads)} busy threads compete for {limit} and wait {_mean_wait(threads)} of the time",
        {"cpus": str(cpus), "quota": quota, "capacity": capacity, **_wait_evidence(threads)},
    )


def idle_cores(server: Server) -> Iterator[Finding]:
    if server.pooled or server.is_worker_pool or not leaves_most_cores_idle(server):
        return
    given, threads = given_cpus(server), server.computing
    cores, idle = len(server.cores_in(given)), _idle_cores(server, given)
    usable = min(cores, int(server.machine.quota or cores))
    if server.plan and server.plan.ranks:
        usable = min(usable, sum(rank.threads for rank in server.plan.ranks))
    if usable >= LARGE_CPUSET * len(threads):
        yield Finding(
            "idle-cores",
            (server.pid,),
            f"the server computes with {plural(len(threads), 'thread')} while {len(server.cores_in(idle))} of its"
            f" {cores} cores are idle",
            {"cpus": str(given), "idle_cpus": str(idle), "cores": cores, **_wait_evidence(threads)},
        )


def leaves_most_cores_idle(server: Server) -> bool:
    """Whether it computes flat out on the CPU, while nobody uses half of its cores."""
    given = given_cpus(server)
    is_saturated = not server.accelerated and any(thread.run >= SATURATED for thread in server.computing)
    return is_saturated and 2 * len(server.cores_in(_idle_cores(server, given))) >= len(server.cores_in(given))


def given_cpus(server: Server) -> CpuSet:
    """The CPUs that a server was given. Without a plan or a cpuset of its own, those are only its masks."""
    host = server.machine.all_cpus | CpuSet(server.idle)
    if server.launch or server.own_cpus < host:
        return server.own_cpus
    return server.own_cpus & masks_of(server.threads)


def throttled(server: Server) -> Iterator[Finding]:
    seen = server.throttling
    if (
        seen
        and not server.is_idle
        and seen.throttled >= THROTTLED_PERIODS * seen.periods
        and seen.stalled >= THROTTLED_TIME * max(1.0, server.used)
    ):
        yield Finding(
            "throttled",
            (server.pid,),
            f"a CPU quota stopped the server in {seen.throttled} of {plural(seen.periods, 'period')},"
            f" which cost it {seen.stalled:.2f} CPUs",
            {
                "quota": server.machine.quota,
                "periods": seen.periods,
                "throttled_periods": seen.throttled,
                "stalled_cpus": round(seen.stalled, 3),
                "source": seen.source,
            },
        )


def _idle_cpus(server: Server) -> CpuSet:
    return CpuSet(cpu for cpu, idle in server.idle.items() if idle >= IDLE_CPU)


def _idle_cores(server: Server, cpus: CpuSet) -> CpuSet:
    idle = _idle_cpus(server)
    return cpus & cpus_of(core for core in server.cores_in(cpus) if idle.issuperset(core.cpus))


def waits_for_neighbour(server: Server) -> Iterator[Remark]:
    """A note if its threads wait, and others use enough of their CPUs to explain at least half of that."""
    threads = server.computing
    wait = sum(thread.wait for thread in threads)
    if not threads or wait < LONG_WAIT * len(threads) or (server.throttling and server.throttling.throttled):
        return
    cpus = masks_of(threads)
    own = sum(thread.run for thread in server.threads if not cpus.isdisjoint(thread.mask))
    others = sum(1 - server.idle.get(cpu, 1) for cpu in cpus) - own
    if others >= max(CROWDED_BY, min(wait, len(cpus)) / 2):
        yield Remark(
            "waits-for-neighbour",
            f"its computing threads wait {_mean_wait(threads)} of the time while other processes take {others:.1f} of"
            f" {cpus_named(cpus)}; give it CPUs of its own",
            is_gap=False,
        )


def replicas_overlap(servers: Sequence[Server]) -> Iterator[Finding]:
    owners = {thread.tid: server.pid for server in servers for thread in server.computing}
    contested: dict[tuple[int, ...], list[Thread]] = defaultdict(list)
    for cpus, threads in _connected_groups(thread for server in servers for thread in server.computing):
        pids = tuple(sorted({owners[thread.tid] for thread in threads}))
        if len(pids) > 1 and _crowded(threads, len(cpus)):
            contested[pids] += threads
    for pids, threads in contested.items():
        claims = (union(thread.mask for thread in threads if owners[thread.tid] == pid) for pid in pids)
        shared = CpuSet(cpu for cpu, count in Counter(cpu for claim in claims for cpu in claim).items() if count > 1)
        yield Finding(
            "replicas-overlap",
            pids,
            f"servers {', '.join(map(str, pids))} compute on the same {cpus_named(shared)},"
            f" where {len(threads)} busy threads wait {_mean_wait(threads)} of the time",
            {"cpus": str(shared), **_wait_evidence(threads)},
            f"restart each through `numalaunch --replica I/{len(pids)}`, or give each a cpuset of its own",
        )


def _connected_groups(threads: Iterable[Thread]) -> list[tuple[CpuSet, list[Thread]]]:
    """Threads whose masks overlap, directly or through others."""
    groups: list[tuple[CpuSet, list[Thread]]] = []
    for mask, members in grouped(threads, lambda thread: thread.mask).items():
        joined = [(mask, members), *(group for group in groups if not mask.isdisjoint(group[0]))]
        groups = [group for group in groups if mask.isdisjoint(group[0])]
        groups.append((union(cpus for cpus, _ in joined), [thread for _, group in joined for thread in group]))
    return groups


def stacked_while_idle(servers: Sequence[Server]) -> Iterator[Finding]:
    """Find the stacks that masks alone prove. It takes all servers to tell, since others may hold the spare cores."""
    for server in servers:
        if not (server.identity and server.is_idle and _wants_several_cores(server)):
            continue
        threads, spare = (
            _confined_workers(server, servers) if server.identity.engine in _SELF_PINNING else _confined_pool(server)
        )
        if threads and spare:
            cpus, tids = masks_of(threads), sorted(thread.tid for thread in threads)
            yield Finding(
                "threads-stacked",
                (server.pid,),
                f"the server is idle, but {len(threads)} threads may run only on {cpus_named(cpus)},"
                f" while it leaves {cpus_named(spare)} unused",
                {"cpus": str(cpus), "unused_cpus": str(spare), "tids": tids, "run": 0.0, "wait": 0.0},
            )


def _wants_several_cores(server: Server) -> bool:
    if plan := server.plan:
        # OpenMP pins the main thread, whose children inherit that CPU, long before it starts the pool.
        pool_may_be_absent = plan.enforced_by == "engine" and plan.engine not in _SELF_PINNING
        return any(rank.threads > 1 for rank in plan.ranks) and not pool_may_be_absent
    return server.identity is not None and server.identity.asked_threads != 1


def _confined_pool(server: Server) -> tuple[list[Thread], CpuSet]:
    """The threads and spare CPUs, if most of a process is on one core and no thread is pinned to another."""
    cpus = masks_of(_pinned(server, server.threads))
    if len(server.cores_in(cpus)) != 1:
        return [], NO_CPUS
    for process in server.processes:
        pinned = _pinned(server, process.threads)
        if len(pinned) > max(len(cpus), len(process.threads) / 2):
            return pinned, server.own_cpus - server.with_siblings(cpus)
    return [], NO_CPUS


def _confined_workers(server: Server, servers: Sequence[Server]) -> tuple[list[Thread], CpuSet]:
    """The threads and spare CPUs, if the whole server is on one core, or each worker is although it could have more."""
    workers = server.titled_workers
    if len(server.threads) > 1 and _on_one_core(server, server.processes):
        threads, least_spare = server.threads, 1
    elif workers and not server.accelerated and all(_on_one_core(server, [worker]) for worker in workers):
        threads = [thread for worker in workers for thread in worker.threads]
        least_spare = 1 if server.plan else (LARGE_CPUSET - 1) * len(workers)
    else:
        return [], NO_CPUS
    masks = {thread.mask for other in servers if other is not server for thread in other.threads}
    others = (mask for mask in masks if not server.own_cpus <= mask)
    spare = server.own_cpus - server.with_siblings(masks_of(threads) | union(others))
    return threads, spare if len(server.cores_in(spare)) >= least_spare else NO_CPUS


def _pinned(server: Server, threads: Sequence[Thread]) -> list[Thread]:
    narrow = {mask for mask in {thread.mask for thread in threads} if len(server.cores_in(mask)) == 1}
    return [thread for thread in threads if thread.mask in narrow and not thread.is_store]


def _on_one_core(server: Server, processes: Sequence[Process]) -> bool:
    return len(server.cores_in(union(thread.mask for process in processes for thread in process.threads))) == 1
