"""Choose which layout to try next, and when to stop. It starts and reads nothing itself: a Host does.

The best layout so far is varied in one choice at a time. Along each line speed is taken to rise to one peak, so a
layout that loses rules out all beyond it. The winner then meets the plain plan again, on fresh rounds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from .duels import OutOfTime, Referee
from .judging import CONFIRMATION, TRIAL, Duel
from .layouts import Candidate
from .space import Space

ENDED, OUT_OF_STARTS, OUT_OF_TIME, NOTHING_RUNS = "no-better-neighbour", "max-starts", "time-budget", "nothing-runs"
_GOLDEN_SECTION = 0.382
_MOST_FAILURES_WITHOUT_A_SUCCESS = 3


class _Stop(Exception):
    pass


@dataclass
class Search:
    """A duel in `earlier` is not held again. The same results lead to the same choices, so a search can resume."""

    space: Space
    referee: Referee
    most_starts: int
    seconds: float
    earlier: Sequence[Duel] = ()
    on_duel: Callable[[Duel], None] = lambda _: None
    tried: list[Candidate] = field(default_factory=list)
    # Each has beaten the one before it.
    holders: list[Candidate] = field(default_factory=list)
    stopped_by: str | None = None

    async def run(self) -> Candidate | None:
        """The layout to use, or None if none runs."""
        plain = self.space.plain
        while True:
            self.stopped_by = await self._explore()
            if len(self.holders) < 2 or plain not in self.holders:
                return self.holders[-1] if self.holders else None
            duel = await self._duel(CONFIRMATION, self.holders[-1], plain, self.seconds)
            if not duel.failures:
                return self.holders[-1] if duel.won else plain

    async def _explore(self) -> str:
        """Why it ended."""
        try:
            if not self.tried:
                await self._challenge(self.space.plain)
            await self._climb()
        except _Stop as stop:
            return str(stop)
        except OutOfTime:
            return OUT_OF_TIME
        return ENDED if self.holders else NOTHING_RUNS

    async def _climb(self) -> None:
        """The first pass takes long strides. Later ones ask whether its changes have moved a peak by a step."""
        stride = _GOLDEN_SECTION
        while True:
            before = len(self.referee.duels)
            for line in self.space.lines.values():
                candidates = self.space.along(line, self._best())
                while challenger := _next_on(candidates, self._best(), self._settled(), stride):
                    await self._challenge(challenger)
            if len(self.referee.duels) == before:
                return
            stride = 0

    def _best(self) -> Candidate:
        return self.holders[-1] if self.holders else self.space.plain

    def _settled(self) -> list[Candidate]:
        """A layout that lost to one that has failed since gets another chance."""
        duels = self.referee.duels
        failed = {name for duel in duels for name in duel.failures}
        names = failed | {duel.challenger for duel in duels if duel.holder not in failed}
        return [each for each in self.tried if each.name in names]

    async def _challenge(self, challenger: Candidate) -> None:
        # The confirmation starts the plain plan again, and the winner too if it had to make room.
        confirming = 1 if all(duel.paired for duel in self.referee.duels if duel.holder) else 2
        if self.tried and len(self.referee.duels) + 1 + confirming > self.most_starts:
            raise _Stop(OUT_OF_STARTS)
        if not self.holders and len(self.tried) >= _MOST_FAILURES_WITHOUT_A_SUCCESS:
            raise _Stop(NOTHING_RUNS)
        holder = self.holders[-1] if self.holders else None
        start, each_round = pace_of(self.referee.duels) or (0, 0)
        confirmation = start + 4 * self.referee.rounds * each_round
        deadline = self.seconds - min(confirmation, self.seconds / 2)
        duel = await self._duel(TRIAL, challenger, holder, deadline, expected=start + 2 * each_round)
        if challenger not in self.tried:
            self.tried.append(challenger)
        if duel.won:
            self.holders.append(challenger)

    async def _duel(
        self, kind: str, challenger: Candidate, holder: Candidate | None, deadline: float, expected: float = 0
    ) -> Duel:
        sides = kind, challenger.name, holder.name if holder else None
        duel = next((each for each in self.earlier if (each.kind, each.challenger, each.holder) == sides), None)
        if duel is None:
            if kind == TRIAL and self.referee.host.seconds() + expected > deadline:
                raise OutOfTime
            duel = await self.referee.hold(kind, challenger, holder, deadline)
        self.referee.duels.append(duel)
        self.holders = [each for each in self.holders if each.name not in duel.failures]
        self.on_duel(duel)
        return duel


def pace_of(duels: Sequence[Duel]) -> tuple[float, float] | None:
    """The seconds that a start and a round have taken, once there has been a round."""
    rounds = [score.seconds for duel in duels for scores in duel.scores.values() for score in scores]
    starts = sum(duel.starts for duel in duels)
    if not rounds or not starts:
        return None
    return max(0, sum(duel.seconds for duel in duels) - sum(rounds)) / starts, fmean(rounds)


def _next_on(
    line: Sequence[Candidate], best: Candidate, settled: Sequence[Candidate], stride: float
) -> Candidate | None:
    """In the wider of the two gaps between the best and what has lost on either side of it."""
    if best not in line:
        return None
    at = line.index(best)
    walls = [-1, *(index for index, each in enumerate(line) if each in settled and each is not best), len(line)]
    below, above = max(wall for wall in walls if wall < at) - at, min(wall for wall in walls if wall > at) - at
    gap = above if above >= -below else below
    if abs(gap) < 2:
        return None
    step = max(1, round(abs(gap) * stride))
    return line[at + step if gap > 0 else at - step]
