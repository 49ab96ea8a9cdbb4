"""One use of `autotune`, from the request to the last line on the terminal."""

from __future__ import annotations

import os
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from ... import __version__
from ...config.settings import read_flags
from ...launch.process import say
from ...model.cpuset import NO_CPUS
from ...model.errors import LaunchError
from ...model.parsers import whole
from ...model.redact import redact_command
from ...replicas.folder import require_absent
from ...replicas.shares import read_replicas, warnings_of
from ...replicas.values import MOST_REPLICAS
from ...system.files import remove
from ...system.probe import probe
from ...system.reader import LiveReader
from ..arms.local import ArmBuilder
from ..arms.resources import FreeMemory, MemoryNeed
from ..request import Request
from ..results.stored import REPORT, RESULT, Output, Status, dumps, host_facts, now, print_json, status_after
from ..results.terminal import Progress, print_lines
from ..tasks import run_to_end
from .layouts import RANKS, Candidate, Layout, LayoutPlanner
from .result import KIND, SCHEMA, SETTINGS, Document, fingerprint_of, outcome, read_trials, settings_text
from .search import Search
from .servers import LocalServers
from .space import Space
from .summary import estimate, estimate_line, forecast, forecast_lines, print_search, render_search, trial_line
from .trials import Goal, Trial, TrialRunner

_MISSES_THE_BOUND = 1


@dataclass(frozen=True)
class TuneRequest(Request):
    replicas: int | None
    max_first_token: float | None
    max_between_tokens: float | None
    max_starts: int
    time_budget: float


@dataclass(frozen=True)
class Tuning:
    """A search that is ready to run. `heading` is the part of the JSON that is known beforehand."""

    search: Search
    servers: LocalServers
    api_key: str | None
    heading: Document


def prepare(request: TuneRequest, logs: Path, progress: Progress) -> Tuning:
    """Check the request and lay out its search. Nothing is started or written here."""
    request.check_command()
    request.check_load()
    planner, load = _planner(request), request.load
    plain, machine = planner.plain, planner.machine
    if shortage := planner.memory.shortage(MemoryNeed(plain.need.private, plain.need.mapped)):
        raise LaunchError(f"the memory is too small for {plain.name}: {shortage}; give the server a smaller cache")
    for note in warnings_of(plain.plans):
        progress.warn(f"the plain plan: {note.message} [{note.code}]")
    assert plain.job.engine
    confined = plain.plans[0].allowed if "cpus" in plain.flags else NO_CPUS
    servers = LocalServers(ArmBuilder(request, plain.job.engine, machine, confined, logs), planner.memory, progress)
    goal = Goal(request.max_first_token, request.max_between_tokens, bool(load.rate))
    space = Space(planner, fixed_replicas=request.replicas is not None)
    facts = host_facts(machine, confined)
    heading = {
        "schema": SCHEMA,
        "kind": KIND,
        "version": __version__,
        "started": now(),
        "target": shlex.join(redact_command(request.command)),
        "fingerprint": fingerprint_of(space, request.replicas, load, goal, facts),
        "host": facts,
        "load": load.stored(),
        "goal": asdict(goal),
    }
    search = Search(space, TrialRunner(servers, goal, load.rounds), request.max_starts, request.time_budget)
    return Tuning(search, servers, request.key_for(request.command, request.env), heading)


def _planner(request: TuneRequest) -> LayoutPlanner:
    flags = {name: given for name, given in read_flags(request.flags, request.env).items() if name != "replica"}
    env, load, reader = request.server_env, request.load, LiveReader()
    plain = Layout(request.replicas or 1, flags["ranks"].parse(whole(1)) if "ranks" in flags else 1)
    command = [word.replace(RANKS, str(plain.ranks)) for word in request.command]
    machine = probe(reader, affinity=read_replicas(flags, command, env, 1, live=True)[0].before.affinity)
    busy = min(MOST_REPLICAS, load.requests, load.requests if load.rate else load.concurrency)
    most_replicas = max(busy, plain.replicas)
    return LayoutPlanner(machine, reader, FreeMemory.on(machine), flags, request.command, env, most_replicas, plain)


def tune(request: TuneRequest, out: str, force: bool, dry_run: bool, as_json: bool) -> int:
    output = Output(Path(out))
    tuning = prepare(request, output.logs, Progress(quiet="quiet" in request.flags))
    if not force and os.path.lexists(output.folder / RESULT):
        tuning.search.earlier = read_trials(output.folder / RESULT, tuning.heading["fingerprint"])
    elif not force:
        require_absent(output.folder, (SETTINGS, REPORT))
    if dry_run:
        result, failure = tuning.heading | forecast(tuning.search, request.load), None
        print_lines(forecast_lines(result), stderr=as_json)
    else:
        result, failure = _Run(tuning, output).to_end(as_json)
    if as_json:
        print_json(result)
    if failure:
        raise failure
    return 0 if dry_run or result["winner"]["within_bounds"] else _MISSES_THE_BOUND


@dataclass
class _Run:
    tuning: Tuning
    output: Output
    winner: Candidate | None = None

    def to_end(self, as_json: bool) -> tuple[Document, LaunchError | None]:
        self.output.open()
        if not self.tuning.search.earlier:
            remove(str(self.output.folder / SETTINGS))  # it would pass for the result of this search
        self.tuning.search.on_trial = self._note
        with self.tuning.servers.progress.shown():
            failure = run_to_end(self._search)
        result = self._result(status_after(failure), failure)
        if result["layouts"]:
            print_search(result, stderr=as_json)
        files = {RESULT: dumps(result), REPORT: render_search(result)}
        if self.winner:
            files[SETTINGS] = settings_text(result)
        self.output.write(files)
        if self.winner:
            say(f"\nSaved {self.output.folder / SETTINGS} and {self.output.folder / REPORT}")
        elif result["status"] == "interrupted":
            say("\nRun the same command again to resume.")
        return result, failure

    async def _search(self) -> None:
        search = self.tuning.search
        async with self.tuning.servers.opened(self.tuning.api_key):
            self.winner = await search.run()
        if not self.winner:
            failures = [why for trial in search.runner.trials for why in trial.failures.values()]
            if search.stopped_by == "time-budget" and not failures:
                raise LaunchError(f"{search.seconds:g} s from --time-budget ended before any round; raise it")
            raise LaunchError(f"no layout ran. The first to fail: {failures[0]}")

    def _note(self, trial: Trial) -> None:
        search, progress = self.tuning.search, self.tuning.servers.progress
        if trial in search.earlier:
            progress.say(f"From the earlier run: {trial_line(trial)}")
            return
        self.output.write({RESULT: dumps(self._result("running", None))})
        progress.say(f"== {trial_line(trial)}")
        if trial.won and not trial.holder:
            progress.say(estimate_line(estimate(search, self.tuning.servers.builder.request.load)))

    def _result(self, status: Status, failure: LaunchError | None) -> Document:
        ending = {"status": status, "error": str(failure) if failure else None}
        return self.tuning.heading | ending | outcome(self.tuning.search, self.winner)
