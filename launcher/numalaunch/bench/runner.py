"""Run the arms, keep what has finished whatever happens, and stop all that was started."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from .. import __version__
from ..model.errors import LaunchError
from ..model.phrases import gibibytes
from .arm import Arm
from .comparison import Precision, compare, compare_paired
from .load import open_session
from .memory import Room, held_by
from .output import Output
from .progress import Progress
from .result import DEFAULT, KIND, PLANNED, SCHEMA, ArmResult, Comparison, HostFacts, Result, now
from .samples import Load
from .tasks import in_turn, run_to_end, status_after
from .trial import Trial, stop

ONE_AT_A_TIME = "leave out --interleave and --precision, or give the servers a smaller cache"


@dataclass
class Bench:
    arms: Sequence[Arm]
    mode: str
    target: str
    host: HostFacts | None
    room: Room | None
    load: Load
    interleave: bool
    precision: Precision | None
    api_key: str | None
    output: Output
    progress: Progress
    started: str = field(default_factory=now)
    trials: list[Trial] = field(default_factory=list)

    def run(self) -> tuple[Result, LaunchError | None]:
        """The result, and what cut it short."""
        self.output.open()
        with self.progress.shown():
            failure = run_to_end(self._run)
        return self._result(status_after(failure), failure), failure

    async def _run(self) -> None:
        async with open_session(self.api_key) as session:
            self.trials = [Trial(arm, self.load, session, self.progress) for arm in self.arms]
            for group in [self.trials] if self.interleave else [[trial] for trial in self.trials]:
                try:
                    for loaded, trial in enumerate(group):
                        await trial.prepare()
                        self._require_room(group[: loaded + 1], len(group))
                    await self._take_turns(group)
                finally:
                    stop(group)

    def _require_room(self, loaded: Sequence[Trial], arms: int) -> None:
        """A command seldom tells all that its server needs, but a loaded arm does."""
        held = [held_by(trial.pids.values()) for trial in loaded]
        needed = sum(held) + min(held) * (arms - len(loaded))
        if self.room and len(loaded) < arms and needed > self.room.size:
            raise LaunchError(
                f"the {loaded[-1].arm.name} arm holds {gibibytes(held[-1])}, so {arms} arms need {gibibytes(needed)} "
                f"of memory, and {gibibytes(self.room.size)} is free; {ONE_AT_A_TIME}"
            )

    async def _take_turns(self, trials: Sequence[Trial]) -> None:
        began = time.monotonic()
        for number in itertools.count(1):
            batch = f"round {number}"
            label = batch if self.precision else f"{batch} of {self.load.rounds}"
            for trial in in_turn(trials, number - 1):
                await trial.measure_round(batch, label, trials)
                result = self._result("running")
                self.output.save_json(result)
            if self._is_enough(result["comparisons"], number, time.monotonic() - began):
                return

    def _is_enough(self, comparisons: Sequence[Comparison], rounds: int, seconds: float) -> bool:
        if not self.precision:
            return rounds >= self.load.rounds
        precise = rounds >= self.load.rounds and self.precision.is_reached(comparisons, rounds)
        return precise or seconds + seconds / rounds > self.precision.seconds

    def _result(self, status: str, failure: LaunchError | None = None) -> Result:
        arms = [trial.result() for trial in self.trials if trial.rounds]
        comparisons = self._comparisons(arms)
        precision = (
            {"precision": self.precision.percent, "time_budget": self.precision.seconds} if self.precision else {}
        )
        return {
            "schema": SCHEMA,
            "kind": KIND,
            "version": __version__,
            "started": self.started,
            "status": status,
            "error": str(failure) if failure else None,
            "ratio": next((each["ratio"] for each in comparisons if each["baseline"] == DEFAULT), None),
            "mode": self.mode,
            "target": self.target,
            "host": self.host,
            "load": {**self.load.stored(), "interleave": self.interleave, **precision},
            "comparisons": comparisons,
            "arms": arms,
        }

    def _comparisons(self, arms: Sequence[ArmResult]) -> list[Comparison]:
        rates = {arm["name"]: [each["tokens_per_second"] for each in arm["rounds"]] for arm in arms}
        if not (planned := rates.pop(PLANNED, None)):
            return []
        if self.interleave:
            return [compare_paired(PLANNED, planned, *other, bool(self.precision)) for other in rates.items()]
        return [compare(PLANNED, planned, *other) for other in rates.items()]
