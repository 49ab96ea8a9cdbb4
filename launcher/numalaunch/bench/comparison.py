"""Compare the rounds of two arms: a ratio, and a 95% interval on its logarithm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from .result import Comparison

# Student's t for a two-sided 95% interval, by degrees of freedom.
_T95 = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 6: 2.447, 7: 2.365, 8: 2.306, 9: 2.262, 10: 2.228}
_T95 |= {12: 2.179, 15: 2.131, 20: 2.086, 30: 2.042, 60: 2.0}
_LEAST_ROUNDS = 6
_WIDENING_ROUNDS = 6


@dataclass(frozen=True)
class Precision:
    """Add rounds until every interval is within `percent` of its ratio, or for `seconds`."""

    percent: float
    seconds: float

    def is_reached(self, comparisons: Sequence[Comparison], rounds: int) -> bool:
        """It looks only at widths. To stop when a ratio looks good would find differences that are not there."""
        return rounds >= _LEAST_ROUNDS and all(percent_of(each) <= self.percent for each in comparisons)


def percent_of(comparison: Comparison) -> float:
    """How far the interval reaches above the ratio. It reaches a little less far below."""
    return 100 * (comparison["interval"][1] / comparison["ratio"] - 1) if comparison["interval"] else math.inf


def compare(arm: str, rates: Sequence[float], baseline: str, baseline_rates: Sequence[float]) -> Comparison:
    """For arms that ran one after another: Welch's interval. One round gives none."""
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
    """For arms that took turns: what slowed both in a round cancels. A round that only one finished is left out.

    A run that stops once its interval is narrow tends to stop when the rounds happen to agree. `stops_early` widens
    the interval by what that costs, which tests/bench/test_comparison.py establishes by simulation.
    """
    count = min(len(rates), len(baseline_rates))
    mean, baseline_mean = fmean(rates[:count]), fmean(baseline_rates[:count])
    if count < 2:
        return _comparison(arm, baseline, mean / baseline_mean, None)
    differences = [ours / mean - theirs / baseline_mean for ours, theirs in zip(rates, baseline_rates, strict=False)]
    widening = math.sqrt(1 + _WIDENING_ROUNDS / count) if stops_early else 1
    # The differences add up to 0.
    margin = widening * _student(count - 1) * math.hypot(*differences) / math.sqrt(count * (count - 1))
    return _comparison(arm, baseline, mean / baseline_mean, margin)


def _student(freedom: float) -> float:
    return _T95[max(known for known in _T95 if known <= max(1, freedom + 1e-9))]


def _comparison(arm: str, baseline: str, ratio: float, margin: float | None) -> Comparison:
    if margin is None:
        return {"arm": arm, "baseline": baseline, "ratio": ratio, "interval": None, "within_noise": None}
    low, high = ratio / math.exp(margin), ratio * math.exp(margin)
    return {"arm": arm, "baseline": baseline, "ratio": ratio, "interval": [low, high], "within_noise": low <= 1 <= high}
