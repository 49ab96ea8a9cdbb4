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
_USUAL_NOISE = 0.12
_USUAL_NOISE_WEIGHT = 2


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
        """Tell whether other work took so much of either side's CPUs that the trial proves nothing."""
        return any(is_disturbed(fmean(score.other_work for score in side)) for side in self.scores.values())


def all_scores(trials: Sequence[Trial]) -> list[Score]:
    """Return every round of these trials, of both sides."""
    return [score for trial in trials for side in trial.scores.values() for score in side]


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
        """Tell whether these rounds are, on average, over a latency bound."""
        return fmean(map(self._overshoot, scores)) > 1

    def gains(self, ours: Sequence[Score], theirs: Sequence[Score], paired: bool) -> list[float]:
        """Return the logarithm of our advantage in each round. While either side misses a bound, latency decides."""
        either_misses = self.misses(ours) or self.misses(theirs)
        figure = self._headroom if either_misses else self._merit([*ours, *theirs])
        logs = [math.log(figure(score)) for score in theirs]
        references = logs if paired else [fmean(logs)] * len(ours)
        return [math.log(figure(score)) - reference for score, reference in zip(ours, references, strict=True)]

    def beats(self, ours: Sequence[Score], theirs: Sequence[Score], paired: bool, noise: float) -> bool:
        """Tell whether our lead is enough to go on from. Only the confirmation asks for proof."""
        if self.misses(ours) != self.misses(theirs):
            return self.misses(theirs)
        return fmean(self.gains(ours, theirs, paired)) > max(_LEAST_GAIN, noise / math.sqrt(len(ours)))

    def confirmation(self, trial: Trial) -> Confirmation:
        """Compare the two sides of a trial, and say whether that proves the challenger better."""
        assert trial.holder
        ours = trial.scores[trial.challenger]
        theirs = trial.scores[trial.holder]
        figures: dict[str, Callable[[Score], float]] = {}
        if not self.misses(ours):
            merit = "speed of a request" if self.at_fixed_rate else "throughput"
            figures[merit] = self._merit([*ours, *theirs])
        if self.misses(ours) or self.misses(theirs):
            figures["speed in the bounded latency"] = self._headroom
        compare_rounds = compare_paired if trial.paired else compare
        for measure, figure in figures.items():
            found = compare_rounds(trial.challenger, list(map(figure, ours)), trial.holder, list(map(figure, theirs)))
            result: Confirmation = {**found, "measure": measure, "paired": trial.paired, "confirmed": False}
            is_clear_gain = found["within_noise"] is False and found["ratio"] > 1
            if is_clear_gain:
                result["confirmed"] = self.misses(theirs) or not self.misses(ours)
                break
        return result

    def _merit(self, scores: Sequence[Score]) -> Callable[[Score], float]:
        """Return the figure that these rounds are compared by."""
        if self.at_fixed_rate:
            return lambda score: 1 / score.request_seconds
        return attrgetter(measure_for(scores))

    def _overshoot(self, score: Score) -> float:
        """Return the round's worst latency as a multiple of its bound, or 0 if there is no bound."""
        pairs = ((getattr(score, name), getattr(self, name)) for name in LATENCIES)
        return max((latency / bound for latency, bound in pairs if bound), default=0)

    def _headroom(self, score: Score) -> float:
        return 1 / max(self._overshoot(score), 1e-6)


def measure_for(scores: Sequence[Score]) -> Measure:
    return "tokens_per_second" if all(score.tokens_per_second for score in scores) else "requests_per_second"


def pooled_noise(series: Sequence[Sequence[float]]) -> float:
    """Estimate the standard deviation of a round's gain from all trials so far, since one has too few rounds."""
    long_enough = [gains for gains in series if len(gains) > 1]
    squares = sum(variance(gains) * (len(gains) - 1) for gains in long_enough)
    freedom = sum(len(gains) - 1 for gains in long_enough)
    usual_squares = _USUAL_NOISE_WEIGHT * _USUAL_NOISE**2
    return math.sqrt((usual_squares + squares) / (_USUAL_NOISE_WEIGHT + freedom))


def is_decided(gains: Sequence[float], noise: float) -> bool:
    """Tell whether more rounds are needless. A weak layout can lose in one round, but a win takes two."""
    margin = 2 * noise / math.sqrt(len(gains))
    has_lost = fmean(gains) < -margin
    has_won = len(gains) > 1 and fmean(gains) > margin
    return has_lost or has_won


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
        """Return the time since this run began."""

    def fit_together(self, first: Candidate, second: Candidate) -> bool:
        """Tell whether both layouts can be loaded at once."""

    async def load(self, candidates: Sequence[Candidate], seconds: float) -> None:
        """Stop all others, and start these unless they run. Raises LayoutFailed, or OutOfTime after `seconds`."""

    async def measure(self, candidate: Candidate, batch: str, label: str) -> Score:
        """Run one round on the prompts of that batch, or raise LayoutFailed."""


@dataclass
class TrialRunner:
    """Runs trials of at most `rounds` rounds, and confirmations of twice as many. `trials` are the ended ones."""

    servers: Servers
    goal: Goal
    rounds: int
    trials: list[Trial] = field(default_factory=list)

    async def run(self, kind: TrialKind, challenger: Candidate, holder: Candidate | None, deadline: float) -> Trial:
        """Run one trial. A layout that fails is recorded in it, and ends it."""
        paired = holder is not None and self.servers.fit_together(holder, challenger)
        trial = Trial(kind, challenger.name, holder.name if holder else None, paired)
        starts_before = self.servers.starts
        began = self.servers.seconds()
        try:
            if kind == "confirmation" and holder:
                await self._confirm(trial, challenger, holder, deadline)
            elif holder and paired:
                await self._try(trial, [holder, challenger], deadline)
            else:
                await self._try(trial, [challenger], deadline)
        except LayoutFailed as failure:
            trial.failures[failure.candidate.name] = str(failure)
            trial.won = kind == "confirmation" and failure.candidate is holder
        trial.starts = self.servers.starts - starts_before
        trial.seconds = self.servers.seconds() - began
        return trial

    def scores_of(self, name: str) -> list[Score]:
        return [score for trial in self.trials for score in trial.scores.get(name, ())]

    async def _try(self, trial: Trial, loaded: Sequence[Candidate], deadline: float) -> None:
        """Run rounds until the trial is decided. A holder that is not loaded stands on its earlier rounds."""
        await self.servers.load(loaded, deadline - self.servers.seconds())
        trial.won = trial.holder is None
        earlier = [self._gains(each) for each in self.trials if each.holder and not each.failures]
        most_rounds = self.rounds if trial.holder else min(self.rounds, _ROUNDS_ALONE)
        for number in range(most_rounds):
            await self._round(trial, loaded, number)
            if trial.holder:
                gains = self._gains(trial)
                noise = pooled_noise([*earlier, gains])
                theirs = self._holder_scores(trial)
                trial.won = self.goal.beats(trial.scores[trial.challenger], theirs, trial.paired, noise)
                if is_decided(gains, noise):
                    return
            if self.servers.seconds() > deadline:
                return

    async def _confirm(self, trial: Trial, winner: Candidate, plain: Candidate, deadline: float) -> None:
        """Run a number of rounds that does not depend on what they show, so that the plain interval holds."""
        groups = [[winner, plain]] if trial.paired else [[winner], [plain]]
        for index, loaded in enumerate(groups):
            await self.servers.load(loaded, math.inf)
            now = self.servers.seconds()
            groups_left = len(groups) - index
            until = now + (deadline - now) / groups_left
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

    def _holder_scores(self, trial: Trial) -> list[Score]:
        assert trial.holder
        return trial.scores.get(trial.holder) or self.scores_of(trial.holder)

    def _gains(self, trial: Trial) -> list[float]:
        return self.goal.gains(trial.scores[trial.challenger], self._holder_scores(trial), trial.paired)
