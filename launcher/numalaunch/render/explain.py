"""A plan, or those of all replicas of a host, for people and as JSON."""

import shlex
from collections.abc import Iterable, Sequence

from ..model.codec import SCHEMA, plan_document
from ..model.cpuset import CpuSet
from ..model.machine import Core, Machine
from ..model.phrases import plural
from ..model.plan import Note, Plan, Rank
from ..model.redact import redact_command
from .terminal import IDLE, Mark, draw_map, page, paragraph, rank_mark, styled, table

_RESERVED, _STORE = Mark("+", "yellow"), Mark("=", "red")
_OTHER_REPLICA, _SHARED = Mark("-", "dim"), Mark("~", "cyan")
_ENFORCEMENT = {"engine": "each rank pinned", "mask": "held by the process mask", "none": "not pinned"}


def as_document(plan: Plan) -> dict[str, object]:
    """What `plan --json` prints."""
    return {
        **plan_document(plan),
        "command": redact_command(plan.command),
        "command_changed": plan.command != plan.typed_command,
        "files": list(plan.files),
        "notes": [note.as_document() for note in plan.notes],
    }


def explain(plan: Plan, machine: Machine, *, colour: bool = False) -> str:
    """What `plan` prints."""
    replica = f"replica {plan.replica[0]}/{plan.replica[1]}, " if plan.replica[1] > 1 else ""
    sections = [
        [styled(f"{plan.engine}: {replica}{_describe_ranks(plan)}", "bold", colour)],
        _core_map(plan, machine, list(enumerate(plan.ranks)), "rank", colour),
        _rank_table([plan], colour),
        [f"process  CPUs {plan.affinity.brief()}", f"memory   {plan.memory}"],
        _limit_table(plan, colour),
        [f"unset {name}" if value is None else f"{name}={shell_word(value)}" for name, value in plan.env.items()],
        _command(plan),
        _note_lines(plan.notes, colour),
    ]
    return page(sections)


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
    heading = f"{first.engine}: {plural(len(plans), 'replica')}{' of' if first.ranks else ','} {_describe_ranks(first)}"
    sections = [
        [styled(heading, "bold", colour)],
        _core_map(first, machine, numbered, "replica", colour),
        _rank_table(plans, colour),
        _limit_table(first, colour),
        [f"Start replica I, from 0, with: numalaunch --replica I/{len(plans)} -- COMMAND"],
        _note_lines(all_notes.values(), colour),
    ]
    return page(sections)


def shell_word(word: str) -> str:
    """Quoted for a shell, with control characters and stray bytes spelt out so that they cannot act on a terminal."""
    if word.isprintable():
        return shlex.quote(word)
    spelt = repr(b'"' + word.encode(errors="surrogateescape"))[3:-1]
    return f"$'{spelt}'"


def _describe_ranks(plan: Plan) -> str:
    if not plan.ranks:
        return "left as it is"
    forecast = " (a forecast)" if plan.forecast else ""
    return f"{plural(len(plan.ranks), 'rank')}, {_ENFORCEMENT[plan.enforced_by]}{forecast}"


def _core_map(plan: Plan, machine: Machine, numbered: Sequence[tuple[int, Rank]], noun: str, colour: bool) -> list[str]:
    """The plan's cores, with each of these ranks drawn as its number, which counts a `noun`."""
    marks = {cpu: _OTHER_REPLICA for rank in plan.shares for cpu in (*rank.cpus, *rank.store, *rank.reserved)}
    for index, rank in numbered:
        for cpus, mark in ((rank.reserved, _RESERVED), (rank.store, _STORE), (rank.cpus, rank_mark(index))):
            marks.update(dict.fromkeys(cpus, mark))

    def mark_of(core: Core) -> Mark:
        return next((marks[cpu] for cpu in core.cpus if cpu in marks), IDLE) if plan.pinned else _SHARED

    legend = [
        (rank_mark(0), f"{noun} 0, and so on" if any(index for index, _ in numbered) else f"{noun} 0"),
        (_STORE, "store"),
        (_RESERVED, "reserved"),
        (_OTHER_REPLICA, "another replica"),
        (IDLE, "idle"),
        (_SHARED, "shared"),
    ]
    return draw_map(machine.nodes, plan.cores, mark_of, legend, colour=colour)


def _rank_table(plans: Sequence[Plan], colour: bool) -> list[str]:
    """A row for each rank, without empty columns. A sole replica's number and policy stand elsewhere."""
    several = len(plans) > 1
    rows = [
        (
            str(plan.replica[0]) if several else "",
            str(index),
            str(rank.threads),
            *map(CpuSet.brief, (rank.cpus, rank.store, rank.reserved, rank.nodes)),
            str(plan.memory) if several else "",
            rank.device,
        )
        for plan in plans
        for index, rank in enumerate(plan.ranks)
    ]
    header = ("replica", "rank", "threads", "computes on", "store", "reserved", "nodes", "memory", "device")
    used = [column for column in range(len(header)) if any(row[column] for row in rows)]
    shown = [[row[column] for column in used] for row in (header, *rows)]
    return table(shown[0], shown[1:], colour) if rows else []


def _limit_table(plan: Plan, colour: bool) -> list[str]:
    limits = [(limit.name, _brief(limit.value), limit.source) for limit in plan.limits]
    return table(("limit", "value", "from"), limits, colour)


def _brief(value: str) -> str:
    try:
        return CpuSet.parse(value).brief()
    except ValueError:
        return value.strip()


def _command(plan: Plan) -> list[str]:
    typed, started = (" ".join(map(shell_word, redact_command(words))) for words in (plan.typed_command, plan.command))
    if plan.command == plan.typed_command:
        return [f"exec {started}"] if started else []
    return [f"typed  {typed}", f"exec   {started}", *(f"writes {shell_word(path)}" for path in plan.files)]


def _note_lines(notes: Iterable[Note], colour: bool) -> list[str]:
    lines = []
    for note in sorted(notes, key=lambda note: note.level == "warning"):
        text = paragraph(f"{note.level}: {note.message} [{note.code}]")
        lines.append(styled(text, "yellow" if note.level == "warning" else "dim", colour))
    return lines
