"""What a search leaves: its JSON, from which it can also resume, and the settings of its winner."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from ...model.codec import field, plan_document
from ...model.errors import LaunchError
from ...model.options import OPTIONS
from ...model.parsers import clean, natural
from ...model.phrases import quoted
from ...model.redact import redact_command
from ...replicas.shares import replica_name
from .judging import CONFIRMATION, Duel, Score
from .layouts import Candidate
from .search import Search

SCHEMA = 1
KIND = "numalaunch-autotune"
SETTINGS = "settings.yaml"
Document = dict[str, Any]
_FIGURES = ("tokens_per_second", "first_token", "between_tokens", "request_seconds")
_START_OVER = "name another folder, or pass --force to start over"


def settings_of(candidate: Candidate) -> dict[str, int | str]:
    """With the user's own options, since the layout was measured with them."""
    names = [name for name in OPTIONS if name in candidate.flags and name not in ("quiet", "verbose")]
    texts = {name: clean(candidate.flags[name].text) for name in names}
    values = {name: text if natural(text) is None else int(text) for name, text in texts.items()}
    return {"replicas": len(candidate.plans), **values}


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
    """The part of the JSON that the search fills in."""
    goal, duels = search.referee.goal, search.referee.duels
    confirmation = None
    if duels and duels[-1].kind == CONFIRMATION and not duels[-1].failures:
        comparison, measure, confirmed = goal.confirmation(duels[-1])
        confirmation = {**comparison, "measure": measure, "paired": duels[-1].paired, "confirmed": confirmed}
    plans = {replica_name(index): plan_document(plan) for index, plan in enumerate(winner.plans if winner else ())}
    return {
        "stopped_by": search.stopped_by,
        "starts": sum(duel.starts for duel in duels),
        "seconds": sum(duel.seconds for duel in duels),
        "plain": search.space.plain.name,
        "winner": winner and {**_measured(winner, search), "plans": plans},
        "confirmation": confirmation,
        "layouts": [_measured(candidate, search) for candidate in search.tried],
        "dropped": dict(search.space.planner.dropped),
        "duels": [asdict(duel) for duel in duels],
    }


def _measured(candidate: Candidate, search: Search) -> Document:
    scores = search.referee.scores_of(candidate.name)
    failures = (duel.failures.get(candidate.name) for duel in search.referee.duels)
    return {
        **describe(candidate),
        "rounds": len(scores),
        **{name: fmean(getattr(score, name) for score in scores) if scores else None for name in _FIGURES},
        "within_bounds": not search.referee.goal.misses(scores) if scores else None,
        "error": next(filter(None, failures), None),
    }


def read_duels(path: Path, fingerprint: str) -> list[Duel]:
    """Those of an earlier run of the same search. If nothing ran then, the cause may have been mended since."""
    origin = f"{quoted(str(path))} from --out"
    try:
        document = json.loads(path.read_bytes())
        if field(document, "kind", str) != KIND:
            raise ValueError
        if field(document, "schema", int) > SCHEMA:
            raise LaunchError(f"{origin} has schema {document['schema']}, which is too new; upgrade numalaunch")
        duels = [_duel_from(entry) for entry in field(document, "duels", list)]
        if not any(duel.won for duel in duels):
            return []
        if field(document, "fingerprint", str) != fingerprint:
            raise LaunchError(f"{origin} is a search with another command, load, options or machine; {_START_OVER}")
        return duels
    except OSError as error:
        raise LaunchError(f"cannot read {origin}: {error.strerror}; {_START_OVER}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise LaunchError(f"{origin} is not a whole autotune result; {_START_OVER}") from None


def _duel_from(entry: Any) -> Duel:
    scores = {name: list(map(_score_from, rounds)) for name, rounds in field(entry, "scores", dict).items()}
    failures = {name: str(why) for name, why in field(entry, "failures", dict).items()}
    sides = field(entry, "kind", str), field(entry, "challenger", str), entry["holder"] and field(entry, "holder", str)
    outcome = field(entry, "won", bool), field(entry, "starts", int), field(entry, "seconds", float)
    duel = Duel(*sides, field(entry, "paired", bool), scores, failures, *outcome)
    needs_holder = duel.paired or duel.kind == CONFIRMATION
    counts = [len(scores[name]) for name in (duel.challenger, duel.holder)[: 1 + needs_holder]] if not failures else [1]
    if not min(counts) or (duel.paired and len(set(counts)) > 1) or not failures.keys() <= set(sides):
        raise ValueError("a duel lacks rounds")
    return duel


def _score_from(entry: Any) -> Score:
    score = Score(**{name: float(value) for name, value in dict(entry).items()})
    if not all(0 <= value < math.inf for value in vars(score).values()):
        raise ValueError("a figure is out of range")
    if not score.tokens_per_second or not score.request_seconds:
        raise ValueError("a round has no speed")
    return score
