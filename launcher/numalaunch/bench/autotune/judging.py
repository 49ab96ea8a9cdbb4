"""What is measured of a layout, and when one layout has beaten another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, variance

from ..comparison import compare, compare_paired
from ..result import Comparison

TRIAL, CONFIRMATION = "trial", "confirmation"
_LEAST_GAIN = 0.02
# Until rounds say otherwise, two equal arms differ by this much in a round. It counts as two rounds.
_USUAL_NOISE, _USUAL_NOISE_WEIGHT = 0.12, 2


@dataclass(frozen=True)
class Score:
    """One round. The latencies are its p99, and `request_seconds` its mean time for a whole request."""

    tokens_per_second: float
    first_token: float
    between_tokens: float
    request_seconds: float
    seconds: float


@dataclass
class Duel:
    """A challenger against the best so far, if there is one. Rounds are `paired` when both were loaded at once."""

    kind: str
    challenger: str
    holder: str | None
    paired: bool = False
    scores: dict[str, list[Score]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    won: bool = False
    starts: int = 0
    seconds: float = 0


@dataclass(frozen=True)
class Goal:
    """The most throughput within the bounds. At a fixed rate throughput is given, so the quickest requests win."""

    first_token: float | None = None
    between_tokens: float | None = None
    at_fixed_rate: bool = False

    def misses(self, scores: Sequence[Score]) -> bool:
        return fmean(map(self._overshoot, scores)) > 1

    def gains(self, ours: Sequence[Score], theirs: Sequence[Score], paired: bool) -> list[float]:
        """The logarithm of our advantage in each round. While either misses a bound, it is that in latency."""
        figure = self._headroom if self.misses(ours) or self.misses(theirs) else self._merit
        logs = [math.log(figure(score)) for score in theirs]
        references = logs if paired else [fmean(logs)] * len(ours)
        return [math.log(figure(score)) - reference for score, reference in zip(ours, references, strict=True)]

    def beats(self, ours: Sequence[Score], theirs: Sequence[Score], paired: bool, noise: float) -> bool:
        """Enough to go on from. Only the confirmation asks for proof."""
        if self.misses(ours) != self.misses(theirs):
            return self.misses(theirs)
        return fmean(self.gains(ours, theirs, paired)) > max(_LEAST_GAIN, noise / math.sqrt(len(ours)))

    def confirmation(self, duel: Duel) -> tuple[Comparison, str, bool]:
        """The comparison, what it compares, and whether it proves the challenger better."""
        assert duel.holder
        ours, theirs = duel.scores[duel.challenger], duel.scores[duel.holder]
        figures = {"speed of a request" if self.at_fixed_rate else "throughput": self._merit}
        if self.misses(ours):
            figures.clear()
        if self.misses(ours) or self.misses(theirs):
            figures["speed in the bounded latency"] = self._headroom
        for measure, figure in figures.items():
            found = (compare_paired if duel.paired else compare)(
                duel.challenger, list(map(figure, ours)), duel.holder, list(map(figure, theirs))
            )
            if found["within_noise"] is False and found["ratio"] > 1:
                return found, measure, self.misses(theirs) or not self.misses(ours)
        return found, measure, False

    def _merit(self, score: Score) -> float:
        return 1 / score.request_seconds if self.at_fixed_rate else score.tokens_per_second

    def _overshoot(self, score: Score) -> float:
        pairs = ((score.first_token, self.first_token), (score.between_tokens, self.between_tokens))
        return max((latency / bound for latency, bound in pairs if bound), default=0)

    def _headroom(self, score: Score) -> float:
        return 1 / max(self._overshoot(score), 1e-6)


def pooled_noise(series: Sequence[Sequence[float]]) -> float:
    """The standard deviation of a round's gain, from all duels so far: one duel has too few rounds to tell."""
    long_enough = [gains for gains in series if len(gains) > 1]
    squares = _USUAL_NOISE_WEIGHT * _USUAL_NOISE**2 + sum(variance(gains) * (len(gains) - 1) for gains in long_enough)
    return math.sqrt(squares / (_USUAL_NOISE_WEIGHT + sum(len(gains) - 1 for gains in long_enough)))


def is_decided(gains: Sequence[float], noise: float) -> bool:
    """A weak layout can lose in one round, and a strong one needs two to win."""
    margin = 2 * noise / math.sqrt(len(gains))
    return fmean(gains) < -margin or (len(gains) > 1 and fmean(gains) > margin)
