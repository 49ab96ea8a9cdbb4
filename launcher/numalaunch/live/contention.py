"""Findings about CPU time: threads that wait, for each other or for a neighbour, and cores that go unused."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..model.cpuset import CpuSet, union
from ..model.machine import cpus_of
from ..model.phrases import plural
from .findings import Finding, Remark
from .formatting import cpus_named
from .observation import Server, Thread, grouped, masks_of
from .own_cores_advice import part_from_neighbours, part_servers

# Threads crowd N CPUs when they ask for this many CPUs more than N, and wait for this many in all.
CROWDED_BY = 0.25
# A CPU counts as idle when nobody used it for this share of the sample.
IDLE_CPU = 0.7
# A thread that runs for this share of the sample is what holds its server back.
SATURATED = 0.8
# With this many cores for each computing thread, a server was surely meant to have more threads.
LARGE_CPUSET = 4
# An API server and a scheduler, which share the reserve by design.
HELPERS_PER_RANK = 2
# A quota hurts when it runs out in this share of its periods, and costs this share of the CPU time, or of one CPU.
THROTTLED_PERIODS = 0.2
THROTTLED_TIME = 0.1
# Computing threads that wait for this share of the sample are worth a note about their neighbours.
LONG_WAIT = 0.25


def _crowded(threads: Sequence[Thread], cpus: int) -> bool:
    """Tell whether the threads would wait even with so many CPUs to themselves, so that no neighbour is to blame."""
    demand = sum(thread.demand for thread in threads)
    wait = sum(thread.wait for thread in threads)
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
    """Threads that crowd some CPUs, and the unused CPUs that they could have."""

    cpus: CpuSet
    threads: list[Thread]
    spare: CpuSet


def threads_stacked(server: Server) -> Iterator[Finding]:
    """Find busy threads that wait for each other on a few CPUs, while others of the server's are unused."""
    stacks = _stacks(server)
    if not stacks:
        return
    cpus = union(stack.cpus for stack in stacks)
    spare = union(stack.spare for stack in stacks)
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
    others = [thread for thread in server.computing if thread.tid not in taken]
    return [*stacks, *_stacked_by_scheduler(server, others)]


def _stacked_by_masks(server: Server) -> Iterator[_Stack]:
    """Find the threads whose masks hold them on too few CPUs."""
    pooled = {thread.tid for thread in server.pooled}
    for cpus, threads in _confined_groups(server.busy):
        if _is_one_workers_share(server, cpus, threads):
            continue
        of_pools = [thread for thread in threads if thread.tid in pooled]
        if _crowded(of_pools, len(cpus)):
            spare = _spare_for_a_pool(server, cpus)
        elif _processes_starve_each_other(server, cpus, threads):
            spare = _idle_cores(server, server.own_cpus - server.with_siblings(cpus))
        else:
            continue
        if spare:
            yield _Stack(cpus, threads, spare)


def _spare_for_a_pool(server: Server, crowded: CpuSet) -> CpuSet:
    """Return the cores that no pool is on, or else the CPUs.

    They need not be idle: a pool on too few CPUs is wrong even while a neighbour happens to fill the others.
    """
    taken = CpuSet(thread.cpu for thread in server.pooled)
    elsewhere = server.compute_cpus - crowded
    return (elsewhere - server.with_siblings(taken)) or (elsewhere - taken)


def _processes_starve_each_other(server: Server, cpus: CpuSet, threads: Sequence[Thread]) -> bool:
    """Tell whether threads that are no pool, such as a worker and its helpers, have too little room."""
    is_the_reserve = server.plan is not None and cpus <= server.plan.reserved
    if is_the_reserve:
        return False
    computing = {thread.tid for thread in server.computing}
    workers = [thread for thread in threads if thread.tid in computing]
    # On one core the helpers starve the worker. On several they are only sharing what was left for them.
    if server.is_one_core(cpus):
        return bool(workers)
    return _crowded(workers, len(cpus) + HELPERS_PER_RANK)


def _is_one_workers_share(server: Server, cpus: CpuSet, threads: Sequence[Thread]) -> bool:
    """Tell whether one worker of a pool only fills its share. The other cores are the other workers', however idle."""
    pids = {thread.pid for thread in threads}
    are_one_workers = any(pids <= {process.pid for process in worker} for worker in server.pool_workers)
    has_a_whole_share = server.plan is not None and any(rank.cpus <= cpus for rank in server.plan.ranks)
    return are_one_workers and has_a_whole_share


def _confined_groups(threads: Sequence[Thread]) -> Iterator[tuple[CpuSet, list[Thread]]]:
    """Yield the smallest masks that hold more demand than CPUs, with the threads that cannot leave them."""
    left = grouped(threads, lambda thread: thread.mask)
    for cpus in sorted(left, key=len):
        inner = [mask for mask in left if mask <= cpus]
        members = [thread for mask in inner for thread in left[mask]]
        if _crowded(members, len(cpus)):
            yield cpus, members
            left = {mask: group for mask, group in left.items() if mask not in inner}


def _stacked_by_scheduler(server: Server, threads: list[Thread]) -> Iterator[_Stack]:
    """Find threads that may move but never did, as on isolated CPUs, where the kernel balances no load."""
    if server.was_throttled:
        return
    idle = _idle_cpus(server)
    stuck = (thread for thread in threads if not thread.moved and not idle.isdisjoint(thread.mask))
    for cpu, group in grouped(stuck, lambda thread: thread.cpu).items():
        if _crowded(group, 1):
            yield _Stack(CpuSet([cpu]), group, idle & masks_of(group))


def too_many_threads(server: Server) -> Iterator[Finding]:
    """Find more busy threads than the server's CPUs or its quota can run."""
    # Threads that may leave the plan's CPUs do not compete for those alone.
    cpus = server.compute_cpus | masks_of(server.pooled or server.computing)
    quota = server.machine.quota
    capacity = min(len(cpus), math.ceil(quota or len(cpus)))
    threads = _beyond_capacity(server, capacity)
    if not threads:
        return
    limit = plural(capacity, "CPU")
    if quota and capacity < len(cpus):
        limit = f"a quota of {plural(quota, 'CPU')}"
    yield Finding(
        "too-many-threads",
        (server.pid,),
        f"{len(threads)} busy threads compete for {limit} and wait {_mean_wait(threads)} of the time",
        {"cpus": str(cpus), "quota": quota, "capacity": capacity, **_wait_evidence(threads)},
    )


def _beyond_capacity(server: Server, capacity: int) -> list[Thread]:
    """Return the pools' threads if they crowd so many CPUs, or else all computing threads if those do."""
    ranks = max(1, len(server.plan.ranks) if server.plan else 0)
    # Each worker of a pool has an event loop beside its computing threads.
    event_loops = ranks if server.is_worker_pool else 0
    if _crowded(server.pooled, capacity + event_loops):
        return server.pooled
    # Processes with one busy thread count too now, and some of those are helpers, which need no core of their own.
    if _crowded(server.computing, capacity + HELPERS_PER_RANK * ranks):
        return server.computing
    return []


def idle_cores(server: Server) -> Iterator[Finding]:
    """Find a server that computes flat out on single threads, while most of its cores are idle."""
    if server.pooled or server.is_worker_pool or not leaves_most_cores_idle(server):
        return
    threads = server.computing
    given = given_cpus(server)
    idle = _idle_cores(server, given)
    cores = len(server.cores_in(given))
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
    """Tell whether a server computes flat out on the CPU, while nobody uses half of its cores."""
    is_saturated = any(thread.run >= SATURATED for thread in server.computing)
    if server.accelerated or not is_saturated:
        return False
    given = given_cpus(server)
    idle = _idle_cores(server, given)
    return 2 * len(server.cores_in(idle)) >= len(server.cores_in(given))


def given_cpus(server: Server) -> CpuSet:
    """Return the CPUs that a server was given. Without a plan or a cpuset of its own, those are only its masks."""
    host = server.machine.all_cpus | CpuSet(server.idle)
    if server.launch or server.own_cpus < host:
        return server.own_cpus
    return server.own_cpus & masks_of(server.threads)


def throttled(server: Server) -> Iterator[Finding]:
    """Find a working server that a CPU quota stops often, and for long enough to matter."""
    seen = server.throttling
    if not seen or server.is_idle:
        return
    is_frequent = seen.throttled >= THROTTLED_PERIODS * seen.periods
    is_costly = seen.stalled >= THROTTLED_TIME * max(1.0, server.used)
    if is_frequent and is_costly:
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
    """Return those of these CPUs whose whole core is idle."""
    idle = _idle_cpus(server)
    return cpus & cpus_of(core for core in server.cores_in(cpus) if idle.issuperset(core.cpus))


def waits_for_neighbour(server: Server) -> Iterator[Remark]:
    """Note a server whose threads wait, if others use enough of its CPUs to explain at least half of that."""
    threads = server.computing
    wait = sum(thread.wait for thread in threads)
    waits_long = bool(threads) and wait >= LONG_WAIT * len(threads)
    if not waits_long or server.was_throttled:
        return
    cpus = masks_of(threads)
    used_by_all = sum(1 - server.idle.get(cpu, 1) for cpu in cpus)
    used_by_server = sum(thread.run for thread in server.threads if not cpus.isdisjoint(thread.mask))
    others = used_by_all - used_by_server
    if others >= max(CROWDED_BY, min(wait, len(cpus)) / 2):
        cores_left = len(server.cores_in(cpus)) - math.ceil(others)
        advice = part_from_neighbours(server, max(1, min(len(threads), cores_left)))
        yield Remark(
            "waits-for-neighbour",
            f"its computing threads wait {_mean_wait(threads)} of the time while other processes take {others:.1f} of"
            f" {cpus_named(cpus)}; {advice}",
            is_gap=False,
        )


def replicas_overlap(servers: Sequence[Server]) -> Iterator[Finding]:
    """Find servers whose computing threads crowd the same CPUs."""
    owners = {thread.tid: server.pid for server in servers for thread in server.computing}
    contested: dict[tuple[int, ...], list[Thread]] = defaultdict(list)
    for threads in _connected_groups(thread for server in servers for thread in server.computing):
        pids = tuple(sorted({owners[thread.tid] for thread in threads}))
        if len(pids) > 1 and _crowded(threads, len(masks_of(threads))):
            contested[pids] += threads
    for pids, threads in contested.items():
        claims = (union(thread.mask for thread in threads if owners[thread.tid] == pid) for pid in pids)
        claimants = Counter(cpu for claim in claims for cpu in claim)
        shared = CpuSet(cpu for cpu, count in claimants.items() if count > 1)
        yield Finding(
            "replicas-overlap",
            pids,
            f"servers {', '.join(map(str, pids))} compute on the same {cpus_named(shared)},"
            f" where {len(threads)} busy threads wait {_mean_wait(threads)} of the time",
            {"cpus": str(shared), **_wait_evidence(threads)},
            part_servers([server for server in servers if server.pid in pids]),
        )


def _connected_groups(threads: Iterable[Thread]) -> list[list[Thread]]:
    """Group the threads whose masks overlap, directly or through others."""
    groups: dict[CpuSet, list[Thread]] = {}
    for mask, members in grouped(threads, lambda thread: thread.mask).items():
        overlapping = [cpus for cpus in groups if not mask.isdisjoint(cpus)]
        for cpus in overlapping:
            members += groups.pop(cpus)
        groups[union([mask, *overlapping])] = members
    return list(groups.values())
