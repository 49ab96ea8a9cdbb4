"""Turn timed requests into rates and percentiles."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from .result import Figures, Percentiles, ReplicaFigures, RoundFigures
from .samples import Round, Sample

SLOW_BELOW = 0.85
_MOST_ERRORS = 10


def summarize(rounds: Sequence[Round], expected: Sequence[str] = ()) -> Figures:
    """`expected` names the replicas that should have served, so that one which served nothing still shows."""
    samples = [sample for samples in rounds for sample in samples]
    served = {sample.replica for sample in samples if sample.replica and not sample.error}
    names = [*expected, *sorted(served - set(expected), key=lambda name: (len(name), name))]
    replicas = _replicas(names, rounds)
    rates = [replica["tokens_per_second"] for replica in replicas]
    per_round = [_round(samples) for samples in rounds]
    errors = Counter(sample.error for sample in samples if sample.error)
    return {
        "tokens_per_second": statistics.fmean(each["tokens_per_second"] for each in per_round),
        "tokens": sum(sample.tokens for sample in samples),
        "prompt_tokens": sum(sample.prompt_tokens for sample in samples),
        "requests": len(samples),
        "failures": errors.total(),
        "errors": dict(errors.most_common(_MOST_ERRORS)),
        "spread": 1 - min(rates) / max(rates) if len(rates) > 1 and max(rates) else None,
        "time_to_first_token": _first_token(samples),
        "time_between_tokens": _between_tokens(samples),
        "replicas": replicas,
        "rounds": per_round,
    }


def _round(samples: Round) -> RoundFigures:
    seconds = max(sample.ended for sample in samples) - min(sample.started for sample in samples)
    tokens = sum(sample.tokens for sample in samples)
    failures = sum(bool(sample.error) for sample in samples)
    return {"tokens_per_second": _per(tokens, seconds), "tokens": tokens, "seconds": seconds, "failures": failures}


def _replicas(names: Sequence[str], rounds: Sequence[Round]) -> list[ReplicaFigures]:
    served = {name: [sample for samples in rounds for sample in samples if sample.replica == name] for name in names}
    tokens = {name: sum(sample.tokens for sample in samples) for name, samples in served.items()}
    rates = {name: _rate_at_full_load(name, rounds) for name in names}
    per_stream = {name: _per(tokens[name], sum(s.ended - s.started for s in served[name])) for name in served}
    return [
        {
            "name": name,
            "tokens_per_second": rates[name],
            "tokens": tokens[name],
            "requests": len(samples),
            "failures": sum(bool(sample.error) for sample in samples),
            # A replica that merely got smaller batches has a lower rate too, but its streams are no slower.
            "slow": bool(samples) and all(by[name] < SLOW_BELOW * max(by.values()) for by in (rates, per_stream)),
            "time_to_first_token": _first_token(samples),
            "time_between_tokens": _between_tokens(samples),
        }
        for name, samples in served.items()
    ]


def _rate_at_full_load(replica: str, rounds: Sequence[Round]) -> float:
    """Until it first finishes a request that nothing replaces. After that, luck decides how much it has to do."""
    tokens = seconds = 0.0
    for samples in rounds:
        mine = [sample for sample in samples if sample.replica == replica]
        last_sent = max(sample.started for sample in samples)
        until = min((sample.ended for sample in mine if sample.tokens and sample.ended > last_sent), default=math.inf)
        tokens += sum(_tokens_until(sample, until) for sample in mine)
        seconds += busy_seconds(mine, until)
    return _per(tokens, seconds)


def _tokens_until(sample: Sample, until: float) -> float:
    if sample.ended <= until:
        return sample.tokens
    return sample.tokens * _per(bisect_right(sample.chunk_times, until), len(sample.chunk_times))


def busy_seconds(samples: Iterable[Sample], until: float = math.inf) -> float:
    """The time with at least one of these requests open."""
    total, covered = 0.0, -math.inf
    for sample in sorted(samples, key=lambda sample: sample.started):
        total += max(0, min(sample.ended, until) - max(sample.started, covered))
        covered = max(covered, sample.ended)
    return total


def _first_token(samples: Iterable[Sample]) -> Percentiles | None:
    return percentiles([s.chunk_times[0] - s.started for s in samples if s.tokens and s.chunk_times])


def _between_tokens(samples: Iterable[Sample]) -> Percentiles | None:
    """A server that sends several tokens a chunk has its gaps divided among them."""
    return percentiles(
        [
            (later - earlier) * min(1, len(sample.chunk_times) / sample.tokens)
            for sample in samples
            if sample.tokens
            for earlier, later in pairwise(sample.chunk_times)
        ]
    )


def percentiles(values: Sequence[float]) -> Percentiles | None:
    if len(values) < 2:
        return {"p50": values[0], "p99": values[0]} if values else None
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    return {"p50": cuts[49], "p99": cuts[98]}


def _per(amount: float, divisor: float) -> float:
    return amount / divisor if divisor > 0 else 0.0
