"""Which processes are each rank's, and which of their threads get a core each. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...model.cpuset import union
from ...model.plan import Plan, Rank
from ..observation import Server
from ..processes import Process, Thread
from .replan import ENGINES_WITH_HELPERS, compute_threads, rank_processes


class Team(NamedTuple):
    rank: Rank
    processes: list[Process]
    pinned: list[Thread]


def teams_of(server: Server, plan: Plan, stacked: bool, unattended: bool) -> list[Team]:
    """The threads of a pool's worker float, as do those of an engine that was told not to pin them."""
    teams = [Team(rank, processes, compute_threads(processes)) for rank, processes in _matched(server, plan)]
    if server.launch is None or (stacked and not server.is_worker_pool):
        return teams
    has_helpers = plan.engine in ENGINES_WITH_HELPERS
    if server.is_worker_pool or (plan.enforced_by != "engine" and has_helpers):
        return [team._replace(pinned=[]) for team in teams]
    if not unattended:
        return teams
    # A server that is loading is busy too, and the workers that it starts would inherit what its helpers were given.
    known = (team for team in teams if not has_helpers or len(team.pinned) > 1 or team.processes[0].titled_worker)
    return [team if len(team.pinned) >= team.rank.threads else team._replace(pinned=[]) for team in known]


def is_unfinished(server: Server, plan: Plan, teams: Sequence[Team]) -> bool:
    """Whether the engine had pinned threads that this sample did not show at work."""
    pins_threads = plan.enforced_by == "engine" and not server.is_worker_pool
    return pins_threads and sum(bool(team.pinned) for team in teams) < len(plan.ranks)


def _matched(server: Server, plan: Plan) -> list[tuple[Rank, list[Process]]]:
    """Give each worker the rank whose CPUs it is on, or else whose nodes hold its pages."""
    groups = server.pool_workers or rank_processes(server, plan.engine, len(plan.ranks))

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
    # During a reload, a pool's old and new workers hold the same shares.
    spare = sorted(set(range(len(groups))) - set(chosen.values())) if plan.ranks else []
    doubled = [max(((rank, group) for rank in range(len(plan.ranks))), key=fit) for group in spare]
    return [(plan.ranks[rank], groups[group]) for rank, group in [*sorted(chosen.items()), *doubled]]
