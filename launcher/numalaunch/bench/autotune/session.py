"""One use of `autotune`: its real servers, and its search from the request to the last line on the terminal."""

import asyncio
import math
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

from ... import __version__
from ...config.settings import read_options
from ...engines.registry import ENGINE_OPTION
from ...launch.process import say
from ...model.cpuset import NO_CPUS
from ...model.errors import LaunchError
from ...model.options import RANKS, Given
from ...model.parsers import whole
from ...model.phrases import plural
from ...replicas.folder import require_absent
from ...replicas.shares import read_replicas, warnings_of
from ...replicas.values import MOST_REPLICAS
from ...system.files import remove
from ...system.probe import probe
from ...system.reader import LiveReader
from ..arms.base import Testbed
from ..arms.local import LocalArm, launcher_prefixes
from ..arms.resources import FreeMemory, MemoryNeed, choose_ports, held_by, peak_memory
from ..request import TuneRequest
from ..results.stats import summarize
from ..results.stored import REPORT, RESULT, Output, Status, dumps, now, status_after
from ..results.terminal import print_lines
from .layouts import Candidate, Layout, LayoutPlanner, Space
from .result import KIND, SCHEMA, SETTINGS, Document, fingerprint_of, outcome, read_trials, settings_text
from .search import Search
from .summary import estimate, estimate_line, forecast, forecast_lines, print_search, render_search, trial_line
from .trials import Goal, LayoutFailed, OutOfTime, Score, Trial, TrialRunner

_MISSES_THE_BOUND = 1


def tune(request: TuneRequest, dry_run: bool) -> int:
    """Run, resume or forecast the search, and return the exit status."""
    output = Output(Path(request.out))
    tuning = Tuning(request, output)
    if not request.force and os.path.lexists(output.folder / RESULT):
        tuning.search.earlier = read_trials(output.folder / RESULT, tuning.heading["fingerprint"])
    elif not request.force:
        require_absent(output.folder, (SETTINGS, REPORT))
    if dry_run:
        result = tuning.heading | forecast(tuning.search, request.load)
        failure = None
        print_lines(forecast_lines(result), stderr=request.as_json)
    else:
        result, failure = tuning.run()
    if request.as_json:
        print(dumps(result), end="")
    if failure:
        raise failure
    return 0 if dry_run or result["winner"]["within_bounds"] else _MISSES_THE_BOUND


class Tuning:
    """A search that is ready to run. `heading` is the part of the JSON that is known beforehand."""

    def __init__(self, request: TuneRequest, output: Output) -> None:
        """Check the request and lay out its search. Nothing is started or written here."""
        request.check_command()
        request.check_load()
        load = request.load
        planner = _planner(request)
        plain = planner.plain
        if shortage := planner.memory.shortage(MemoryNeed(plain.need.private, plain.need.mapped)):
            raise LaunchError(f"the memory is too small for {plain.name}: {shortage}; give the server a smaller cache")
        confined = plain.plans[0].allowed if "cpus" in plain.flags else NO_CPUS
        self.bed = Testbed(request, output, request.key_for(request.command, request.env), planner.machine, confined)
        for note in warnings_of(plain.plans):
            self.bed.progress.warn(f"the plain plan: {note.message} [{note.code}]")
        goal = Goal(request.max_first_token, request.max_between_tokens, bool(load.rate), load.max_latency)
        space = Space(planner, fixed_replicas=request.replicas is not None)
        runner = TrialRunner(LocalServers(self.bed, planner.memory), goal, load.rounds)
        self.search = Search(space, runner, request.max_starts, request.time_budget, on_trial=self._note)
        self.winner: Candidate | None = None
        assert self.bed.host
        self.heading: Document = {
            "schema": SCHEMA,
            "kind": KIND,
            "version": __version__,
            "started": now(),
            "target": request.description,
            "fingerprint": fingerprint_of(space, request.replicas, load, goal, self.bed.host),
            "host": self.bed.host,
            "load": load.stored(),
            "goal": asdict(goal),
        }

    def run(self) -> tuple[Document, LaunchError | None]:
        """Run the search, show and save its result, and return that with what cut it short."""
        output = self.bed.output
        output.open()
        if not self.search.earlier:
            remove(str(output.folder / SETTINGS))  # it would pass for the result of this search
        failure = self.bed.run(self._search)
        result = self._result(status_after(failure), failure)
        if result["layouts"]:
            print_search(result, stderr=self.bed.request.as_json)
        files = {RESULT: dumps(result), REPORT: render_search(result)}
        if self.winner:
            files[SETTINGS] = settings_text(result)
        output.write(files)
        if self.winner:
            say(f"\nSaved {output.folder / SETTINGS} and {output.folder / REPORT}")
        elif result["status"] == "interrupted":
            say("\nRun the same command again to resume.")
        return result, failure

    async def _search(self) -> None:
        search = self.search
        self.winner = await search.run()
        if not self.winner:
            failures = [why for trial in search.runner.trials for why in trial.failures.values()]
            if search.stopped_by == "time-budget" and not failures:
                raise LaunchError(f"{search.seconds:g} s from --time-budget ended before any round; raise it")
            raise LaunchError(f"no layout ran. The first to fail: {failures[0]}")

    def _note(self, trial: Trial) -> None:
        """Save the result so far, and tell the user how a trial ended."""
        search = self.search
        progress = self.bed.progress
        if trial in search.earlier:
            progress.say(f"From the earlier run: {trial_line(trial)}")
            return
        self.bed.output.write({RESULT: dumps(self._result("running", None))})
        progress.say(f"== {trial_line(trial)}")
        if trial.won and not trial.holder:
            progress.say(estimate_line(estimate(search, self.bed.request.load)))

    def _result(self, status: Status, failure: LaunchError | None) -> Document:
        ending = {"status": status, "error": str(failure) if failure else None}
        return self.heading | ending | outcome(self.search, self.winner)


def _planner(request: TuneRequest) -> LayoutPlanner:
    flags = read_options(request.flags, request.env, ENGINE_OPTION)[0].as_flags()
    flags.pop("replica", None)
    env = request.server_env
    load = request.load
    reader = LiveReader()
    ranks = flags["ranks"].parse(whole(1)) if "ranks" in flags else 1
    plain = Layout(request.replicas or 1, ranks)
    command = [word.replace(RANKS, str(plain.ranks)) for word in request.command]
    machine = probe(reader, affinity=read_replicas(flags, command, env, 1, live=True)[0].before.affinity)
    in_flight = load.requests if load.rate else min(load.requests, load.concurrency)
    most_replicas = max(min(MOST_REPLICAS, in_flight), plain.replicas)
    return LayoutPlanner(machine, reader, FreeMemory.on(machine), flags, request.command, env, most_replicas, plain)


@dataclass
class LocalServers:
    """The servers of a real search: each layout is an arm of local replicas behind nginx."""

    bed: Testbed
    memory: FreeMemory
    starts: int = 0
    began: float = field(default_factory=time.monotonic)
    loaded: dict[Candidate, LocalArm] = field(default_factory=dict)
    # The most memory that a worker has been seen to hold.
    worker_bytes: int = 0

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def fit_together(self, first: Candidate, second: Candidate) -> bool:
        """Tell whether both can be loaded at once. Both fill the first node, and a full node kills a bound worker."""
        if first.job.workload.accelerated:
            return False
        nodes = self.memory.nodes
        size = (self.memory.size - first.need.mapped) / nodes

        def on_first_node(each: Candidate) -> float:
            known = (each.need.private + each.need.nodes * size) / each.workers
            return max(known, self.worker_bytes) * math.ceil(each.workers / nodes)

        return on_first_node(first) + on_first_node(second) < size

    async def load(self, candidates: Sequence[Candidate], seconds: float) -> None:
        self._keep_only(candidates)
        try:
            await asyncio.wait_for(self._start(candidates), None if seconds == math.inf else seconds)
        except asyncio.TimeoutError:
            raise OutOfTime from None

    async def measure(self, candidate: Candidate, batch: str, label: str) -> Score:
        arm = self.loaded[candidate]
        try:
            await arm.measure_round(batch, label)
            samples = arm.rounds.pop()
            figures = summarize([samples])
            if figures["failures"]:
                raise LaunchError(f"{plural(figures['failures'], 'request')} failed: {next(iter(figures['errors']))}")
        except LaunchError as error:
            self._keep_only([each for each in self.loaded if each is not candidate])
            raise LayoutFailed(candidate, str(error)) from None
        self.worker_bytes = max(self.worker_bytes, held_by(arm.pids.values()) // candidate.workers)
        first = figures["time_to_first_token"]
        between = figures["time_between_tokens"]
        whole = figures["request_latency"]
        assert whole
        return Score(
            tokens_per_second=figures["tokens_per_second"] if figures["measure"] == "tokens_per_second" else 0,
            requests_per_second=figures["requests_per_second"],
            first_token=(first or whole)["p99"],
            between_tokens=between["p99"] if between else 0,
            request_latency=whole["p99"],
            request_seconds=fmean(sample.ended - sample.started for sample in samples),
            other_work=arm.other_work[-1],
            repeated_requests=arm.repeated[-1],
            short_answers=figures["short_answers"],
            peak_memory_bytes=peak_memory(arm.pids.values()),
            seconds=figures["rounds"][0]["seconds"],
        )

    def _keep_only(self, candidates: Sequence[Candidate]) -> None:
        self.bed.stop([self.loaded.pop(each) for each in list(self.loaded) if each not in candidates])

    async def _start(self, candidates: Sequence[Candidate]) -> None:
        for candidate in candidates:
            if candidate in self.loaded:
                continue
            count = len(candidate.plans)
            # --strict has judged the plans. A launch would also warn of the layout that is loaded beside this one.
            prefixes = launcher_prefixes({**candidate.flags, "strict": Given("false", "--strict")}, count)
            commands = [[*prefix, *candidate.command] for prefix in prefixes]
            assert candidate.job.engine
            arm = LocalArm(self.bed, candidate.name, candidate.job.engine, commands, choose_ports(1 + count, None))
            self.starts += 1
            try:
                await arm.prepare(asks_check=False)
            except BaseException as error:
                self.bed.stop([arm])
                if isinstance(error, LaunchError):
                    raise LayoutFailed(candidate, str(error)) from None
                raise
            self.loaded[candidate] = arm
