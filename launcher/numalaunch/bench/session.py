"""One use of `bench`, from the request to the last line on the terminal."""

import itertools
import time
from collections.abc import Sequence
from pathlib import Path

from jinja2 import TemplateError

from .. import __version__
from ..launch.process import say
from ..model.errors import LaunchError
from ..model.phrases import gibibytes, quoted
from .arms.base import Arm, Testbed
from .arms.compose import compose_arms
from .arms.local import ONE_AT_A_TIME, local_arms
from .arms.resources import FreeMemory, held_by
from .request import BenchRequest, base_url
from .results import charts, stored, wording
from .results.report import render_bench
from .results.stats import compare, compare_paired, is_precise
from .results.stored import CHART, DEFAULT, PLANNED, REPORT, RESULT, ArmResult, Comparison, Output, Result, Status
from .results.terminal import print_lines, print_table
from .tasks import in_turn

_SOME_FAILED = 1


def measure(request: BenchRequest) -> int:
    """Run the arms, save and show what they gave, and return the exit status."""
    output = Output.at(request.out, request.force)
    request.check()
    bench = _Bench(request, _arms(request, output))
    output.open()
    failure = bench.bed.run(bench.run_arms)
    found = bench.result(stored.status_after(failure), failure)
    try:
        _save(found, output)
    except LaunchError:
        _show(found, request.as_json, None)
        raise
    _show(found, request.as_json, output)
    if failure:
        raise failure
    judged = [arm for arm in found["arms"] if arm["name"] == PLANNED] or found["arms"]
    is_slow = wording.misses_bound(judged[0], request.load.max_latency)
    has_failures = any(arm["failures"] for arm in found["arms"])
    return _SOME_FAILED if is_slow or has_failures else 0


def show_saved(path: str, out: str | None, force: bool, as_json: bool) -> int:
    """Show the result in a file or a folder, and draw its report again if `out` is given."""
    file = Path(path)
    if file.is_dir():
        file /= RESULT
    found = stored.read_result(file)
    try:
        stored.dumps(found)
        render_bench(found)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, TemplateError):
        raise LaunchError(f"{quoted(path)} from --from is damaged; name a result.json as bench saved it") from None
    output = None if out is None else Output.at(out, force)
    if output:
        _save(found, output)
    _show(found, as_json, output)
    return 0


def _arms(request: BenchRequest, output: Output) -> list[Arm]:
    """Build the arms that were asked for. Nothing is started or written here."""
    if request.url is not None:
        bed = Testbed(request, output, request.key_for((), {}), machine=None)
        return [Arm(bed, "endpoint", base_url(request.url), {}, request.env)]
    if request.compose is not None:
        return compose_arms(request, Path(request.compose), output)
    return local_arms(request, output)


def _save(result: Result, output: Output) -> None:
    output.write({RESULT: stored.dumps(result), REPORT: render_bench(result), CHART: charts.throughput(result)})


def _show(result: Result, as_json: bool, output: Output | None) -> None:
    if result["arms"]:
        print_table(wording.columns(result), wording.rows(result), as_json)
        print_lines([wording.load_line(result), ""], as_json, "dim")
        for arm in result["arms"]:
            for remark in wording.remarks(arm, result["load"].get("max_latency")):
                print_lines([f"{arm['name']}: {remark.text}"], as_json, "yellow" if remark.warning else "dim")
        if result["comparisons"]:
            print_lines(["", *wording.verdicts(result)], as_json, "bold")
        print_lines(wording.cautions(result["arms"]), as_json, "yellow")
        if output:
            say(f"\nSaved {output.folder / RESULT} and {output.folder / REPORT}")
    if as_json:
        print(stored.dumps(result), end="")


class _Bench:
    """Runs the arms, and saves the result after each round, so that what has finished is kept whatever happens."""

    def __init__(self, request: BenchRequest, arms: Sequence[Arm]) -> None:
        self.request = request
        self.arms = arms
        self.bed = arms[0].bed
        self.memory = FreeMemory.on(self.bed.machine) if self.bed.machine else None
        self.started = stored.now()

    async def run_arms(self) -> None:
        groups = [self.arms] if self.request.takes_turns else [[arm] for arm in self.arms]
        for group in groups:
            for arm in group:
                await arm.prepare(asks_check=True)
                self._require_memory(len(group))
            await self._take_turns(group)
            self.bed.stop(group)

    def _require_memory(self, arms: int) -> None:
        """Refuse to load arms that cannot fit. A command seldom tells all that it needs, but a loaded arm does."""
        loaded = self.bed.loaded
        memory = self.memory
        held = [held_by(arm.pids.values()) for arm in loaded]
        needed = sum(held) + min(held) * (arms - len(loaded))
        if memory and len(loaded) < arms and needed > memory.size:
            raise LaunchError(
                f"the {loaded[-1].name} arm holds {gibibytes(held[-1])}, so {arms} arms need {gibibytes(needed)} "
                f"of memory, and {gibibytes(memory.size)} is free; {ONE_AT_A_TIME}"
            )

    async def _take_turns(self, arms: Sequence[Arm]) -> None:
        began = time.monotonic()
        for number in itertools.count(1):
            batch = f"round {number}"
            label = batch if self.request.precision else f"{batch} of {self.request.load.rounds}"
            for arm in in_turn(arms, number - 1):
                await arm.measure_round(batch, label)
                result = self.result("running")
                self.bed.output.write({RESULT: stored.dumps(result)})
            if self._is_enough(result["comparisons"], number, time.monotonic() - began):
                return

    def _is_enough(self, comparisons: Sequence[Comparison], rounds: int, seconds: float) -> bool:
        has_rounds = rounds >= self.request.load.rounds
        if not self.request.precision:
            return has_rounds
        after_another_round = seconds + seconds / rounds
        out_of_time = after_another_round > self.request.seconds_for_precision
        return out_of_time or (has_rounds and is_precise(comparisons, rounds, self.request.precision))

    def result(self, status: Status, failure: LaunchError | None = None) -> Result:
        request = self.request
        arms = [arm.result() for arm in self.arms if arm.rounds]
        measures = {arm["measure"] for arm in arms}
        measure: stored.Measure = "requests_per_second" if "requests_per_second" in measures else "tokens_per_second"
        comparisons = self._comparisons(arms, measure)
        load = {**request.load.stored(), "interleave": request.takes_turns}
        if request.precision:
            load |= {"precision": request.precision, "time_budget": request.seconds_for_precision}
        return {
            "schema": stored.SCHEMA,
            "kind": stored.KIND,
            "version": __version__,
            "started": self.started,
            "status": status,
            "error": str(failure) if failure else None,
            "measure": measure,
            "ratio": next((each["ratio"] for each in comparisons if each["baseline"] == DEFAULT), None),
            "mode": request.mode,
            "target": request.description,
            "host": self.bed.host,
            "load": load,
            "comparisons": comparisons,
            "arms": arms,
        }

    def _comparisons(self, arms: Sequence[ArmResult], measure: stored.Measure) -> list[Comparison]:
        rates = {arm["name"]: [each[measure] for each in arm["rounds"]] for arm in arms}
        planned = rates.pop(PLANNED, None)
        if not planned:
            return []
        if self.request.takes_turns:
            stops_early = bool(self.request.precision)
            return [compare_paired(PLANNED, planned, name, theirs, stops_early) for name, theirs in rates.items()]
        return [compare(PLANNED, planned, name, theirs) for name, theirs in rates.items()]
