"""The plans of all replicas of a host, for people and as JSON."""

from __future__ import annotations

from collections.abc import Sequence

from ..model.codec import SCHEMA
from ..model.machine import Machine
from ..model.phrases import plural
from ..model.plan import Note, Plan
from .explain import as_document, core_map, describe_ranks, limit_table, note_lines, rank_table
from .terminal import page, styled


def replicas_document(plans: Sequence[Plan], notes: Sequence[Note]) -> dict[str, object]:
    """What `plan --replicas N --json` prints."""
    return {
        "schema": SCHEMA,
        "replicas": list(map(as_document, plans)),
        "notes": [note.as_document() for note in notes],
    }


def explain_replicas(plans: Sequence[Plan], machine: Machine, notes: Sequence[Note], *, colour: bool = False) -> str:
    """What `plan --replicas N` prints."""
    first = plans[0]
    numbered = [(plan.replica[0], rank) for plan in plans for rank in plan.ranks]
    all_notes = {note.message: note for note in (*notes, *(note for plan in plans for note in plan.notes))}
    heading = f"{first.engine}: {plural(len(plans), 'replica')}{' of' if first.ranks else ','} {describe_ranks(first)}"
    sections = [
        [styled(heading, "bold", colour)],
        core_map(first, machine, numbered, "replica", colour),
        rank_table(plans, colour),
        limit_table(first, colour),
        [f"Start replica I, from 0, with: numalaunch --replica I/{len(plans)} -- COMMAND"],
        note_lines(all_notes.values(), colour),
    ]
    return page(sections)
