"""The phrases and text layout that check and repin share."""

from ..model.cpuset import CpuSet, union
from ..model.phrases import GIB, gibibytes, plural
from ..model.plan import Plan
from .observation import store_of


def cpus_named(cpus: CpuSet) -> str:
    return f"{'CPU' if len(cpus) == 1 else 'CPUs'} {cpus.brief()}"


def nodes_named(nodes: CpuSet) -> str:
    return f"{'node' if len(nodes) == 1 else 'nodes'} {nodes}"


def size(count: int) -> str:
    """Write a number of bytes in the largest unit that it fills."""
    if count >= GIB:
        return gibibytes(count)
    if count >= 1 << 20:
        return f"{count >> 20} MiB"
    return f"{count >> 10} KiB"


def plan_line(plan: Plan | None) -> str:
    """Describe a plan in one line."""
    if not plan:
        return "plan: none recorded"
    if not plan.ranks:
        return f"plan: {plan.engine}, left as it is"
    if not plan.pinned:
        return f"plan: {plan.engine}, not pinned"
    computing = cpus_named(union(rank.cpus for rank in plan.ranks))
    parts = [plan.engine, f"{plural(len(plan.ranks), 'rank')} on {computing}"]
    if plan.reserved:
        parts.append(f"reserved {plan.reserved.brief()}")
    if store := store_of(plan):
        parts.append(f"store {store.brief()}")
    if plan.memory.policy != "none":
        parts.append(f"memory {plan.memory}")
    return f"plan: {', '.join(parts)}"
