"""Find stacked threads in a server that has no load, where its masks alone prove the stack."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..engines.registry import all_engines
from ..model.cpuset import CpuSet, union
from .contention import LARGE_CPUSET
from .findings import Finding
from .formatting import cpus_named
from .observation import Process, Server, Thread, masks_of

# They size their pools to their masks, and a healthy worker with one core keeps dozens of sleeping threads on it.
_SELF_PINNING = {engine.name for engine in all_engines() if engine.worker_title}


class _Confined(NamedTuple):
    """Threads that are held to one core, and the CPUs that they could have had."""

    threads: list[Thread]
    spare: CpuSet


def stacked_while_idle(servers: Sequence[Server]) -> Iterator[Finding]:
    """Find the stacks that masks alone prove. It takes all servers to tell, since others may hold the spare cores."""
    for server in servers:
        if not (server.identity and server.is_idle and _wants_several_cores(server)):
            continue
        pins_itself = server.identity.engine in _SELF_PINNING
        confined = _confined_workers(server, servers) if pins_itself else _confined_pool(server)
        if confined and confined.spare:
            cpus = masks_of(confined.threads)
            tids = sorted(thread.tid for thread in confined.threads)
            yield Finding(
                "threads-stacked",
                (server.pid,),
                f"the server is idle, but {len(tids)} threads may run only on {cpus_named(cpus)},"
                f" while it leaves {cpus_named(confined.spare)} unused",
                {"cpus": str(cpus), "unused_cpus": str(confined.spare), "tids": tids, "run": 0.0, "wait": 0.0},
            )


def _wants_several_cores(server: Server) -> bool:
    """Tell whether the plan, or else the command, gives the server more than one computing thread."""
    if plan := server.plan:
        # OpenMP pins the main thread, whose children inherit that CPU, long before it starts the pool.
        pool_may_be_absent = plan.enforced_by == "engine" and plan.engine not in _SELF_PINNING
        return any(rank.threads > 1 for rank in plan.ranks) and not pool_may_be_absent
    return server.identity is not None and server.identity.asked_threads != 1


def _confined_pool(server: Server) -> _Confined | None:
    """Find a process most of whose threads are on one core, while no thread is pinned to another."""
    cpus = masks_of(_pinned(server, server.threads))
    if not server.is_one_core(cpus):
        return None
    for process in server.processes:
        pinned = _pinned(server, process.threads)
        if len(pinned) > max(len(cpus), len(process.threads) / 2):
            return _Confined(pinned, server.own_cpus - server.with_siblings(cpus))
    return None


def _confined_workers(server: Server, servers: Sequence[Server]) -> _Confined | None:
    """Find a whole server that is on one core, or workers that are on one each although they could have more."""
    workers = server.titled_workers
    if len(server.threads) > 1 and _on_one_core(server, server.processes):
        threads = server.threads
        least_spare = 1
    elif workers and not server.accelerated and all(_on_one_core(server, [worker]) for worker in workers):
        threads = [thread for worker in workers for thread in worker.threads]
        # Without a plan, one core for each worker may be what was meant, unless far more are free.
        least_spare = 1 if server.plan else (LARGE_CPUSET - 1) * len(workers)
    else:
        return None
    their_masks = {thread.mask for other in servers if other is not server for thread in other.threads}
    held_by_others = union(mask for mask in their_masks if not server.own_cpus <= mask)
    spare = server.own_cpus - server.with_siblings(masks_of(threads) | held_by_others)
    return _Confined(threads, spare) if len(server.cores_in(spare)) >= least_spare else None


def _pinned(server: Server, threads: Sequence[Thread]) -> list[Thread]:
    """Return the threads that cannot leave one core, apart from the store's."""
    masks = {thread.mask for thread in threads}
    narrow = set(filter(server.is_one_core, masks))
    return [thread for thread in threads if thread.mask in narrow and not thread.is_store]


def _on_one_core(server: Server, processes: Sequence[Process]) -> bool:
    return server.is_one_core(masks_of(thread for process in processes for thread in process.threads))
