"""Made-up samples of servers on made-up machines, for the parts that decide."""

import itertools
from dataclasses import replace

from numalaunch.launch.run import record_of
from numalaunch.live.observation import Pages, Process, Server, Thread
from numalaunch.model.cpuset import CpuSet
from numalaunch.system.probe import probe
from support.machines import ids
from support.planning import resolved

MIB = 1 << 20
# An unknown program that gets counts, and so a launch record, even where it has no limit.
COUNTED = "--engine generic app"
_TIDS = itertools.count(1000)


def threads(mask, count=1, run=1.0, wait=0.0, on=None):
    """Threads under one mask, spread over its CPUs unless `on` names one."""
    cpus = itertools.cycle(ids(mask) if on is None else [on])
    return [Thread(0, next(_TIDS), "python", ids(mask), next(cpus), run, wait) for _ in range(count)]


def pinned(cpus, **times):
    return [thread for cpu in ids(cpus) for thread in threads(str(cpu), **times)]


def stack(mask, count, **where):
    run = len(ids(mask)) / count if not where else 1 / count
    return threads(mask, count, run, 1 - run, **where)


def asleep(mask, count=1):
    return threads(mask, count, run=0.0)


def process(*groups, name="python", mib=None, **fields):
    members = [thread for group in groups for thread in group]
    pid = members[0].tid
    fields.setdefault("pages", Pages({node: size * MIB for node, size in (mib or {}).items()}))
    return Process(pid, name, tuple(replace(thread, pid=pid) for thread in members), **fields)


def worker(*groups, **fields):
    return process(*groups, name="VLLM::Worker", **fields)


def record(shape, line, env=None):
    """What launching `numalaunch LINE` on that machine would record."""
    found = resolved(shape, line, env)
    assert not found.job.workload.is_untouched, "this launch would leave no record"
    return record_of(found.plan, found)._replace(pid=1)


def server(shape, *processes, launch=None, neighbours="", **fields):
    """Every CPU is idle but those that the processes or the neighbours are on."""
    used = ids(neighbours) | {t.cpu for each in processes for t in each.threads if t.run > 0.1}
    return Server(
        processes[0].pid,
        processes,
        probe(shape.reader()),
        launch,
        idle={cpu: float(cpu not in used) for cpu in shape.online},
        memory_nodes=CpuSet(node for node in shape.nodes if shape.gib.get(node, 64)),
        **fields,
    )
