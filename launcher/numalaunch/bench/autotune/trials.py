"""Run one layout against another, for no more rounds than it takes to tell which is better."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import fmean, variance
from typing import Literal, Protocol

from ..results.stats import compare, compare_paired
from ..results.stored import Comparison, Measure
from ..results.wording import is_disturbed
from ..tasks import in_turn
from .layouts import Candidate

TrialKind = Literal["trial", "confirmation"]
LATENCIES = {"first_token": "first token", "between_tokens": "between tokens", "request_latency": "request"}
_ROUNDS_ALONE = 2
_LEAST_CONFIRMING_ROUNDS = 3
_LEAST_GAIN = 0.02
# Until rounds say otherwise, two equal arms differ by this much in a round. It counts as two rounds.
_USUAL_NOISE, _USUAL_NOISE_WEIGHT = 0.12, 2


@dataclass(frozen=True)
class Score:
    """One round. The latencies are its p99, and `request_seconds` its mean time for a whole request.

    `tokens_per_second` is 0 unless all answers count tokens. Older results lack the fields that have a default.
    """

    tokens_per_second: float
    first_token: float
    between_tokens: float
    request_seconds: float
    seconds: float
    requests_per_second: float = 0
    request_latency: float = 0
    other_work: float = 0
    repeated_requests: float = 0
    short_answers: float = 0
    peak_memory_bytes: float = 0


@dataclass
class Trial:
    """A challenger against the best so far, if there is one. Rounds are `paired` when both were loaded at once."""

    kind: TrialKind
    challenger: str
    holder: str | None
    paired: bool = False
    scores: dict[str, list[Score]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    won: bool = False
    starts: int = 0
    seconds: float = 0

    @property
    def disturbed(self) -> bool:
        """Whether other work took so much of either side's CPUs that the trial proves nothing."""
        return any(is_disturbed(fmean(score.other_work for score in side)) for side in self.scores.values())


class Confirmation(Comparison):
    """The winner against the plain plan, in the `measure` that decides between them."""

    measure: str
    paired: bool
    confirmed: bool


@dataclass(frozen=True)
class Goal:
    """The most throughput within the bounds. At a fixed rate throughput is given, so the quickest requests win."""

    first_token: float | None = None
    between_tokens: float | None = None
    at_fixed_rate: bool = False
    # Stored fingerprints hold the repr of a goal. They get this bound from the load.
    request_latency: float | None = field(default=None, repr=False)

    def misses(self, scores: Sequence[Score]) -> bool:
        return fmean(map(self._overshoot, scores)) > 1

    def gains(self, ours: Sequence[Score], theirs: Sequence[Score], paired: bool) -> list[float]:
        """The logarithm of our advantage in each round. While either misses a bound, it is that in latency."""
        figure = self._headroom if self.misses(ours) or self.misses(theirs) else self._merit([*ours, *theirs])
        logs = [math.log(figure(score)) for score in theirs]
        references = logs if paired else [fmean(logs)] * len(ours)
        return [math.log(figure(score)) - reference for score, reference in zip(ours, references, strict=True)]

    def beats(self, ours: Sequence[Score], theirs: Sequence[Score], paired: bool, noise: float) -> bool:
        """Whether our lead is enough to go on from. Only the confirmation asks for proof."""
        if self.misses(ours) != self.misses(theirs):
            return self.misses(theirs)
        return fmean(self.gains(ours, theirs, paired)) > max(_LEAST_GAIN, noise / math.sqrt(len(ours)))

    def confirmation(self, trial: Trial) -> Confirmation:
        """Compare the two sides of a trial, and say whether that proves the challenger better."""
        assert trial.holder
        ours, theirs = trial.scores[trial.challenger], trial.scores[trial.holder]
        figures = {"speed of a request" if self.at_fixed_rate else "throughput": self._merit([*ours, *theirs])}
        if self.misses(ours):
            figures.clear()
        if self.misses(ours) or self.misses(theirs):
            figures["speed in the bounded latency"] = self._headroom
        compare_rounds = compare_paired if trial.paired else compare
        for measure, figure in figures.items():
            found = compare_rounds(trial.challenger, list(map(figure, ours)), trial.holder, list(map(figure, theirs)))
            result: Confirmation = {**found, "measure": measure, "paired": trial.paired, "confirmed": False}
            if found["within_noise"] is False and found["ratio"] > 1:
                result["confirmed"] = self.misses(theirs) or not self.misses(ours)
                break
        return result

    def _merit(self, scores: Sequence[Score]) -> Callable[[Score], float]:
        """The figure that these rounds are compared by."""
        if self.at_fixed_rate:
            return lambda score: 1 / score.request_seconds
        return attrgetter(measure_for(scores))

    def _overshoot(self, score: Score) -> float:
        pairs = ((getattr(score, name), getattr(self, name)) for name in LATENCIES)
        return max((latency / bound for latency, bound in pairs if bound), default=0)

    def _headroom(self, score: Score) -> float:
        return 1 / max(self._overshoot(score), 1e-6)


def measure_for(scores: Sequence[Score]) -> Measure:
    return "tokens_per_second" if all(score.tokens_per_second for score in scores) else "requests_per_second"


def pooled_noise(series: Sequence[Sequence[float]]) -> float:
    """The standard deviation of a round's gain, from all trials so far: one trial has too few rounds to tell."""
    long_enough = [gains for gains in series if len(gains) > 1]
    squares = _USUAL_NOISE_WEIGHT * _USUAL_NOISE**2 + sum(variance(gains) * (len(gains) - 1) for gains in long_enough)
    return math.sqrt(squares / (_USUAL_NOISE_WEIGHT + sum(len(gains) - 1 for gains in long_enough)))


def is_decided(gains: Sequence[float], noise: float) -> bool:
    """Whether more rounds are needless. A weak layout can lose in one round, and a strong one needs two to win."""
    margin = 2 * noise / math.sqrt(len(gains))
    return fmean(gains) < -margin or (len(gains) > 1 and fmean(gains) > margin)


class LayoutFailed(Exception):
    """A layout did not start, died, or failed requests."""

    def __init__(self, candidate: Candidate, why: str) -> None:
        super().__init__(why)
        self.candidate = candidate


class OutOfTime(Exception):
    """The time budget has ended."""


class Servers(Protocol):
    """All that the search knows of the world, so that a simulation can stand in for it."""

    starts: int

    def seconds(self) -> float:
        """The time since this run began."""

    def fit_together(self, first: Candidate, second: Candidate) -> bool: ...

    async def load(self, candidates: Sequence[Candidate], seconds: float) -> None:
        """Stop all others, and start these unless they run. Raises LayoutFailed, or OutOfTime after `seconds`."""

    async def measure(self, candidate: Candidate, batch: str, label: str) -> Score:
        """One round, on the prompts of that batch. Raises LayoutFailed."""


@dataclass
class TrialRunner:
    """Runs trials of at most `rounds` rounds, and confirmations of twice as many. `trials` are the ended ones."""

    servers: Servers
    goal: Goal
    rounds: int
    trials: list[Trial] = field(default_factory=list)

    async def run(self, kind: TrialKind, challenger: Candidate, holder: Candidate | None, deadline: float) -> Trial:
        paired = holder is not None and self.servers.fit_together(holder, challenger)
        trial = Trial(kind, challenger.name, holder.name if holder else None, paired)
        starts, began = self.servers.starts, self.servers.seconds()
        try:
            if kind == "confirmation" and holder:
                await self._confirm(trial, challenger, holder, deadline)
            else:
                await self._try(trial, [holder, challenger] if holder and paired else [challenger], deadline)
        except LayoutFailed as failure:
            trial.failures[failure.candidate.name] = str(failure)
            trial.won = kind == "confirmation" and failure.candidate is holder
        trial.starts, trial.seconds = self.servers.starts - starts, self.servers.seconds() - began
        return trial

    def scores_of(self, name: str) -> list[Score]:
        return [score for trial in self.trials for score in trial.scores.get(name, ())]

    async def _try(self, trial: Trial, loaded: Sequence[Candidate], deadline: float) -> None:
        """Run rounds until the trial is decided. A holder that is not loaded stands on its earlier rounds."""
        await self.servers.load(loaded, deadline - self.servers.seconds())
        trial.won = trial.holder is None
        earlier = [self._gains(each) for each in self.trials if each.holder and not each.failures]
        for number in range(self.rounds if trial.holder else min(self.rounds, _ROUNDS_ALONE)):
            await self._round(trial, loaded, number)
            if trial.holder:
                gains = self._gains(trial)
                noise = pooled_noise([*earlier, gains])
                trial.won = self.goal.beats(trial.scores[trial.challenger], self._holders(trial), trial.paired, noise)
                if is_decided(gains, noise):
                    return
            if self.servers.seconds() > deadline:
                return

    async def _confirm(self, trial: Trial, winner: Candidate, plain: Candidate, deadline: float) -> None:
        """Run a number of rounds that does not depend on what they show, so that the plain interval holds."""
        groups = [[winner, plain]] if trial.paired else [[winner], [plain]]
        for index, loaded in enumerate(groups):
            await self.servers.load(loaded, math.inf)
            until = self.servers.seconds() + (deadline - self.servers.seconds()) / (len(groups) - index)
            for number in range(max(_LEAST_CONFIRMING_ROUNDS, 2 * self.rounds)):
                if number >= _LEAST_CONFIRMING_ROUNDS and self.servers.seconds() > until:
                    break
                await self._round(trial, loaded, number)
        trial.won = self.goal.confirmation(trial)["confirmed"]

    async def _round(self, trial: Trial, loaded: Sequence[Candidate], number: int) -> None:
        """Measure each loaded layout on a new batch, since a prefix cache would remember an old one."""
        batch = f"duel {len(self.trials)}, round {number}"
        for candidate in in_turn(loaded, number):
            score = await self.servers.measure(candidate, batch, f"{trial.kind} round {number + 1}")
            trial.scores.setdefault(candidate.name, []).append(score)

    def _holders(self, trial: Trial) -> list[Score]:
        assert trial.holder
        return trial.scores.get(trial.holder) or self.scores_of(trial.holder)

    def _gains(self, trial: Trial) -> list[float]:
        return self.goal.gains(trial.scores[trial.challenger], self._holders(trial), trial.paired)
