"""A search in words: for the terminal, and for the report."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from ...model.phrases import plural
from .. import phrases
from ..coremap import core_map
from ..report import render_page
from ..table import add_row, console_for, new_table, print_lines
from .chart import throughput_against_latency
from .judging import CONFIRMATION, Duel
from .layouts import RANKS
from .search import OUT_OF_STARTS, OUT_OF_TIME

COLUMNS = ("layout", "threads a rank", "tokens/s", "first token p99", "between tokens p99", "rounds", "")
_CUT_SHORT = {
    OUT_OF_TIME: "The time budget ended the search early; run the same command again to go on.",
    OUT_OF_STARTS: "The search reached --max-starts; raise it and run again to go on.",
}


def minutes(seconds: float) -> str:
    return plural(max(1, round(seconds / 60)), "minute")


def duel_line(duel: Duel) -> str:
    for name, why in duel.failures.items():
        return f"{name} failed: {why.splitlines()[0]}"
    rounds = plural(len(duel.scores[duel.challenger]), "round")
    if duel.kind == CONFIRMATION:
        return f"{duel.challenger} is {'' if duel.won else 'not '}confirmed after {rounds}"
    if not duel.holder:
        return f"{duel.challenger} runs"
    return f"{duel.challenger} {'beats' if duel.won else 'does not beat'} {duel.holder} after {rounds}"


def conclusions(result: Mapping[str, Any]) -> list[str]:
    winner, confirmation = result["winner"], result["confirmation"]
    if not winner:
        return []
    found = []
    if winner["name"] == result["plain"]:
        found.append(f"Keep the plain plan, {winner['name']}: no layout was clearly better.")
    else:
        doubt = "" if confirmation else " The plain plan fails, so nothing confirms it."
        found.append(f"Use {winner['name']}.{doubt}")
    if RANKS in result["target"] and "ranks" not in winner["settings"]:
        found.append(f"The settings cannot fill in {RANKS} here, so run: {shlex.join(winner['command'])}")
    if confirmation:
        named = {**confirmation, "baseline": "the plain plan"}
        found.append(f"On fresh rounds, {phrases.verdict(named, confirmation['measure'])}")  # type: ignore[arg-type]
        if not confirmation["paired"]:
            found.append("The two did not fit in memory together, so a small difference may be drift.")
    if not winner["within_bounds"]:
        found.append("It misses the latency bound; lower the load, or raise the bound.")
    return found + ([_CUT_SHORT[result["stopped_by"]]] if result["stopped_by"] in _CUT_SHORT else [])


def rows(result: Mapping[str, Any]) -> list[phrases.Row]:
    found = []
    for number, layout in enumerate(result["layouts"], 1):
        chosen = bool(result["winner"]) and layout["name"] == result["winner"]["name"]
        marks = {
            "chosen": chosen,
            "plain plan": layout["name"] == result["plain"],
            "failed": layout["error"],
            "over the bound": layout["within_bounds"] is False,
        }
        figures = ["", "", ""]
        if layout["rounds"]:
            times = (phrases.duration(layout[name]) for name in ("first_token", "between_tokens"))
            figures = [phrases.rate(layout["tokens_per_second"]), *times]
        cells = f"({number}) {layout['name']}", str(layout["threads"] or ""), *figures, str(layout["rounds"])
        kind = "slow" if layout["error"] else "arm" if chosen else "layout"
        found.append(phrases.Row(kind, (*cells, ", ".join(mark for mark, holds in marks.items() if holds))))
    return found


def print_result(result: Mapping[str, Any], stderr: bool) -> None:
    console, table = console_for(stderr), new_table(COLUMNS)
    for row in rows(result):
        add_row(table, row)
    console.print()
    console.print(table)
    spent = f"{plural(result['starts'], 'start')} in {minutes(result['seconds'])}"
    lines = [(f"{spent}; a round is {phrases.round_line(result['load'])}", "dim"), ("", "")]
    print_lines(console, [*lines, *((line, "bold") for line in conclusions(result))])


def render(result: Mapping[str, Any]) -> str:
    plans = result["winner"]["plans"] if result["winner"] else {}
    return render_page(
        "autotune.html",
        result=result,
        columns=COLUMNS,
        rows=rows(result),
        conclusions=conclusions(result),
        chart=throughput_against_latency(result),
        map=core_map(result["host"], {"commands": plans, "plans": plans}),
        minutes=minutes,
    )
