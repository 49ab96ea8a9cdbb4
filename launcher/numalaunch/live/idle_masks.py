"""What the masks of an idle server prove. It takes the whole node to tell, since others may hold the spare cores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..engines.registry import all_engines
from ..model.cpuset import NO_CPUS, CpuSet, union
from .contention import LARGE_CPUSET
from .findings import Finding
from .formatting import cpus_named, prevention
from .observation import Process, Server, Thread, masks_of

# They size their pools to their masks, and a healthy worker with one core keeps dozens of sleeping threads on it.
_SELF_PINNING = {engine.name for engine in all_engines() if engine.worker_title}


def stacked_while_idle(servers: Sequence[Server]) -> Iterator[Finding]:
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
                f"run `numalaunch repin {server.pid}` under load; {prevention(server)}",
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
    return [thread for thread in threads if thread.mask in narrow]


def _on_one_core(server: Server, processes: Sequence[Process]) -> bool:
    return len(server.cores_in(union(thread.mask for process in processes for thread in process.threads))) == 1
