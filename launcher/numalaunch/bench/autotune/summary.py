"""A search in words, before and after it runs: for the terminal, and for the report."""

import itertools
import shlex
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from ...model.options import RANKS
from ...model.phrases import plural
from ..load import Load
from ..results import charts, wording
from ..results.report import core_map, render_page
from ..results.terminal import print_lines, print_table
from ..results.wording import Row
from .result import Document, describe
from .search import Search, StopReason, pace_of
from .trials import LATENCIES, Trial

_ASSUMED_START_SECONDS = 60
_ASSUMED_TOKENS_PER_SECOND = 100
_MOST_LISTED = 24
_CUT_SHORT: dict[StopReason, str] = {
    "time-budget": "The time budget ended the search early; run the same command again to go on.",
    "max-starts": "The search reached --max-starts; raise it and run again to go on.",
}


def minutes(seconds: float) -> str:
    return plural(max(1, round(seconds / 60)), "minute")


def trial_line(trial: Trial) -> str:
    if trial.failures:
        name, why = next(iter(trial.failures.items()))
        return f"{name} failed: {why.splitlines()[0]}"
    rounds = plural(len(trial.scores[trial.challenger]), "round")
    if trial.kind == "confirmation" and trial.disturbed:
        return f"{trial.challenger} is not confirmed after {rounds}, which other work disturbed"
    if trial.kind == "confirmation":
        verdict = "is confirmed" if trial.won else "is not confirmed"
        return f"{trial.challenger} {verdict} after {rounds}"
    if not trial.holder:
        return f"{trial.challenger} runs"
    verdict = "beats" if trial.won else "does not beat"
    return f"{trial.challenger} {verdict} {trial.holder} after {rounds}"


def conclusions(result: Mapping[str, Any]) -> list[str]:
    """Return the sentences that tell the user which layout to use, and how sure that is."""
    winner = result["winner"]
    confirmation = result["confirmation"]
    if not winner:
        return []
    found = []
    plain_won = winner["name"] == result["plain"]
    if plain_won:
        found.append(f"Keep the plain plan, {winner['name']}: no layout was clearly better.")
    elif confirmation:
        found.append(f"Use {winner['name']}.")
    else:
        found.append(f"Use {winner['name']}. The plain plan fails, so nothing confirms it.")
    if RANKS in result["target"] and "ranks" not in winner["settings"]:
        found.append(f"The settings cannot fill in {RANKS} here, so run: {shlex.join(winner['command'])}")
    if confirmation and not plain_won and not confirmation["confirmed"]:
        gain = f"{confirmation['ratio']:.2f} times the {confirmation['measure']} of the plain plan"
        found.append(f"It is not confirmed: other work disturbed the rounds that gave {gain}. Repeat with --force.")
    elif confirmation:
        named = confirmation | {"baseline": "the plain plan"}
        found.append(f"On fresh rounds, {wording.verdict(named, confirmation['measure'])}")
        if not confirmation["paired"]:
            found.append("The two did not fit in memory together, so a small difference may be drift.")
    if not winner["within_bounds"]:
        found.append("It misses the latency bound; lower the load, or raise the bound.")
    if advice := _CUT_SHORT.get(result["stopped_by"]):
        found.append(advice)
    return found


def latencies(result: Mapping[str, Any]) -> list[str]:
    """Return the latencies to show, those with a bound first. Streams have two, and other answers have one."""
    streams = any(layout["between_tokens"] for layout in result["layouts"])
    usual = ["first_token", "between_tokens"] if streams or "measure" not in result else ["request_latency"]
    bounded = [name for name in LATENCIES if result["goal"].get(name)]
    return list(dict.fromkeys([*bounded, *usual]))


def columns(result: Mapping[str, Any]) -> list[str]:
    times = (f"{LATENCIES[name]} p99" for name in latencies(result))
    return ["layout", "threads a rank", wording.UNITS[wording.measure_of(result)], *times, "peak memory", "rounds", ""]


def rows(result: Mapping[str, Any]) -> list[Row]:
    return [_row(number, layout, result) for number, layout in enumerate(result["layouts"], 1)]


def _row(number: int, layout: Mapping[str, Any], result: Mapping[str, Any]) -> Row:
    chosen = bool(result["winner"]) and layout["name"] == result["winner"]["name"]
    marks = {
        "chosen": chosen,
        "plain plan": layout["name"] == result["plain"],
        "failed": layout["error"],
        "over the bound": layout["within_bounds"] is False,
    }
    figures = [""] * (1 + len(latencies(result)))
    if layout["rounds"]:
        times = (wording.duration(layout[name]) for name in latencies(result))
        figures = [wording.rate(layout[wording.measure_of(result)]), *times]
    peak = layout.get("peak_memory_bytes")
    cells = (
        f"({number}) {layout['name']}",
        str(layout["threads"] or ""),
        *figures,
        f"{peak >> 20:,} MiB" if peak else "",
        str(layout["rounds"]),
        ", ".join(mark for mark, holds in marks.items() if holds),
    )
    if layout["error"]:
        return Row("slow", cells)
    return Row("arm" if chosen else "layout", cells)


def print_search(result: Mapping[str, Any], stderr: bool) -> None:
    print_table(columns(result), rows(result), stderr)
    spent = f"{plural(result['starts'], 'start')} in {minutes(result['seconds'])}"
    print_lines([f"{spent}; a round is {wording.round_line(result['load'])}", ""], stderr, "dim")
    print_lines(conclusions(result), stderr, "bold")
    print_lines(wording.cautions(result["layouts"]), stderr, "yellow")


def render_search(result: Mapping[str, Any]) -> str:
    plans = result["winner"]["plans"] if result["winner"] else {}
    plotted = latencies(result)[0]
    return render_page(
        "autotune.html",
        result=result,
        columns=columns(result),
        rows=rows(result),
        conclusions=conclusions(result),
        chart=charts.throughput_against_latency(result, plotted, f"{LATENCIES[plotted]}, p99"),
        map=core_map(result["host"], {"commands": plans, "plans": plans}),
        minutes=minutes,
    )


def estimate(search: Search, load: Load) -> Document:
    """Estimate the work left, at the pace so far or an assumed one. A trial takes about half the rounds that it may."""
    layouts = sum(1 for _ in itertools.islice(search.space.every(), max(1, search.most_starts - 1)))
    starts = layouts
    rounds = 2 + (layouts - 1) * load.rounds
    if layouts > 1:  # the confirmation
        starts += 1
        rounds += 4 * load.rounds
    trials = max(search.runner.trials, search.earlier, key=len)
    assumed_rate = load.rate or _ASSUMED_TOKENS_PER_SECOND / fmean(load.output_tokens)
    start, each_round = pace_of(trials) or (_ASSUMED_START_SECONDS, load.requests / assumed_rate)
    spent = sum(trial.seconds for trial in trials)
    left = max(0, starts * start + rounds * each_round - spent)
    return {
        "starts": starts,
        "rounds": rounds,
        "start_seconds": start,
        "round_seconds": each_round,
        "measured": pace_of(trials) is not None,
        "seconds": left,
        "time_budget": search.seconds,
    }


def estimate_line(found: Document) -> str:
    basis = "the measured" if found["measured"] else "an assumed"
    pace = f"{basis} {found['start_seconds']:.0f} s a start and {found['round_seconds']:.1f} s a round"
    work = f"up to {plural(found['starts'], 'start')} and about {plural(found['rounds'], 'round')}"
    line = f"About {minutes(found['seconds'])} to go: {work}, at {pace}."
    if found["seconds"] > found["time_budget"]:
        line += f" The time budget ends it after {minutes(found['time_budget'])}."
    return line


def forecast(search: Search, load: Load) -> Document:
    """Return the part of the JSON that --dry-run fills in."""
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


def forecast_lines(found: Document) -> list[str]:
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
