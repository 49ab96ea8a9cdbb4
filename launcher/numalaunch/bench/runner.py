"""Run the arms, keep what has finished whatever happens, and stop all that was started."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone

from .. import __version__
from ..model.errors import LaunchError
from .arm import Arm
from .load import open_session
from .output import Output
from .progress import Progress
from .result import DEFAULT, KIND, PLANNED, SCHEMA, ArmResult, Comparison, HostFacts, Result
from .samples import Load
from .stats import compare
from .trial import Trial

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class Bench:
    arms: Sequence[Arm]
    mode: str
    target: str
    host: HostFacts | None
    load: Load
    interleave: bool
    api_key: str | None
    output: Output
    progress: Progress
    started: str = field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds"))
    trials: list[Trial] = field(default_factory=list)
    stopped_by: int | None = None

    def run(self) -> tuple[Result, LaunchError | None]:
        """The result, and what cut it short."""
        failure = None
        self.output.open()
        try:
            with self.progress.shown():
                asyncio.run(self._run())
        except LaunchError as error:
            failure = error
        except asyncio.CancelledError:
            number = signal.Signals(self.stopped_by or signal.SIGINT)
            failure = LaunchError(f"interrupted by {number.name}; all that bench started is stopped", 128 + number)
        status = "complete" if not failure else "interrupted" if self.stopped_by else "failed"
        result = self._result(status, failure)
        self.output.save(result)
        return result, failure

    async def _run(self) -> None:
        task = asyncio.current_task()
        assert task
        for number in _STOP_SIGNALS:
            # Under nohup a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt, task, number)
        async with open_session(self.api_key) as session:
            self.trials = [Trial(arm, self.load, session, self.progress) for arm in self.arms]
            for group in [self.trials] if self.interleave else [[trial] for trial in self.trials]:
                try:
                    await self._take_turns(group)
                finally:
                    self._stop(group)

    def _interrupt(self, task: asyncio.Task[object], number: int) -> None:
        if self.stopped_by is None:
            self.stopped_by = number
            task.cancel()

    async def _take_turns(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            await trial.prepare()
        for number in range(self.load.rounds):
            # Each arm goes first in turn, so that a drift in the machine's speed favours none.
            first = number % len(trials)
            for trial in (*trials[first:], *trials[:first]):
                await trial.measure_round()
                self.output.save_json(self._result("running"))

    def _stop(self, trials: Sequence[Trial]) -> None:
        running = [trial.arm for trial in trials if trial.arm.supervisor.processes]
        for arm in running:
            arm.supervisor.let_go()
        for arm in running:
            with self.progress.step(f"stopping the {arm.name} arm"):
                arm.supervisor.stop()

    def _result(self, status: str, failure: LaunchError | None = None) -> Result:
        arms = [trial.result() for trial in self.trials if trial.rounds]
        comparisons = _comparisons(arms)
        load = {name: value for name, value in asdict(self.load).items() if name not in ("model", "extra_body")}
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
            "load": {**load, "interleave": self.interleave},
            "comparisons": comparisons,
            "arms": arms,
        }


def _comparisons(arms: Sequence[ArmResult]) -> list[Comparison]:
    rates = {arm["name"]: [each["tokens_per_second"] for each in arm["rounds"]] for arm in arms}
    planned = rates.pop(PLANNED, None)
    return [compare(PLANNED, planned, name, theirs) for name, theirs in rates.items()] if planned else []
