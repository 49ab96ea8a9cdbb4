"""Findings and notes about CPUs that others use too. Pure functions of a sample."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...model.cpuset import CpuSet, union
from ..findings import NEIGHBOUR, Finding, Remark
from ..observation import Server
from ..phrases import cpus_named
from ..processes import Thread
from .crowding import CROWDED_BY, by_mask, crowded, mean_wait, waiting

LONG_WAIT = 0.25


def waits_for_neighbour(server: Server) -> Iterator[Remark]:
    """Its threads wait, and others use enough of their CPUs to explain at least half of that."""
    threads = server.computing
    wait = sum(thread.wait for thread in threads)
    if not threads or wait < LONG_WAIT * len(threads) or (server.throttling and server.throttling.throttled):
        return
    cpus = union(thread.mask for thread in threads)
    own = sum(thread.run for thread in server.threads if not cpus.isdisjoint(thread.mask))
    others = sum(1 - server.idle.get(cpu, 1) for cpu in cpus) - own
    if others >= max(CROWDED_BY, min(wait, len(cpus)) / 2):
        yield Remark(
            NEIGHBOUR,
            f"its computing threads wait {mean_wait(threads)} of the time while other processes take {others:.1f} of"
            f" {cpus_named(cpus)}; give it CPUs of its own",
        )


def replicas_overlap(servers: Sequence[Server]) -> Iterator[Finding]:
    owners = {thread.tid: server.pid for server in servers for thread in server.computing}
    contested: dict[tuple[int, ...], list[Thread]] = defaultdict(list)
    for cpus, threads in _connected_groups(thread for server in servers for thread in server.computing):
        pids = tuple(sorted({owners[thread.tid] for thread in threads}))
        if len(pids) > 1 and crowded(threads, len(cpus)):
            contested[pids] += threads
    for pids, threads in contested.items():
        claims = (union(thread.mask for thread in threads if owners[thread.tid] == pid) for pid in pids)
        shared = CpuSet(cpu for cpu, count in Counter(cpu for claim in claims for cpu in claim).items() if count > 1)
        yield Finding(
            "replicas-overlap",
            pids,
            f"servers {', '.join(map(str, pids))} compute on the same {cpus_named(shared)},"
            f" where {len(threads)} busy threads wait {mean_wait(threads)} of the time",
            {"cpus": str(shared), **waiting(threads)},
            f"restart each through `numalaunch --replica I/{len(pids)}`, or give each a cpuset of its own",
        )


def _connected_groups(threads: Iterable[Thread]) -> list[tuple[CpuSet, list[Thread]]]:
    """Threads whose masks overlap, directly or through others."""
    groups: list[tuple[CpuSet, list[Thread]]] = []
    for mask, members in by_mask(threads).items():
        joined = [(mask, members), *(group for group in groups if not mask.isdisjoint(group[0]))]
        groups = [group for group in groups if mask.isdisjoint(group[0])]
        groups.append((union(cpus for cpus, _ in joined), [thread for _, group in joined for thread in group]))
    return groups
