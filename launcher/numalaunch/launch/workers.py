"""Work out the shares of a running pool's workers. This runs in a short-lived child of the process that asks."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from ..command.hooks import without_hooks
from ..engines.pools import Pool
from ..model.machine import cpus_of
from ..model.options import Given
from ..model.plan import Rank
from ..resolve.nesting import find_outer_launch
from ..resolve.resolution import Resolution, resolve
from ..resolve.subject import read_subject
from ..system import launch_record
from ..system.reader import LiveReader
from .run import record_of
from .watcher import start_watcher


class Master(NamedTuple):
    """A pool's master, as it names itself. The parent of this process may be init by now, and so proves nothing."""

    pid: int
    started: int


def shares_for_master(pool: str, count: int, master: Master, env: Mapping[str, str]) -> dict[str, Any]:
    """Return the share of each worker and the counts for an app that the master preloads, and keep the record true."""
    resolution = _plan_pool(pool, count, env)
    with suppress(OSError, launch_record.DamagedRecord):
        _record(master, resolution, env)
    return {"env": _counts(resolution.plan.env), "shares": list(_shares(resolution))}


def _plan_pool(pool: str, count: int, env: Mapping[str, str]) -> Resolution:
    """Plan for the CPUs that the pool has now, with the options of its launch. A running pool is never refused."""
    texts = {"engine": pool, "strict": "false", "allocator": "default"}  # its launch has chosen the allocator
    outer = find_outer_launch(env).outer
    if outer and outer.options.get("pin") == "never":  # the launch may have read that from the pool's own files
        texts["pin"] = "never"
    subject = read_subject({name: Given(text, pool) for name, text in texts.items()}, (), env, live=True)
    planned = len(outer.plan.ranks) if outer else subject.options.ranks
    options = subject.options._replace(ranks=count or planned)
    return resolve(subject._replace(options=options), LiveReader())


def _record(master: Master, resolution: Resolution, env: Mapping[str, str]) -> None:
    """Record a number of workers that the launch did not know, or a master that has left its launch as a daemon."""
    plan = resolution.plan
    record = launch_record.find(master.pid, own=True)
    if not launch_record.is_running(*master):
        return
    if not record or record.plan.engine != plan.engine:
        _record_daemon(master, resolution, env)
    elif len(record.plan.ranks) != len(plan.ranks):
        launch_record.update(record._replace(plan=plan, workload=resolution.job.workload))


def _record_daemon(master: Master, resolution: Resolution, env: Mapping[str, str]) -> None:
    """Give a master a record and a watcher of its own. The options in it are its launch's, and not this call's."""
    record = record_of(resolution.plan, resolution)._replace(pid=master.pid, flags=())
    if outer := resolution.job.before.outer:
        record = record._replace(options=outer.options, flags=outer.flags)
    launch_record.write(record, master.started)
    options = resolution.job.options
    if options.watch != "never" and launch_record.is_running(*master):
        start_watcher(master.pid, without_hooks(env), options)


def _shares(resolution: Resolution) -> Iterator[dict[str, Any]]:
    """Yield what `take` in the hook applies. Workers that get no CPUs of their own all get the same share."""
    plan = resolution.plan
    engine = resolution.job.engine
    if plan.enforced_by == "none" or len(plan.ranks) < 2 or not isinstance(engine, Pool):
        yield _common_share(resolution)
        return
    options = resolution.job.options
    for index, rank in enumerate(plan.ranks):
        # Whole cores: a worker's threads float, and the siblings are of no use to another worker.
        cpus = cpus_of(core for core in plan.cores if not rank.cpus.isdisjoint(core.cpus))
        policy = _policy_of(rank, resolution)
        place = f"on CPUs {cpus.brief()}"
        if policy:
            place += f", memory on node {rank.nodes}"
        yield {
            "name": f"{plan.engine} rank {index}",
            "place": "" if options.quiet else place,
            "cpus": list(cpus),
            "env": _counts(engine.thread_variables(rank, plan.placement, resolution.machine, options)),
            "policy": policy,
            "library": _native_folder(),
        }


def _common_share(resolution: Resolution) -> dict[str, Any]:
    """Return the share of a worker that is not pinned. It is logged only if the launch planned for another number."""
    plan = resolution.plan
    outer = resolution.job.before.outer
    is_news = outer and len(outer.plan.ranks) != len(plan.ranks)
    place = ""
    if is_news and not resolution.job.options.quiet:
        place = f"not pinned, on CPUs {plan.affinity.brief()}"
    return {"name": plan.engine, "place": place, "cpus": [], "env": _counts(plan.env), "policy": None}


def _native_folder() -> str | None:
    """Return the folder from which a worker can import the libnuma shim."""
    native = find_spec("numalaunch_native")
    if not native or not native.origin:
        return None
    return os.path.dirname(os.path.dirname(native.origin))


def _counts(variables: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value}


def _policy_of(rank: Rank, resolution: Resolution) -> tuple[str, list[int]] | None:
    """Return a worker's memory policy. By default it is not strict, which would kill an app that outgrows its node."""
    options = resolution.job.options
    memory = resolution.plan.memory
    if memory.policy != "none" and memory.nodes == rank.nodes:  # it inherits that from the master
        return None
    is_asked_for = options.mem_policy != "auto" or options.mem_nodes
    if is_asked_for:
        return None if memory.policy == "none" else (memory.policy, list(rank.nodes))
    has_a_choice = len(resolution.machine.usable_nodes) > 1 and not resolution.job.workload.accelerated
    if has_a_choice and len(rank.nodes) == 1:
        return "preferred", list(rank.nodes)
    return None
