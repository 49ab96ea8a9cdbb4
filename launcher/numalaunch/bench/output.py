"""The folder that a bench run leaves: its result, its report, its chart and its logs."""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass
from pathlib import Path

from ..replicas.folder import require_absent, write_files
from . import charts, report
from .result import Result, dumps

RESULT, REPORT, CHART, LOGS = "result.json", "report.html", "chart.svg", "logs"


@dataclass(frozen=True)
class Output:
    folder: Path

    @classmethod
    def at(cls, given: str | None, force: bool) -> Output:
        if given is None:
            stem = time.strftime("numalaunch-bench-%Y%m%d-%H%M%S")
            names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
            return cls(next(Path(name) for name in names if not Path(name).exists()))
        if not force:
            require_absent(Path(given), (RESULT, REPORT, CHART))
        return cls(Path(given))

    @property
    def logs(self) -> Path:
        return self.folder / LOGS

    def open(self) -> None:
        """Fails now, not after the last round, if nothing can be saved."""
        write_files(self.logs, {})

    def save_json(self, result: Result) -> None:
        write_files(self.folder, {RESULT: dumps(result).encode()})

    def save(self, result: Result) -> None:
        pages = {RESULT: dumps(result), REPORT: report.render(result), CHART: charts.throughput(result)}
        write_files(self.folder, {name: text.encode(errors="replace") for name, text in pages.items()})
