"""Tell people what `repin` did, or would do."""

from collections import Counter
from collections.abc import Iterator

from ..model.phrases import plural
from ..render.terminal import page, paragraph, styled, table
from .check import gaps_in
from .findings import CODES
from .formatting import cpus_named, nodes_named, plan_line, size
from .moves import PageMove, Status
from .observation import Thread
from .repin import Outcome


def as_text(outcome: Outcome, *, colour: bool = False) -> str:
    """Return the plan, the moves, what could not be repaired, and the verdict."""
    server = outcome.server
    title = styled(f"server {server.pid} ({server.name}): may use {cpus_named(server.machine.allowed)}", "bold", colour)
    notes = [*outcome.moves.limits, *(gap.message for gap in gaps_in(server, CODES))]
    sections = [
        [title, paragraph(plan_line(outcome.plan))],
        list(_threads(outcome, colour)),
        [_describe_migration(move, moved) for move, moved in outcome.migrated],
        [paragraph(f"note: {note}") for note in notes],
        [styled(paragraph(f"warning: {failure}"), "yellow", colour) for failure in outcome.failures],
        [verdict(outcome)],
    ]
    return page(sections)


def _threads(outcome: Outcome, colour: bool) -> Iterator[str]:
    server = outcome.server
    if server.active:
        header = ("process", "thread", "name", "ran", "CPUs before", "CPUs after")
        yield from table(header, [_row(outcome, thread) for thread in server.active], colour, "  ")
    listed = {thread.tid for thread in server.active}
    sleeping = Counter(mask for tid, mask in outcome.masks.items() if tid not in listed)
    for mask, count in sleeping.items():
        yield f"  {plural(count, 'sleeping thread')} to {cpus_named(mask)}"


def _row(outcome: Outcome, thread: Thread) -> tuple[str, ...]:
    before = thread.mask.brief()
    if len(thread.mask) > 1:
        before += f" (on {thread.cpu})"
    after = outcome.masks[thread.tid].brief() if thread.tid in outcome.masks else "unchanged"
    return str(thread.pid), str(thread.tid), thread.name, f"{thread.run:.0%}", before, after


def _describe_migration(move: PageMove, moved: int) -> str:
    route = f"from {nodes_named(move.source)} to {nodes_named(move.target)}"
    return f"process {move.process.pid} ({move.process.name}): {size(moved)} of pages {route}"


def verdict(outcome: Outcome) -> str:
    """Say in one line what changed."""
    moved = []
    if outcome.masks:
        moved.append(plural(len(outcome.masks), "thread"))
    if outcome.migrated:
        moved.append(f"{size(sum(count for _, count in outcome.migrated))} of pages")
    done = []
    if moved:
        verb = "would move" if outcome.dry_run else "moved"
        done.append(f"{verb} {' and '.join(moved)}")
    if outcome.recorded:
        verb = "would record" if outcome.dry_run else "recorded"
        done.append(f"{verb} the new plan")
    if done:
        prefix = "dry run: " if outcome.dry_run else ""
        return prefix + "; ".join(done)
    if outcome.failures or outcome.moves.status is Status.TOO_FEW_CPUS:
        return "nothing was changed"
    return "nothing to change"
