"""One use of `bench`, from the request to the last line on the terminal."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import TemplateError

from .. import __version__
from ..launch.process import say
from ..model.errors import LaunchError
from ..model.phrases import gibibytes, quoted
from .arms.resources import held_by
from .arms.run import ArmRun, stop_arms
from .load.client import open_session
from .results import charts, wording
from .results.report import render_bench
from .results.stats import compare, compare_paired
from .results.stored import (
    CHART,
    DEFAULT,
    KIND,
    PLANNED,
    REPORT,
    RESULT,
    SCHEMA,
    ArmResult,
    Comparison,
    Output,
    Result,
    Status,
    dumps,
    now,
    print_json,
    read_result,
    status_after,
)
from .results.terminal import Progress, print_lines, print_table
from .setup import ONE_AT_A_TIME, BenchRequest, Target, build_target
from .tasks import in_turn, run_to_end

_SOME_FAILED = 1


def measure(request: BenchRequest, out: str | None, force: bool, as_json: bool) -> int:
    output = Output.at(out, force)
    progress = Progress(quiet="quiet" in request.flags)
    target = build_target(request, output.logs, progress)
    found, failure = _Bench(request, target, output, progress).run()
    try:
        _save(found, output)
    except LaunchError:
        _show(found, as_json, None)
        raise
    _show(found, as_json, output)
    if failure:
        raise failure
    return _SOME_FAILED if any(arm["failures"] for arm in found["arms"]) else 0


def show_saved(path: str, out: str | None, force: bool, as_json: bool) -> int:
    found = read_result(Path(path) / RESULT if Path(path).is_dir() else Path(path))
    try:
        dumps(found)
        render_bench(found)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, TemplateError):
        raise LaunchError(f"{quoted(path)} from --from is damaged; name a result.json as bench saved it") from None
    output = None if out is None else Output.at(out, force)
    if output:
        _save(found, output)
    _show(found, as_json, output)
    return 0


def _save(result: Result, output: Output) -> None:
    output.write({RESULT: dumps(result), REPORT: render_bench(result), CHART: charts.throughput(result)})


def _show(result: Result, as_json: bool, output: Output | None) -> None:
    if result["arms"]:
        print_table(wording.COLUMNS, (row for arm in result["arms"] for row in wording.rows(arm)), as_json)
        print_lines([wording.load_line(result), ""], as_json, "dim")
        for arm in result["arms"]:
            for remark in wording.remarks(arm):
                print_lines([f"{arm['name']}: {remark.text}"], as_json, "yellow" if remark.warning else "dim")
        if result["comparisons"]:
            print_lines(["", *wording.verdicts(result)], as_json, "bold")
        if output:
            say(f"\nSaved {output.folder / RESULT} and {output.folder / REPORT}")
    if as_json:
        print_json(result)


@dataclass
class _Bench:
    """Runs the arms, keeps what has finished whatever happens, and stops all that it started."""

    request: BenchRequest
    target: Target
    output: Output
    progress: Progress
    started: str = field(default_factory=now)
    runs: list[ArmRun] = field(default_factory=list)

    def run(self) -> tuple[Result, LaunchError | None]:
        """Run the arms, and return the result and what cut it short."""
        self.output.open()
        with self.progress.shown():
            failure = run_to_end(self._run)
        return self._result(status_after(failure), failure), failure

    async def _run(self) -> None:
        async with open_session(self.target.api_key) as session:
            self.runs = [ArmRun(arm, self.request.load, session, self.progress) for arm in self.target.arms]
            groups = [self.runs] if self.request.takes_turns else [[run] for run in self.runs]
            for group in groups:
                try:
                    for loaded, run in enumerate(group):
                        await run.prepare()
                        self._require_memory(group[: loaded + 1], len(group))
                    await self._take_turns(group)
                finally:
                    stop_arms(group)

    def _require_memory(self, loaded: Sequence[ArmRun], arms: int) -> None:
        """Refuse to load arms that cannot fit. A command seldom tells all that it needs, but a loaded arm does."""
        held = [held_by(run.pids.values()) for run in loaded]
        needed = sum(held) + min(held) * (arms - len(loaded))
        memory = self.target.memory
        if memory and len(loaded) < arms and needed > memory.size:
            raise LaunchError(
                f"the {loaded[-1].arm.name} arm holds {gibibytes(held[-1])}, so {arms} arms need {gibibytes(needed)} "
                f"of memory, and {gibibytes(memory.size)} is free; {ONE_AT_A_TIME}"
            )

    async def _take_turns(self, runs: Sequence[ArmRun]) -> None:
        began = time.monotonic()
        for number in itertools.count(1):
            batch = f"round {number}"
            label = batch if self.request.precision else f"{batch} of {self.request.load.rounds}"
            for run in in_turn(runs, number - 1):
                await run.measure_round(batch, label, runs)
                result = self._result("running")
                self.output.write({RESULT: dumps(result)})
            if self._is_enough(result["comparisons"], number, time.monotonic() - began):
                return

    def _is_enough(self, comparisons: Sequence[Comparison], rounds: int, seconds: float) -> bool:
        has_rounds = rounds >= self.request.load.rounds
        if not (precision := self.request.wanted_precision):
            return has_rounds
        out_of_time = seconds + seconds / rounds > precision.seconds
        return out_of_time or (has_rounds and precision.is_reached(comparisons, rounds))

    def _result(self, status: Status, failure: LaunchError | None = None) -> Result:
        arms = [run.result() for run in self.runs if run.rounds]
        comparisons = self._comparisons(arms)
        load = {**self.request.load.stored(), "interleave": self.request.takes_turns}
        if precision := self.request.wanted_precision:
            load |= {"precision": precision.percent, "time_budget": precision.seconds}
        return {
            "schema": SCHEMA,
            "kind": KIND,
            "version": __version__,
            "started": self.started,
            "status": status,
            "error": str(failure) if failure else None,
            "ratio": next((each["ratio"] for each in comparisons if each["baseline"] == DEFAULT), None),
            "mode": self.target.mode,
            "target": self.target.description,
            "host": self.target.host,
            "load": load,
            "comparisons": comparisons,
            "arms": arms,
        }

    def _comparisons(self, arms: Sequence[ArmResult]) -> list[Comparison]:
        rates = {arm["name"]: [each["tokens_per_second"] for each in arm["rounds"]] for arm in arms}
        if not (planned := rates.pop(PLANNED, None)):
            return []
        if self.request.takes_turns:
            return [compare_paired(PLANNED, planned, *other, bool(self.request.precision)) for other in rates.items()]
        return [compare(PLANNED, planned, *other) for other in rates.items()]
