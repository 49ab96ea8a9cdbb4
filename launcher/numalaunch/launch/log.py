"""What a launch says on stderr: only what holds."""

from __future__ import annotations

from .process import say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..model.plan import Plan
    from ..resolve.planning import Job
    from ..resolve.resolution import Resolution

# The info notes that tell of something which the launch does, or leaves for later.
_WORTH_SAYING = (
    "opaque-command",
    "cache-size",
    "worker-binding",
    "own-weights",
    "in-process",
    "remote-memory",
    "no-thread-knob",
    "workers-unknown",
)


def report(plan: Plan, resolution: Resolution) -> None:
    """A line for each rank and each warning, or the whole plan under --verbose."""
    options = resolution.job.options
    if options.verbose:
        from ..render.explain import explain

        say(explain(plan, resolution.machine))
        return
    lines = [] if options.quiet else list(_rank_lines(plan, resolution.job))
    for note in plan.notes:
        if note.level == "warning":
            lines.append(f"warning: {note.message} [{note.code}]")
        elif options.quiet or note.code not in _WORTH_SAYING:
            continue
        elif note.code == "opaque-command" and lines:
            lines[-1] += f" ({note.message})"
        else:
            lines.append(note.message if note.code == "opaque-command" else f"{note.message} [{note.code}]")
    if lines:
        say("\n".join(f"numalaunch: {line}" for line in lines))


def _rank_lines(plan: Plan, job: Job) -> Iterator[str]:
    for index, rank in enumerate(plan.ranks):
        if plan.enforced_by == "engine":
            parts = [f"on CPUs {rank.cpus.brief()}"]
            parts += [
                f"{name} {cpus.brief()}" for name, cpus in (("store", rank.store), ("reserved", rank.reserved)) if cpus
            ]
        else:
            parts = [f"{'within' if plan.enforced_by == 'mask' else 'not pinned, on'} CPUs {plan.affinity.brief()}"]
        if job.engine and (threads := job.engine.describe_threads(plan, rank, job.workload)):
            parts[0] = f"{threads} {parts[0]}"
        if rank.device:
            parts.append(f"near {rank.device}")
        if plan.memory.policy != "none" and plan.enforced_by == "engine" and job.engine and job.engine.pool_of(plan):
            parts.append(f"memory on node {rank.nodes}")
        elif plan.memory.policy != "none":
            parts.append(f"memory {plan.memory}")
        yield f"{plan.engine} rank {index}: {', '.join(parts)}"
