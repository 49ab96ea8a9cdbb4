"""Turn timed requests into rates and percentiles, and two arms' rounds into a ratio with an interval."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from statistics import fmean, quantiles, variance

from ..load import Round, Sample
from .stored import Comparison, Figures, Measure, Percentiles, ReplicaFigures, RoundFigures, Totals

# A replica is slow when both its rate and its streams' speed are below this part of the best replica's.
_SLOW_BELOW = 0.85
_MOST_ERRORS = 10
# Student's t for a two-sided 95% interval, by degrees of freedom.
_T95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
_T95 |= {12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.0}
_LEAST_ROUNDS = 6
_WIDENING_ROUNDS = 6


def summarize(rounds: Sequence[Round], expected: Sequence[str] = ()) -> Figures:
    """Return the figures of an arm's rounds. The `expected` replicas show even if they served nothing."""
    samples = [sample for samples in rounds for sample in samples]
    served = {sample.replica for sample in samples if sample.replica and not sample.error}
    names = [*expected, *sorted(served - set(expected), key=lambda name: (len(name), name))]
    per_round = [_round(samples) for samples in rounds]
    answers_count_tokens = all(sample.counts_tokens or sample.error for sample in samples)
    rounds_have_tokens = all(each["tokens"] for each in per_round)
    measure: Measure = "tokens_per_second" if answers_count_tokens and rounds_have_tokens else "requests_per_second"
    replicas = _replicas(names, rounds, measure)
    rates = [replica[measure] for replica in replicas]
    errors = Counter(sample.error for sample in samples if sample.error)
    return {
        "measure": measure,
        "tokens_per_second": fmean(each["tokens_per_second"] for each in per_round),
        "requests_per_second": fmean(each["requests_per_second"] for each in per_round),
        **_totals(samples),
        "prompt_tokens": sum(sample.prompt_tokens for sample in samples),
        "short_answers": sum(sample.is_short and not sample.error for sample in samples),
        "errors": dict(errors.most_common(_MOST_ERRORS)),
        "spread": _spread(rates),
        "replicas": replicas,
        "rounds": per_round,
    }


def _spread(rates: Sequence[float]) -> float | None:
    """Return how far the slowest replica is below the fastest, or None if there is nothing to compare."""
    if len(rates) < 2 or not max(rates):
        return None
    return 1 - min(rates) / max(rates)


def _round(samples: Round) -> RoundFigures:
    seconds = max(sample.ended for sample in samples) - min(sample.started for sample in samples)
    tokens = sum(sample.tokens for sample in samples)
    failures = sum(bool(sample.error) for sample in samples)
    return {
        "tokens_per_second": _per(tokens, seconds),
        "requests_per_second": _per(len(samples) - failures, seconds),
        "tokens": tokens,
        "seconds": seconds,
        "failures": failures,
    }


def _replicas(names: Sequence[str], rounds: Sequence[Round], measure: Measure) -> list[ReplicaFigures]:
    served = {name: [sample for samples in rounds for sample in samples if sample.replica == name] for name in names}
    work = _tokens_until if measure == "tokens_per_second" else _share_until
    rates = {name: _rate_at_full_load(name, rounds, work) for name in names}
    per_stream = {
        name: _per(sum(work(each, math.inf) for each in samples), sum(each.ended - each.started for each in samples))
        for name, samples in served.items()
    }

    def is_slow(name: str) -> bool:
        # A replica that merely got smaller batches has a lower rate too, but its streams are no slower.
        has_low_rate = rates[name] < _SLOW_BELOW * max(rates.values())
        has_slow_streams = per_stream[name] < _SLOW_BELOW * max(per_stream.values())
        return bool(served[name]) and has_low_rate and has_slow_streams

    return [
        {
            "name": name,
            "tokens_per_second": _rate_at_full_load(name, rounds, _tokens_until),
            "requests_per_second": _rate_at_full_load(name, rounds, _share_until),
            **_totals(samples),
            "slow": is_slow(name),
        }
        for name, samples in served.items()
    ]


def _rate_at_full_load(replica: str, rounds: Sequence[Round], work: Callable[[Sample, float], float]) -> float:
    """Return a replica's rate until it finishes a request that nothing replaces. After that, luck decides its load.

    Without chunks nothing shows how far the open requests had come by then, so the whole round counts.
    """
    done = 0.0
    seconds = 0.0
    for samples in rounds:
        mine = [sample for sample in samples if sample.replica == replica]
        last_sent = max(sample.started for sample in samples)
        ends = (each.ended for each in mine if each.chunk_times and not each.error and each.ended > last_sent)
        until = min(ends, default=math.inf)
        done += sum(work(sample, until) for sample in mine)
        seconds += busy_seconds(mine, until)
    return _per(done, seconds)


def _share_until(sample: Sample, until: float) -> float:
    """Return the part of an answer that had come by then."""
    if sample.error:
        return 0
    if sample.ended <= until:
        return 1
    return _per(bisect_right(sample.chunk_times, until), len(sample.chunk_times))


def _tokens_until(sample: Sample, until: float) -> float:
    return sample.tokens * _share_until(sample, until)


def busy_seconds(samples: Iterable[Sample], until: float = math.inf) -> float:
    """Return the time during which at least one of these requests was open."""
    total = 0.0
    covered = -math.inf
    for sample in sorted(samples, key=lambda sample: sample.started):
        total += max(0, min(sample.ended, until) - max(sample.started, covered))
        covered = max(covered, sample.ended)
    return total


def _totals(samples: Round) -> Totals:
    served = [sample for sample in samples if not sample.error]
    streams = [sample for sample in served if sample.chunk_times]
    # The gap before a chunk of several tokens is divided among them.
    gaps = [
        (later - earlier) * min(1, len(sample.chunk_times) / (sample.tokens or 1))
        for sample in streams
        for earlier, later in pairwise(sample.chunk_times)
    ]
    return {
        "tokens": sum(sample.tokens for sample in samples),
        "requests": len(samples),
        "failures": len(samples) - len(served),
        "time_to_first_token": percentiles([sample.chunk_times[0] - sample.started for sample in streams]),
        "time_between_tokens": percentiles(gaps),
        "request_latency": percentiles([sample.ended - sample.started for sample in served]),
    }


def percentiles(values: Sequence[float]) -> Percentiles | None:
    if not values:
        return None
    if len(values) == 1:
        return {"p50": values[0], "p99": values[0]}
    cuts = quantiles(values, n=100, method="inclusive")
    return {"p50": cuts[49], "p99": cuts[98]}


def _per(amount: float, divisor: float) -> float:
    return amount / divisor if divisor > 0 else 0.0


def is_precise(comparisons: Sequence[Comparison], rounds: int, percent: float) -> bool:
    """Tell whether every interval is within `percent` of its ratio.

    The ratio itself has no say, since stopping on a good one would find false differences.
    """
    return rounds >= _LEAST_ROUNDS and all(percent_of(each) <= percent for each in comparisons)


def percent_of(comparison: Comparison) -> float:
    """Return how far the interval reaches above the ratio, in percent. It reaches a little less far below."""
    if not comparison["interval"]:
        return math.inf
    return 100 * (comparison["interval"][1] / comparison["ratio"] - 1)


def compare(arm: str, rates: Sequence[float], baseline: str, baseline_rates: Sequence[float]) -> Comparison:
    """Compare arms that ran one after another, with Welch's 95% interval. One round gives no interval."""
    groups = (rates, baseline_rates)
    ratio = fmean(rates) / fmean(baseline_rates)
    if min(map(len, groups)) < 2:
        return _comparison(arm, baseline, ratio, None)
    parts = [variance(group) / fmean(group) ** 2 / len(group) for group in groups]
    spread = sum(part**2 / (len(group) - 1) for part, group in zip(parts, groups, strict=True))
    freedom = sum(parts) ** 2 / spread if spread else 1
    return _comparison(arm, baseline, ratio, _student(freedom) * math.sqrt(sum(parts)))


def compare_paired(
    arm: str, rates: Sequence[float], baseline: str, baseline_rates: Sequence[float], stops_early: bool = False
) -> Comparison:
    """Compare arms that took turns, over the rounds that both finished. What slowed both in a round cancels.

    A run that stops once its interval is narrow tends to stop when the rounds happen to agree. `stops_early` widens
    the interval by what that costs, which tests/bench/test_comparison.py establishes by simulation.
    """
    count = min(len(rates), len(baseline_rates))
    mean = fmean(rates[:count])
    baseline_mean = fmean(baseline_rates[:count])
    if count < 2:
        return _comparison(arm, baseline, mean / baseline_mean, None)
    differences = [ours / mean - theirs / baseline_mean for ours, theirs in zip(rates, baseline_rates, strict=False)]
    widening = math.sqrt(1 + _WIDENING_ROUNDS / count) if stops_early else 1
    # The differences add up to 0, so their mean need not be taken out.
    standard_error = math.hypot(*differences) / math.sqrt(count * (count - 1))
    margin = widening * _student(count - 1) * standard_error
    return _comparison(arm, baseline, mean / baseline_mean, margin)


def _student(freedom: float) -> float:
    """Return Student's t for the nearest tabled degrees of freedom below, which errs toward a wider interval."""
    return _T95[max(known for known in _T95 if known <= max(1, freedom + 1e-9))]


def _comparison(arm: str, baseline: str, ratio: float, margin: float | None) -> Comparison:
    if margin is None:
        return {"arm": arm, "baseline": baseline, "ratio": ratio, "interval": None, "within_noise": None}
    low = ratio / math.exp(margin)
    high = ratio * math.exp(margin)
    return {"arm": arm, "baseline": baseline, "ratio": ratio, "interval": [low, high], "within_noise": low <= 1 <= high}
