"""A plan, or those of all replicas of a host, for people and as JSON."""

import shlex
from collections.abc import Iterable, Sequence

from ..model.codec import SCHEMA, plan_document
from ..model.cpuset import CpuSet
from ..model.machine import Core, Machine
from ..model.notes import Note
from ..model.phrases import plural
from ..model.plan import Plan, Rank
from ..model.redact import redact_command
from .terminal import IDLE, Mark, draw_map, page, paragraph, rank_mark, styled, table

_RESERVED = Mark("+", "yellow")
_STORE = Mark("=", "red")
_OTHER_REPLICA = Mark("-", "dim")
_SHARED = Mark("~", "cyan")
_ENFORCEMENT = {"engine": "each rank pinned", "mask": "held by the process mask", "none": "not pinned"}


def as_document(plan: Plan) -> dict[str, object]:
    """Return what `plan --json` prints."""
    return {
        **plan_document(plan),
        "command": redact_command(plan.command),
        "command_changed": plan.command != plan.typed_command,
        "files": list(plan.files),
        "notes": [note.as_document() for note in plan.notes],
    }


def explain(plan: Plan, machine: Machine, *, colour: bool = False) -> str:
    """Return what `plan` prints."""
    index, count = plan.replica
    replica = f"replica {index}/{count}, " if count > 1 else ""
    sections = [
        [styled(f"{plan.engine}: {replica}{_describe_ranks(plan)}", "bold", colour)],
        _core_map(plan, machine, list(enumerate(plan.ranks)), "rank", colour),
        _rank_table([plan], colour),
        [f"process  CPUs {plan.affinity.brief()}", f"memory   {plan.memory}"],
        _limit_table(plan, colour),
        [_assignment(name, value) for name, value in plan.env.items()],
        _command(plan),
        _note_lines(plan.notes, colour),
    ]
    return page(sections)


def replicas_document(plans: Sequence[Plan], notes: Sequence[Note]) -> dict[str, object]:
    """Return what `plan --replicas N --json` prints."""
    return {
        "schema": SCHEMA,
        "replicas": list(map(as_document, plans)),
        "notes": [note.as_document() for note in notes],
    }


def explain_replicas(plans: Sequence[Plan], machine: Machine, notes: Sequence[Note], *, colour: bool = False) -> str:
    """Return what `plan --replicas N` prints."""
    first = plans[0]
    numbered = [(plan.replica[0], rank) for plan in plans for rank in plan.ranks]
    plans_notes = [note for plan in plans for note in plan.notes]
    distinct_notes = {note.message: note for note in (*notes, *plans_notes)}
    joint = " of" if first.ranks else ","
    heading = f"{first.engine}: {plural(len(plans), 'replica')}{joint} {_describe_ranks(first)}"
    sections = [
        [styled(heading, "bold", colour)],
        _core_map(first, machine, numbered, "replica", colour),
        _rank_table(plans, colour),
        _limit_table(first, colour),
        [f"Start replica I, from 0, with: numalaunch --replica I/{len(plans)} -- COMMAND"],
        _note_lines(distinct_notes.values(), colour),
    ]
    return page(sections)


def shell_word(word: str) -> str:
    """Quote a word for a shell. Control characters and stray bytes are spelt out, so they cannot act on a terminal."""
    if word.isprintable():
        return shlex.quote(word)
    # The leading " makes repr use single quotes, and so escape those in the word. It is cut off again with the b'.
    spelt = repr(b'"' + word.encode(errors="surrogateescape"))[3:-1]
    return f"$'{spelt}'"


def _assignment(name: str, value: str | None) -> str:
    if value is None:
        return f"unset {name}"
    return f"{name}={shell_word(value)}"


def _describe_ranks(plan: Plan) -> str:
    if not plan.ranks:
        return "left as it is"
    forecast = " (a forecast)" if plan.forecast else ""
    return f"{plural(len(plan.ranks), 'rank')}, {_ENFORCEMENT[plan.enforced_by]}{forecast}"


def _core_map(plan: Plan, machine: Machine, numbered: Sequence[tuple[int, Rank]], noun: str, colour: bool) -> list[str]:
    """Return the plan's cores, with each of these ranks drawn as its number, which counts a `noun`."""
    marks = {cpu: _OTHER_REPLICA for rank in plan.shares for cpu in (*rank.cpus, *rank.store, *rank.reserved)}
    for index, rank in numbered:
        marks |= dict.fromkeys(rank.reserved, _RESERVED)
        marks |= dict.fromkeys(rank.store, _STORE)
        marks |= dict.fromkeys(rank.cpus, rank_mark(index))

    def mark_of(core: Core) -> Mark:
        if not plan.pinned:
            return _SHARED
        return next((marks[cpu] for cpu in core.cpus if cpu in marks), IDLE)

    has_others = any(index > 0 for index, _ in numbered)
    legend = [
        (rank_mark(0), f"{noun} 0, and so on" if has_others else f"{noun} 0"),
        (_STORE, "store"),
        (_RESERVED, "reserved"),
        (_OTHER_REPLICA, "another replica"),
        (IDLE, "idle"),
        (_SHARED, "shared"),
    ]
    return draw_map(machine.nodes, plan.cores, mark_of, legend, colour=colour)


def _rank_table(plans: Sequence[Plan], colour: bool) -> list[str]:
    """Return a row for each rank, without empty columns. A sole replica's number and policy stand elsewhere."""
    rows = [_rank_row(plan, index) for plan in plans for index in range(len(plan.ranks))]
    if not rows:
        return []
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    if len(plans) == 1:
        header = [column for column in header if column not in ("replica", "memory")]
    return table(header, [[row[column] for column in header] for row in rows], colour)


def _rank_row(plan: Plan, index: int) -> dict[str, str]:
    rank = plan.ranks[index]
    return {
        "replica": str(plan.replica[0]),
        "rank": str(index),
        "threads": str(rank.threads),
        "computes on": rank.cpus.brief(),
        "store": rank.store.brief(),
        "reserved": rank.reserved.brief(),
        "nodes": rank.nodes.brief(),
        "memory": str(plan.memory),
        "device": rank.device,
    }


def _limit_table(plan: Plan, colour: bool) -> list[str]:
    limits = [(limit.name, _brief(limit.value), limit.source) for limit in plan.limits]
    return table(("limit", "value", "from"), limits, colour)


def _brief(value: str) -> str:
    try:
        return CpuSet.parse(value).brief()
    except ValueError:
        return value.strip()


def _command(plan: Plan) -> list[str]:
    started = _command_line(plan.command)
    if plan.command != plan.typed_command:
        written = [f"writes {shell_word(path)}" for path in plan.files]
        return [f"typed  {_command_line(plan.typed_command)}", f"exec   {started}", *written]
    return [f"exec {started}"] if started else []


def _command_line(words: Sequence[str]) -> str:
    return " ".join(map(shell_word, redact_command(words)))


def _note_lines(notes: Iterable[Note], colour: bool) -> list[str]:
    lines = []
    for note in sorted(notes, key=lambda note: note.level == "warning"):
        text = paragraph(f"{note.level}: {note.message} [{note.code}]")
        lines.append(styled(text, "yellow" if note.level == "warning" else "dim", colour))
    return lines
