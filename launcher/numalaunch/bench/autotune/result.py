"""What a search leaves: its JSON, from which it can also resume, and the settings of its winner."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import yaml

from ...model.codec import field, plan_document
from ...model.errors import LaunchError
from ...model.options import OPTIONS
from ...model.parsers import clean, natural
from ...model.phrases import quoted
from ...model.redact import redact_command
from ...replicas.shares import as_words, replica_name
from ..load import Call, Calls, Load, LongBody
from ..results.stored import HostFacts, read_stored
from .layouts import Candidate, Space
from .search import Search
from .trials import LATENCIES, Goal, Score, Trial, TrialKind, all_scores, measure_for

SCHEMA = 1
KIND = "numalaunch-autotune"
SETTINGS = "settings.yaml"
Document = dict[str, Any]
_FIGURES = ("tokens_per_second", "requests_per_second", *LATENCIES, "request_seconds")
_ABOUT_OUTPUT = ("quiet", "verbose")
_START_OVER = "name another folder, or pass --force to start over"


def settings_of(candidate: Candidate) -> dict[str, int | str]:
    """Return a layout's settings, with the user's own options, since it was measured with them."""
    names = [name for name in OPTIONS if name in candidate.flags and name not in _ABOUT_OUTPUT]
    settings: dict[str, int | str] = {"replicas": len(candidate.plans)}
    for name in names:
        text = clean(candidate.flags[name].text)
        settings[name] = text if natural(text) is None else int(text)
    return settings


def settings_text(document: Mapping[str, Any]) -> str:
    heading = f"# From numalaunch autotune, {document['started']}. Pass it to a launch or to compose with --settings.\n"
    return heading + yaml.safe_dump(document["winner"]["settings"], sort_keys=False)


def describe(candidate: Candidate) -> Document:
    return {
        "name": candidate.name,
        "replicas": len(candidate.plans),
        "ranks": candidate.workers // len(candidate.plans),
        "command": redact_command(candidate.command),
        "threads": candidate.threads,
        "settings": settings_of(candidate),
    }


def outcome(search: Search, winner: Candidate | None) -> Document:
    """Return the part of the JSON that the search fills in."""
    trials = search.runner.trials
    confirmation = None
    if trials and trials[-1].kind == "confirmation" and not trials[-1].failures:
        confirmation = search.runner.goal.confirmation(trials[-1])
        confirmation["confirmed"] &= not trials[-1].disturbed
    chosen = None
    if winner:
        plans = {replica_name(index): plan_document(plan) for index, plan in enumerate(winner.plans)}
        chosen = {**_measured(winner, search), "plans": plans}
    return {
        "measure": measure_for(all_scores(trials)),
        "stopped_by": search.stopped_by,
        "starts": sum(trial.starts for trial in trials),
        "seconds": sum(trial.seconds for trial in trials),
        "plain": search.space.plain.name,
        "winner": chosen,
        "confirmation": confirmation,
        "layouts": [_measured(candidate, search) for candidate in search.tried],
        "dropped": dict(search.space.planner.dropped),
        "duels": [asdict(trial) for trial in trials],
    }


def _measured(candidate: Candidate, search: Search) -> Document:
    scores = search.runner.scores_of(candidate.name)
    by_trial = [trial.scores[candidate.name] for trial in search.runner.trials if candidate.name in trial.scores]
    failures = (trial.failures.get(candidate.name) for trial in search.runner.trials)
    return {
        **describe(candidate),
        "rounds": len(scores),
        **{name: fmean(getattr(score, name) for score in scores) if scores else None for name in _FIGURES},
        "peak_memory_bytes": int(max((score.peak_memory_bytes for score in scores), default=0)) or None,
        "other_work": max((fmean(score.other_work for score in side) for side in by_trial), default=0),
        "repeated_requests": round(sum(score.repeated_requests for score in scores)),
        "short_answers": round(sum(score.short_answers for score in scores)),
        "within_bounds": not search.runner.goal.misses(scores) if scores else None,
        "error": next(filter(None, failures), None),
    }


def fingerprint_of(space: Space, replicas: int | None, load: Load, goal: Goal, host: HostFacts) -> str:
    """Hash what a resumed search must match. The hash is a slow one, since the command may hold a short secret.

    Stored results hold it, so a new field of Load or Goal must stay out of it while it has its default.
    """
    planner = space.planner
    plain = space.plain
    options = as_words({name: given for name, given in planner.flags.items() if name not in _ABOUT_OUTPUT})
    unset = [name for name in ("api", "own", "max_latency") if getattr(load, name) == getattr(Load, name)]
    measured = {name: value for name, value in vars(load).items() if name not in ("stall_timeout", *unset)}
    if load.own:
        measured["own"] = _Gap()
    parts = [planner.command, options, replicas, measured, goal, host["cpus"], host["topology"]]
    parts += [plain.threads, plain.job.workload.cache.size, space.open_choices]
    before, gap, after = ascii(parts).partition(repr(_Gap()))
    # PBKDF2 begins by replacing a password this long with its SHA-256, so the text can be hashed piece by piece.
    password = hashlib.sha256(before.encode())
    if gap:
        for piece in _text_of(load.own):
            password.update(piece.encode())
    password.update(after.encode())
    return hashlib.pbkdf2_hmac("sha256", password.digest(), KIND.encode(), 100_000).hex()[:16]


class _Gap:
    """Marks where the user's requests go in the text that is hashed. No other repr holds a bare NUL."""

    def __repr__(self) -> str:
        return "\0"


def _text_of(calls: Calls) -> Iterator[str]:
    """Yield the pieces of `ascii(tuple(calls))`, with each request's headers, without holding all at once."""
    for index in range(len(calls)):
        call = calls[index]
        yield ", " if index else "("
        yield from _text_of_call(call)
        if call.headers:
            yield ascii(call.headers)
    yield ",)" if len(calls) == 1 else ")"


def _text_of_call(call: Call) -> Iterator[str]:
    """Yield the pieces of `ascii(call)`, with a long body written as the bytes of a short one are."""
    if not isinstance(call.body, LongBody):
        yield ascii(call)
        return
    before, _, after = ascii(replace(call, body=cast(bytes, _Gap()))).partition(repr(_Gap()))
    yield before + "b'"
    for piece in call.body.spell_out():
        # JSON with an apostrophe also has a double quote, so its repr is always in single quotes.
        yield repr(b'"' + piece).removeprefix("b'\"").removesuffix("'")
    yield "'" + after


def read_trials(path: Path, fingerprint: str) -> list[Trial]:
    """Read the trials of an earlier run of the same search. If nothing ran none count, as the cause may be gone."""
    origin = f"{quoted(str(path))} from --out"
    document = read_stored(path, origin, KIND, SCHEMA, _START_OVER)
    try:
        trials = [_trial_from(entry) for entry in field(document, "duels", list)]
        if not any(trial.won for trial in trials):
            return []
        if field(document, "fingerprint", str) != fingerprint:
            raise LaunchError(f"{origin} is a search with another command, load, options or machine; {_START_OVER}")
    except (ValueError, LookupError, TypeError):
        raise LaunchError(f"{origin} is not a whole autotune result; {_START_OVER}") from None
    return trials


def _trial_from(entry: Any) -> Trial:
    trial = Trial(
        kind=cast(TrialKind, field(entry, "kind", str)),
        challenger=field(entry, "challenger", str),
        holder=entry["holder"] and field(entry, "holder", str),
        paired=field(entry, "paired", bool),
        scores={name: list(map(_score_from, rounds)) for name, rounds in field(entry, "scores", dict).items()},
        failures={name: str(why) for name, why in field(entry, "failures", dict).items()},
        won=field(entry, "won", bool),
        starts=field(entry, "starts", int),
        seconds=field(entry, "seconds", float),
    )
    if not trial.failures.keys() <= {trial.challenger, trial.holder}:
        raise ValueError("a failure is of neither side")
    if not trial.failures:
        both_ran = trial.paired or trial.kind == "confirmation"
        sides = [trial.challenger, entry["holder"]] if both_ran else [trial.challenger]
        counts = {len(trial.scores[name]) for name in sides}
        pairs_are_uneven = trial.paired and len(counts) > 1
        if 0 in counts or pairs_are_uneven:
            raise ValueError("a trial lacks rounds")
    return trial


def _score_from(entry: Any) -> Score:
    score = Score(**{name: float(value) for name, value in dict(entry).items()})
    if not all(0 <= value < math.inf for value in vars(score).values()):
        raise ValueError("a figure is out of range")
    has_rate = score.tokens_per_second or score.requests_per_second
    if not (has_rate and score.request_seconds):
        raise ValueError("a round has no speed")
    return score
