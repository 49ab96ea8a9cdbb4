"""Choose which layout to try next, and when to stop. It starts and reads nothing itself: its Servers do.

The best layout so far is varied in one choice at a time. Along each line speed is taken to rise to one peak, so a
layout that loses rules out all beyond it. The winner then meets the plain plan again, on fresh rounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from .layouts import Candidate, Space
from .trials import OutOfTime, Trial, TrialKind, TrialRunner, all_scores

StopReason = Literal["no-better-neighbour", "max-starts", "time-budget", "nothing-runs"]
_GOLDEN_SECTION = 0.382
_MOST_FAILURES_WITHOUT_A_SUCCESS = 3


class _Stop(Exception):
    def __init__(self, reason: StopReason) -> None:
        self.reason = reason


@dataclass
class Search:
    """One search. The same results lead to the same choices, so it resumes by not running `earlier` trials again."""

    space: Space
    runner: TrialRunner
    most_starts: int
    seconds: float
    earlier: Sequence[Trial] = ()
    on_trial: Callable[[Trial], None] = lambda _: None
    tried: list[Candidate] = field(default_factory=list)
    # Each has beaten the one before it.
    holders: list[Candidate] = field(default_factory=list)
    stopped_by: StopReason | None = None

    async def run(self) -> Candidate | None:
        """Search, and return the layout to use, or None if none runs."""
        plain = self.space.plain
        while True:
            self.stopped_by = await self._explore()
            needs_confirming = len(self.holders) > 1 and plain in self.holders
            if not needs_confirming:
                return self.holders[-1] if self.holders else None
            trial = await self._trial("confirmation", self.holders[-1], plain, self.seconds)
            if not trial.failures:
                return self.holders[-1] if trial.won else plain

    async def _explore(self) -> StopReason:
        """Try layouts until something ends the search, and return what did."""
        try:
            if not self.tried:
                await self._challenge(self.space.plain)
            await self._climb()
        except _Stop as stop:
            return stop.reason
        except OutOfTime:
            return "time-budget"
        return "no-better-neighbour" if self.holders else "nothing-runs"

    async def _climb(self) -> None:
        """Walk each line from the best layout: first in long strides, then in single steps, as a peak may move."""
        stride = _GOLDEN_SECTION
        lines = self.space.lines
        rounds = all_scores(self.earlier)
        if rounds and not rounds[0].peak_memory_bytes:  # a release that tried no allocators began this search
            lines = {name: line for name, line in lines.items() if name in self.space.open_choices}
        while True:
            before = len(self.runner.trials)
            for line in lines.values():
                candidates = self.space.along(line, self._best())
                while challenger := _next_on(candidates, self._best(), self._settled(), stride):
                    await self._challenge(challenger)
            if len(self.runner.trials) == before:
                return
            stride = 0

    def _best(self) -> Candidate:
        return self.holders[-1] if self.holders else self.space.plain

    def _settled(self) -> list[Candidate]:
        """Return the layouts that need no more trials. One whose better has failed since gets another chance."""
        trials = self.runner.trials
        failed = {name for trial in trials for name in trial.failures}
        names = failed | {trial.challenger for trial in trials if trial.holder not in failed}
        return [each for each in self.tried if each.name in names]

    async def _challenge(self, challenger: Candidate) -> None:
        """Try a layout against the best so far, if that leaves the starts and the time for a confirmation."""
        # The confirmation starts the plain plan again, and the winner too if it had to make room.
        always_paired = all(trial.paired for trial in self.runner.trials if trial.holder)
        confirming_starts = 1 if always_paired else 2
        if self.tried and len(self.runner.trials) + 1 + confirming_starts > self.most_starts:
            raise _Stop("max-starts")
        if not self.holders and len(self.tried) >= _MOST_FAILURES_WITHOUT_A_SUCCESS:
            raise _Stop("nothing-runs")
        holder = self.holders[-1] if self.holders else None
        start, each_round = pace_of(self.runner.trials) or (0, 0)
        confirmation = start + 4 * self.runner.rounds * each_round
        deadline = self.seconds - min(confirmation, self.seconds / 2)
        trial = await self._trial("trial", challenger, holder, deadline, expected=start + 2 * each_round)
        if challenger not in self.tried:
            self.tried.append(challenger)
        if trial.won:
            self.holders.append(challenger)

    async def _trial(
        self, kind: TrialKind, challenger: Candidate, holder: Candidate | None, deadline: float, expected: float = 0
    ) -> Trial:
        """Take the trial from the earlier run, or else run it, and record it. `expected` is the least it takes."""
        sides = kind, challenger.name, holder.name if holder else None
        trial = next((each for each in self.earlier if (each.kind, each.challenger, each.holder) == sides), None)
        if trial is None:
            if kind == "trial" and self.runner.servers.seconds() + expected > deadline:
                raise OutOfTime
            trial = await self.runner.run(kind, challenger, holder, deadline)
        self.runner.trials.append(trial)
        self.holders = [each for each in self.holders if each.name not in trial.failures]
        self.on_trial(trial)
        return trial


def pace_of(trials: Sequence[Trial]) -> tuple[float, float] | None:
    """Return the mean seconds of a start and of a round, once there has been a round."""
    rounds = [score.seconds for score in all_scores(trials)]
    starts = sum(trial.starts for trial in trials)
    if not rounds or not starts:
        return None
    starting_seconds = max(0, sum(trial.seconds for trial in trials) - sum(rounds))
    return starting_seconds / starts, fmean(rounds)


def _next_on(
    line: Sequence[Candidate], best: Candidate, settled: Sequence[Candidate], stride: float
) -> Candidate | None:
    """Return the next layout to try, from the wider of the two gaps between the best and what has lost beside it."""
    if best not in line:
        return None
    at = line.index(best)
    walls = [-1, *(index for index, each in enumerate(line) if each in settled and each is not best), len(line)]
    below = at - max(wall for wall in walls if wall < at)
    above = min(wall for wall in walls if wall > at) - at
    gap = max(below, above)
    if gap < 2:
        return None
    step = max(1, round(gap * stride))
    return line[at + step if above >= below else at - step]
