"""What a repin did, or would do, for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ...model.phrases import plural
from ...render.terminal import paragraph, styled, table
from ..findings import CODES
from ..formatting import cpus_named, nodes_named, plan_line, size
from ..observation import Thread
from ..rules.judge import gaps_in
from .repin import Outcome


def as_text(outcome: Outcome, *, colour: bool = False) -> str:
    server = outcome.server
    title = styled(f"server {server.pid} ({server.name}): may use {cpus_named(server.machine.allowed)}", "bold", colour)
    notes = [*outcome.moves.limits, *(gap.message for gap in gaps_in(server, CODES))]
    sections = [
        [title, paragraph(plan_line(outcome.plan))],
        list(_threads(outcome, colour)),
        list(_pages(outcome)),
        [paragraph(f"note: {note}") for note in notes],
        [styled(paragraph(f"warning: {failure}"), "yellow", colour) for failure in outcome.failures],
        [verdict(outcome)],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _threads(outcome: Outcome, colour: bool) -> Iterator[str]:
    server = outcome.server
    if server.active:
        header = ("process", "thread", "name", "ran", "CPUs before", "CPUs after")
        yield from table(header, [_row(outcome, thread) for thread in server.active], colour, "  ")
    listed = {thread.tid for thread in server.active}
    for mask, count in Counter(mask for tid, mask in outcome.masks.items() if tid not in listed).items():
        yield f"  {plural(count, 'sleeping thread')} to {cpus_named(mask)}"


def _row(outcome: Outcome, thread: Thread) -> tuple[str, ...]:
    before = thread.mask.brief() + (f" (on {thread.cpu})" if len(thread.mask) > 1 else "")
    after = outcome.masks[thread.tid].brief() if thread.tid in outcome.masks else "unchanged"
    return str(thread.pid), str(thread.tid), thread.name, f"{thread.run:.0%}", before, after


def _pages(outcome: Outcome) -> Iterator[str]:
    for move, moved in outcome.migrated:
        yield (
            f"process {move.process.pid} ({move.process.name}): {size(moved)} of pages from"
            f" {nodes_named(move.source)} to {nodes_named(move.target)}"
        )


def verdict(outcome: Outcome) -> str:
    moved = []
    if outcome.masks:
        moved.append(plural(len(outcome.masks), "thread"))
    if outcome.migrated:
        moved.append(f"{size(sum(count for _, count in outcome.migrated))} of pages")
    move, record = ("would move", "would record") if outcome.dry_run else ("moved", "recorded")
    done = [f"{move} {' and '.join(moved)}"] if moved else []
    if outcome.recorded:
        done.append(f"{record} the new plan")
    if not done:
        return "nothing was changed" if outcome.failures else "nothing to change"
    return ("dry run: " if outcome.dry_run else "") + "; ".join(done)
