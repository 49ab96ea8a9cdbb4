"""Answer a pool's worker that asks for its share. This runs as a short-lived child of that worker."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numalaunch_native

from ..engines.pool import Pool
from ..model.cpuset import CpuSet
from ..model.machine import cpus_of
from ..model.options import Given
from ..model.plan import Plan, Rank
from ..resolve.resolution import Resolution, read_invocation, resolve
from ..system import launch_record
from ..system.reader import LiveReader, Reader
from ..system.tasks import children_by_parent, read_stat
from .process import say


def answer(question: str, engine: str, count: int, env: Mapping[str, str]) -> int:
    """Print the variables and the memory policy of a "worker", or only the "counts" for a master's preloaded app."""
    reader, asker = LiveReader(), os.getppid()
    resolution = _plan_pool(engine, count, env, reader)
    plan, job = resolution.plan, resolution.job
    variables, policy, rank = plan.env, None, plan.ranks[0]
    stat = read_stat(reader, asker)
    with _one_at_a_time(stat.parent if stat else asker):
        _record_new_count(asker, resolution)
        if question == "worker" and stat and plan.pinned and len(plan.ranks) > 1 and isinstance(job.engine, Pool):
            masks = [_mask_of(rank, plan) for rank in plan.ranks]
            index = longest_unclaimed(masks, _siblings(reader, asker, stat.parent))
            rank = plan.ranks[index]
            os.sched_setaffinity(asker, masks[index])
            variables = job.engine.thread_variables(rank, plan, resolution.machine, job.options)
            policy = _policy_of(rank, resolution)
    outer = resolution.before.outer
    if question == "worker" and outer and len(outer.plan.ranks) != len(plan.ranks) and not job.options.quiet:
        # What the launch said no longer holds, and the other workers may still have their old shares.
        share = f"thread variables at {rank.threads} on CPUs {CpuSet(os.sched_getaffinity(asker)).brief()}"
        say(f"numalaunch: {engine} worker {asker} of {len(plan.ranks)}: {share}")
    library = os.path.dirname(os.path.dirname(numalaunch_native.__file__))
    print(
        json.dumps(
            {"env": {name: value for name, value in variables.items() if value}, "policy": policy, "library": library}
        )
    )
    return 0


def longest_unclaimed(shares: Sequence[CpuSet], holders: Sequence[frozenset[int]]) -> int:
    """The share that no worker holds, or else the one whose latest holder is the oldest. `holders` are oldest first.

    So a replacement takes the dead worker's share, and the new workers of a reload take one share each.
    """
    latest = [max((age for age, mask in enumerate(holders) if mask <= share), default=-1) for share in shares]
    return latest.index(min(latest))


def _plan_pool(engine: str, count: int, env: Mapping[str, str], reader: Reader) -> Resolution:
    """For the CPUs that the pool has now, with the options of its launch. A running pool is never refused."""
    invocation = read_invocation({}, (), env, live=True)
    outer = invocation.before.outer
    if not count and outer and len(outer.plan.ranks) > 1:
        count = len(outer.plan.ranks)
    texts = {"engine": engine, "strict": "false", **({"ranks": str(count)} if count else {})}
    return resolve(replace(invocation, flags={name: Given(text, engine) for name, text in texts.items()}), reader)


def _record_new_count(asker: int, resolution: Resolution) -> None:
    """The launch could not know a count from a config file, nor one that a reload has changed."""
    plan = resolution.plan
    with contextlib.suppress(OSError, launch_record.DamagedRecord):
        record = launch_record.find(asker, own=True)
        if record and record.plan.engine == plan.engine and len(record.plan.ranks) != len(plan.ranks):
            launch_record.update(replace(record, plan=plan, workload=resolution.job.workload))


@contextlib.contextmanager
def _one_at_a_time(master: int) -> Iterator[None]:
    """The master's folder in /proc is a lock that needs no writable place."""
    descriptor = os.open(f"/proc/{master}", os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _siblings(reader: Reader, worker: int, master: int) -> list[frozenset[int]]:
    """The masks of the master's other live children, oldest first. Those that have no share have the master's."""
    found = []
    for pid in children_by_parent(reader).get(master, ()):
        stat, mask = read_stat(reader, pid), reader.mask(pid)
        if pid != worker and stat and stat.state != "Z" and mask:
            found.append((stat.started, pid, mask))
    return [mask for _, _, mask in sorted(found)]


def _mask_of(rank: Rank, plan: Plan) -> CpuSet:
    """Whole cores: a worker's threads float, and the siblings are of no use to another worker."""
    return cpus_of(core for core in plan.cores if not rank.cpus.isdisjoint(core.cpus))


def _policy_of(rank: Rank, resolution: Resolution) -> tuple[str, list[int]] | None:
    """By default its node is only preferred, since a strict policy would kill an app that outgrows it."""
    options, memory = resolution.job.options, resolution.plan.memory
    if memory.policy == "none" or memory.nodes == rank.nodes:
        return None
    if options.mem_policy != "auto" or options.mem_nodes:
        return memory.policy, list(rank.nodes)
    return ("preferred", list(rank.nodes)) if len(rank.nodes) == 1 else None
