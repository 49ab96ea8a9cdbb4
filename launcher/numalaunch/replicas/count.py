"""How many replicas to run: the number that was asked for, or the rule behind `auto`."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Literal

from ..config.settings import read_options
from ..engines.registry import ENGINE_OPTION
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..model.notes import Note, info
from ..model.options import Given
from ..model.parsers import name_of
from ..model.phrases import gibibytes, plural
from ..model.plan import Plan
from ..resolve.planning import Job, make_plan
from .values import MOST_REPLICAS, replica_count

Count = int | Literal["auto"]


def count_or_auto(text: str) -> Count:
    try:
        return "auto" if name_of(text) == "auto" else replica_count(text)
    except ValueError as error:
        raise ValueError(f"{error}, or auto") from None


def read_flags_and_replicas(
    flags: Mapping[str, Given], env: Mapping[str, str], typed: Count | None
) -> tuple[dict[str, Given], Count]:
    """Return the launch options of every source, and the count: that of --replicas, else the settings file's."""
    options, _ = read_options(flags, env, ENGINE_OPTION)
    if typed:
        return options.as_flags(), typed
    if options.stored_replicas:
        return options.as_flags(), options.stored_replicas.parse(count_or_auto)
    raise LaunchError("no replica count was given; write --replicas N or --replicas auto")


def automatic_count(machine: Machine, job: Job, devices_to_grant: int = 0) -> tuple[int, Note]:
    """Return the count that gives a rank to each node, or to each device that can be granted, and a note on why.

    The count is lower where the ranks would not fit in memory.
    """
    ranks = job.workload.ranks
    if not ranks:
        return _chosen(1, "the command's ranks are not known")
    if own_list := job.workload.binding.own_list:
        return _chosen(1, f"every replica would follow the list in {own_list.given.source}")
    if job.workload.accelerated:
        if not devices_to_grant:
            return _chosen(1, "every replica would use the same devices")
        reason = f"there {_are(devices_to_grant, 'device')}, and a replica has {plural(ranks, 'rank')}"
        return _chosen(max(1, devices_to_grant // ranks), reason)
    alone = make_plan(machine, _one_of(job, 1))
    if not alone.pinned:
        return _chosen(1, "nothing is pinned here")
    return _count_for_nodes(machine, job, _nodes_to_fill(machine, alone))


def _nodes_to_fill(machine: Machine, alone: Plan) -> int:
    """Count the nodes that can carry a rank. One without memory, or with a small corner of the cpuset, cannot."""
    cores_by_node = Counter(core.node for core in alone.cores)
    enough = max(cores_by_node.values(), default=0) / 2
    return sum(node in machine.usable_nodes and cores >= enough for node, cores in cores_by_node.items())


def _count_for_nodes(machine: Machine, job: Job, nodes: int) -> tuple[int, Note]:
    ranks = job.workload.ranks
    most = min(MOST_REPLICAS, max(1, nodes // ranks))
    count = most
    while count > 1 and not _fits(machine, _one_of(job, count)):
        count -= 1

    reason = f"there {_are(nodes or 1, 'node')} to fill, and a replica has {plural(ranks, 'rank')}"
    if count < most:
        reason += f", but {count + 1} replicas do not fit"
    if need := _bytes_of_a_rank(job):
        reason += f"; each rank needs at least {gibibytes(need)}"
    if most > 1 and not job.workload.memory.weight_bytes:
        reason += "; the model's size is not known"
    return _chosen(count, reason)


def _fits(machine: Machine, job: Job) -> bool:
    """Return whether each rank gets its own cores, and room on its nodes. Sizes count, not what is free just now."""
    try:
        plan = make_plan(machine, job)
    except LaunchError:
        return False
    need = _bytes_of_a_rank(job)
    exceeds_limit = machine.memory_limit and len(plan.shares) * need > machine.memory_limit
    if exceeds_limit or not plan.pinned:
        return False
    taken: dict[int, float] = defaultdict(float)
    for rank in plan.shares:
        for node in rank.nodes:
            taken[node] += need / len(rank.nodes)
    return all(size <= (machine.nodes[node].total or size) for node, size in taken.items())


def _bytes_of_a_rank(job: Job) -> int:
    return job.workload.memory.weight_bytes + job.workload.cache.size


def _one_of(job: Job, count: int) -> Job:
    return job._replace(options=job.options.overridden_by({"replica": Given(f"0/{count}", "--replicas")}))


def _are(count: int, noun: str) -> str:
    return f"{'is' if count == 1 else 'are'} {plural(count, noun)}"


def _chosen(count: int, reason: str) -> tuple[int, Note]:
    return count, info("replica-count", f"auto chose {plural(count, 'replica')}: {reason}")
