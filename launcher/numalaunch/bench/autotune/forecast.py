"""What a search would try, and how long it would take."""

from __future__ import annotations

import itertools
from statistics import fmean

from ...model.phrases import plural
from ..samples import Load
from .result import Document, describe
from .search import Search, pace_of
from .showing import minutes

_ASSUMED_START_SECONDS, _ASSUMED_TOKENS_PER_SECOND = 60, 100
_MOST_LISTED = 24


def estimate(search: Search, load: Load) -> Document:
    """From the pace of what has run, else from an assumed one. A trial takes about half the rounds that it may."""
    layouts = sum(1 for _ in itertools.islice(search.space.every(), max(1, search.most_starts - 1)))
    starts, rounds = layouts + (layouts > 1), 2 + (layouts - 1) * load.rounds + (layouts > 1) * 4 * load.rounds
    duels = max(search.referee.duels, search.earlier, key=len)
    assumed = load.requests / (load.rate or _ASSUMED_TOKENS_PER_SECOND / fmean(load.output_tokens))
    start, each_round = pace_of(duels) or (_ASSUMED_START_SECONDS, assumed)
    left = max(0, starts * start + rounds * each_round - sum(duel.seconds for duel in duels))
    return {
        "starts": starts,
        "rounds": rounds,
        "start_seconds": start,
        "round_seconds": each_round,
        "measured": pace_of(duels) is not None,
        "seconds": left,
        "time_budget": search.seconds,
    }


def estimate_line(found: Document) -> str:
    basis = "the measured" if found["measured"] else "an assumed"
    pace = f"{basis} {found['start_seconds']:.0f} s a start and {found['round_seconds']:.1f} s a round"
    work = f"up to {plural(found['starts'], 'start')} and about {plural(found['rounds'], 'round')}"
    line = f"About {minutes(found['seconds'])} to go: {work}, at {pace}."
    over = found["seconds"] > found["time_budget"]
    return line + (f" The time budget ends it after {minutes(found['time_budget'])}." if over else "")


def dry_run(search: Search, load: Load) -> Document:
    space = search.space
    listed = list(itertools.islice(space.every(), _MOST_LISTED + 1))
    return {
        "status": "dry-run",
        "plain": space.plain.name,
        "varies": list(space.lines),
        "layouts": [describe(candidate) for candidate in listed[:_MOST_LISTED]],
        "more_layouts": len(listed) > _MOST_LISTED,
        "dropped": dict(space.planner.dropped),
        "estimate": estimate(search, load),
    }


def dry_run_lines(found: Document) -> list[str]:
    lines = [
        f"It varies: {', '.join(found['varies']) or 'nothing'}.",
        "It starts with the first of these layouts:",
    ]
    lines += [f"  {each['name']} ({plural(each['threads'], 'thread')} a rank)" for each in found["layouts"]]
    if found["more_layouts"]:
        lines.append("  and more that combine these choices")
    if found["dropped"]:
        lines += ["It drops:", *(f"  {name}: {why}" for name, why in list(found["dropped"].items())[:_MOST_LISTED])]
    return [*lines, estimate_line(found["estimate"])]
