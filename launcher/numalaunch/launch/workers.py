"""Work out the shares of a running pool's workers. This runs in a short-lived child of the process that asks."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from ..command.hooks import without_hooks
from ..engines.pools import Pool
from ..model.machine import cpus_of
from ..model.options import Given
from ..model.plan import Rank
from ..resolve.resolution import Resolution, read_subject, resolve
from ..system import launch_record
from ..system.reader import LiveReader
from ..system.tasks import children_by_parent, read_stat
from .run import record_of
from .watcher import start_watcher


def shares_for_master(pool: str, count: int, env: Mapping[str, str]) -> dict[str, Any]:
    """The share of each worker, and the counts for an app that the master preloads. The record is kept true."""
    resolution = _plan_pool(pool, count, env)
    _record(os.getppid(), resolution, env)
    return {"env": _counts(resolution.plan.env), "shares": list(_shares(resolution))}


def share_for_old_hook(pool: str, count: int, env: Mapping[str, str], *, is_worker: bool) -> dict[str, Any]:
    """The share of the worker that asks, whose mask is set from here, or only the counts for a master."""
    resolution, reader, asker = _plan_pool(pool, count, env), LiveReader(), os.getppid()
    shares, stat = list(_shares(resolution)), read_stat(reader, asker)
    if not (is_worker and stat and shares[0]["cpus"]):
        return {"env": _counts(resolution.plan.env), "policy": None}
    # Workers choose one at a time, under a lock that only their own user can take. It ends with this process.
    fcntl.flock(os.open(f"/proc/{stat.parent}/fdinfo", os.O_RDONLY), fcntl.LOCK_EX)
    newest = [-1] * len(shares)
    for pid in children_by_parent(reader)[stat.parent]:
        sibling, mask = read_stat(reader, pid), reader.mask(pid)
        for index, share in enumerate(shares):
            if sibling and sibling.state != "Z" and mask and mask <= set(share["cpus"]):
                newest[index] = max(newest[index], sibling.started)
    share = shares[newest.index(min(newest))]
    os.sched_setaffinity(asker, share["cpus"])
    return share


def _plan_pool(pool: str, count: int, env: Mapping[str, str]) -> Resolution:
    """Plan for the CPUs that the pool has now, with the options of its launch. A running pool is never refused."""
    texts = {"engine": pool, "strict": "false", "allocator": "default"}  # its launch has chosen the allocator
    subject = read_subject({name: Given(text, pool) for name, text in texts.items()}, (), env, live=True)
    outer = subject.before.outer
    ranks = count or (len(outer.plan.ranks) if outer else subject.options.ranks)
    return resolve(subject._replace(options=subject.options._replace(ranks=ranks)), LiveReader())


def _record(master: int, resolution: Resolution, env: Mapping[str, str]) -> None:
    """Record a number of workers that the launch did not know, or a master that has left its launch as a daemon."""
    plan, options = resolution.plan, resolution.job.options
    with suppress(OSError, launch_record.DamagedRecord):
        record = launch_record.find(master, own=True)
        if not record or record.plan.engine != plan.engine:
            launch_record.write(record_of(plan, resolution)._replace(pid=master))
            if options.watch != "never":
                start_watcher(master, without_hooks(env), options)
        elif len(record.plan.ranks) != len(plan.ranks):
            launch_record.update(record._replace(plan=plan, workload=resolution.job.workload))


def _shares(resolution: Resolution) -> Iterator[dict[str, Any]]:
    """What `take` in the hook applies. Workers that get no CPUs of their own all get the same share."""
    plan, job, outer = resolution.plan, resolution.job, resolution.before.outer
    if plan.enforced_by == "none" or len(plan.ranks) < 2 or not isinstance(job.engine, Pool):
        is_news = outer and len(outer.plan.ranks) != len(plan.ranks) and not job.options.quiet
        place = f"not pinned, on CPUs {plan.affinity.brief()}" if is_news else ""
        yield {"name": plan.engine, "place": place, "cpus": [], "env": _counts(plan.env), "policy": None}
        return
    native = find_spec("numalaunch_native")
    for index, rank in enumerate(plan.ranks):
        # Whole cores: a worker's threads float, and the siblings are of no use to another worker.
        cpus = cpus_of(core for core in plan.cores if not rank.cpus.isdisjoint(core.cpus))
        policy = _policy_of(rank, resolution)
        place = f"on CPUs {cpus.brief()}" + (f", memory on node {rank.nodes}" if policy else "")
        yield {
            "name": f"{plan.engine} rank {index}",
            "place": "" if job.options.quiet else place,
            "cpus": list(cpus),
            "env": _counts(job.engine.thread_variables(rank, plan.placement, resolution.machine, job.options)),
            "policy": policy,
            "library": native and native.origin and os.path.dirname(os.path.dirname(native.origin)),
        }


def _counts(variables: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value}


def _policy_of(rank: Rank, resolution: Resolution) -> tuple[str, list[int]] | None:
    """By default a worker's node is only preferred, since a strict policy would kill an app that outgrows it."""
    options, memory = resolution.job.options, resolution.plan.memory
    if memory.policy == "none" or memory.nodes == rank.nodes:
        return None
    if options.mem_policy != "auto" or options.mem_nodes:
        return memory.policy, list(rank.nodes)
    return ("preferred", list(rank.nodes)) if len(rank.nodes) == 1 else None
