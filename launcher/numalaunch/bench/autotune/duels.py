"""Run one layout against another on a host, for no more rounds than it takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..tasks import in_turn
from .judging import CONFIRMATION, Duel, Goal, Score, is_decided, pooled_noise
from .layouts import Candidate

_ROUNDS_ALONE = 2
_LEAST_CONFIRMING_ROUNDS = 3


class Failed(Exception):
    """A layout did not start, died, or failed requests."""

    def __init__(self, candidate: Candidate, why: str) -> None:
        super().__init__(why)
        self.candidate = candidate


class OutOfTime(Exception):
    pass


class Host(Protocol):
    """All that the search knows of the world, so that a simulation can stand in for it."""

    starts: int

    def seconds(self) -> float:
        """Since this run began."""

    def fit_together(self, first: Candidate, second: Candidate) -> bool: ...

    async def load(self, candidates: Sequence[Candidate], seconds: float) -> None:
        """Stop all others, and start those of these that do not run. Raises Failed, or OutOfTime after `seconds`."""

    async def measure(self, candidate: Candidate, batch: str, label: str) -> Score:
        """One round, on the prompts of that batch. Raises Failed."""


@dataclass
class Referee:
    """A trial has at most `rounds` rounds, and the confirmation twice as many. `duels` are those that have ended."""

    host: Host
    goal: Goal
    rounds: int
    duels: list[Duel] = field(default_factory=list)

    async def hold(self, kind: str, challenger: Candidate, holder: Candidate | None, deadline: float) -> Duel:
        paired = holder is not None and self.host.fit_together(holder, challenger)
        duel = Duel(kind, challenger.name, holder.name if holder else None, paired)
        starts, began = self.host.starts, self.host.seconds()
        try:
            if kind == CONFIRMATION and holder:
                await self._confirm(duel, challenger, holder, deadline)
            else:
                await self._try(duel, [holder, challenger] if holder and paired else [challenger], deadline)
        except Failed as failure:
            duel.failures[failure.candidate.name] = str(failure)
            duel.won = kind == CONFIRMATION and failure.candidate is holder
        duel.starts, duel.seconds = self.host.starts - starts, self.host.seconds() - began
        return duel

    def scores_of(self, name: str) -> list[Score]:
        return [score for duel in self.duels for score in duel.scores.get(name, ())]

    async def _try(self, duel: Duel, loaded: Sequence[Candidate], deadline: float) -> None:
        """A holder that does not fit beside the challenger stands on its earlier rounds."""
        await self.host.load(loaded, deadline - self.host.seconds())
        duel.won = duel.holder is None
        earlier = [self._gains(each) for each in self.duels if each.holder and not each.failures]
        for number in range(self.rounds if duel.holder else min(self.rounds, _ROUNDS_ALONE)):
            await self._round(duel, loaded, number)
            if duel.holder:
                gains = self._gains(duel)
                noise = pooled_noise([*earlier, gains])
                duel.won = self.goal.beats(duel.scores[duel.challenger], self._holders(duel), duel.paired, noise)
                if is_decided(gains, noise):
                    return
            if self.host.seconds() > deadline:
                return

    async def _confirm(self, duel: Duel, winner: Candidate, plain: Candidate, deadline: float) -> None:
        """The number of rounds does not depend on what they show, so the plain interval holds."""
        groups = [[winner, plain]] if duel.paired else [[winner], [plain]]
        for index, loaded in enumerate(groups):
            await self.host.load(loaded, math.inf)
            until = self.host.seconds() + (deadline - self.host.seconds()) / (len(groups) - index)
            for number in range(max(_LEAST_CONFIRMING_ROUNDS, 2 * self.rounds)):
                if number >= _LEAST_CONFIRMING_ROUNDS and self.host.seconds() > until:
                    break
                await self._round(duel, loaded, number)
        duel.won = self.goal.confirmation(duel)[2]

    async def _round(self, duel: Duel, loaded: Sequence[Candidate], number: int) -> None:
        """No server gets a batch twice, since its prefix cache would remember it."""
        batch = f"duel {len(self.duels)}, round {number}"
        for candidate in in_turn(loaded, number):
            score = await self.host.measure(candidate, batch, f"{duel.kind} round {number + 1}")
            duel.scores.setdefault(candidate.name, []).append(score)

    def _holders(self, duel: Duel) -> list[Score]:
        assert duel.holder
        return duel.scores.get(duel.holder) or self.scores_of(duel.holder)

    def _gains(self, duel: Duel) -> list[float]:
        return self.goal.gains(duel.scores[duel.challenger], self._holders(duel), duel.paired)
