"""What a launch says on stderr: only what holds."""

from collections.abc import Iterator

from ..engines.pools import Pool
from ..model.machine import Machine
from ..model.plan import AppliedPlan, Plan, Rank
from ..resolve.planning import Job
from ..resolve.resolution import Resolution
from .process import say

_MOST_EQUAL_LINES = 8


def report(plan: AppliedPlan, resolution: Resolution, *, only_warnings: bool = False) -> None:
    """Print a line for each rank and each warning, or the whole plan under --verbose."""
    options = resolution.job.options
    if options.verbose:
        from ..render.explain import explain  # other launches do not pay for loading it

        say(explain(plan, resolution.machine))
        return
    is_quiet = options.quiet or only_warnings
    lines = [] if is_quiet else _merged(list(_rank_lines(plan, resolution.job, resolution.machine)), plan)
    for note in plan.notes:
        if note.level == "warning":
            lines.append(f"warning: {note.message} [{note.code}]")
        elif is_quiet or note.logged == "never":
            continue
        elif note.logged == "line":
            lines.append(f"{note.message} [{note.code}]")
        elif lines:
            lines[-1] += f" ({note.message})"
        else:
            lines.append(note.message)
    if lines:
        say("\n".join(f"numalaunch: {line}" for line in lines))


def _merged(lines: list[str], plan: Plan) -> list[str]:
    """Return one line in place of many that say the same, as for celery's process on each CPU of a large host."""
    places = {line.partition(": ")[2] for line in lines}
    if len(lines) <= _MOST_EQUAL_LINES or len(places) > 1:
        return lines
    return [f"{plan.engine} ranks 0-{len(lines) - 1}: {places.pop()}"]


def _rank_lines(plan: Plan, job: Job, machine: Machine) -> Iterator[str]:
    """Yield a line for each rank, or one for a whole pool."""
    if isinstance(job.engine, Pool) and plan.enforced_by == "engine":
        # Only a worker can tell that its share holds, since a wrapper may yet hide the pool from the hook.
        workers = f"{len(plan.ranks)} workers within CPUs {plan.affinity.brief()}"
        yield f"{plan.engine}: {workers}; each that gets a share logs it"
        return
    for index, rank in enumerate(plan.ranks):
        parts = _where(rank, plan, machine)
        if job.engine and (threads := job.engine.describe_threads(plan, rank, job.workload)):
            parts[0] = f"{threads} {parts[0]}"
        if rank.device:
            parts.append(f"near {rank.device}")
        if plan.memory.policy != "none":
            parts.append(f"memory {plan.memory}")
        yield f"{plan.engine} rank {index}: {', '.join(parts)}"


def _where(rank: Rank, plan: Plan, machine: Machine) -> list[str]:
    """Say on which CPUs a rank is held. Only an engine holds it to its own, and a mask merely bounds it."""
    if plan.enforced_by == "engine":
        set_aside = {"store": rank.store, "reserved": rank.reserved}
        return [f"on CPUs {rank.cpus.brief()}", *(f"{name} {cpus.brief()}" for name, cpus in set_aside.items() if cpus)]
    if machine.ignores_masks:
        return ["not pinned"]
    if plan.enforced_by == "mask":
        return [f"within CPUs {plan.affinity.brief()}"]
    return [f"not pinned, on CPUs {plan.affinity.brief()}"]
