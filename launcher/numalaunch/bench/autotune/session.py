"""One use of `autotune`, from the request to the last line on the terminal."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from ...launch.process import say
from ...model.errors import LaunchError
from ...replicas.folder import require_absent
from ...system.files import remove
from ..load import open_session
from ..output import REPORT, RESULT, Output
from ..progress import Progress
from ..result import dumps
from ..table import console_for, print_lines
from ..tasks import run_to_end, status_after
from . import forecast, showing
from .judging import Duel
from .layouts import Candidate
from .result import SETTINGS, Document, outcome, read_duels, settings_text
from .search import OUT_OF_TIME
from .setup import TuneRequest, Tuning, prepare

_MISSES_THE_BOUND = 1


def tune(request: TuneRequest, out: str, force: bool, dry_run: bool, as_json: bool) -> int:
    output = Output(Path(out))
    tuning = prepare(request, output.logs, Progress(quiet="quiet" in request.flags))
    if not force and os.path.lexists(output.folder / RESULT):
        tuning.search.earlier = read_duels(output.folder / RESULT, tuning.heading["fingerprint"])
    elif not force:
        require_absent(output.folder, (SETTINGS, REPORT))
    if dry_run:
        result, failure = tuning.heading | forecast.dry_run(tuning.search, request.load), None
        print_lines(console_for(as_json), [(line, "") for line in forecast.dry_run_lines(result)])
    else:
        result, failure = _Run(tuning, output).to_end(as_json)
    if as_json:
        sys.stdout.write(dumps(result))
        sys.stdout.flush()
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
        self.tuning.search.on_duel = self._note
        with self.tuning.host.progress.shown():
            failure = run_to_end(self._search)
        result = self._result(status_after(failure), failure)
        if result["layouts"]:
            showing.print_result(result, stderr=as_json)
        files = {RESULT: dumps(result), REPORT: showing.render(result)}
        self.output.write(files | ({SETTINGS: settings_text(result)} if self.winner else {}))
        if self.winner:
            say(f"\nSaved {self.output.folder / SETTINGS} and {self.output.folder / REPORT}")
        elif result["status"] == "interrupted":
            say("\nRun the same command again to resume.")
        return result, failure

    async def _search(self) -> None:
        search, host = self.tuning.search, self.tuning.host
        async with open_session(self.tuning.api_key) as host.session:
            try:
                self.winner = await search.run()
            finally:
                host.keep_only([])
        if not self.winner:
            failures = [why for duel in search.referee.duels for why in duel.failures.values()]
            if search.stopped_by == OUT_OF_TIME and not failures:
                raise LaunchError(f"{search.seconds:g} s from --time-budget ended before any round; raise it")
            raise LaunchError(f"no layout ran. The first to fail: {failures[0]}")

    def _note(self, duel: Duel) -> None:
        search, progress = self.tuning.search, self.tuning.host.progress
        if duel in search.earlier:
            progress.say(f"From the earlier run: {showing.duel_line(duel)}")
            return
        self.output.write({RESULT: dumps(self._result("running", None))})
        progress.say(f"== {showing.duel_line(duel)}")
        if duel.won and not duel.holder:
            progress.say(forecast.estimate_line(forecast.estimate(search, self.tuning.host.stage.request.load)))

    def _result(self, status: str, failure: LaunchError | None) -> Document:
        ending = {"status": status, "error": str(failure) if failure else None}
        return self.tuning.heading | ending | outcome(self.tuning.search, self.winner)
