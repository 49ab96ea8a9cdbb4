"""The folder that a bench run leaves: its result, its report, its chart and its logs."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..replicas.folder import require_absent, write_files
from ..system.files import remove
from . import charts, report
from .result import Result, dumps

RESULT, REPORT, CHART, LOGS = "result.json", "report.html", "chart.svg", "logs"
_PROBE, _PROBE_BYTES = "room", 256 << 10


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
        """Fails now, not after a round, if the folder is closed or its disk is full."""
        write_files(self.logs, {_PROBE: os.urandom(_PROBE_BYTES)})
        remove(str(self.logs / _PROBE))

    def save_json(self, result: Result) -> None:
        self.write({RESULT: dumps(result)})

    def save(self, result: Result) -> None:
        self.write({RESULT: dumps(result), REPORT: report.render(result), CHART: charts.throughput(result)})

    def write(self, texts: Mapping[str, str]) -> None:
        """They hold the user's command, so they are for their owner only."""
        write_files(self.folder, {name: text.encode(errors="replace") for name, text in texts.items()}, private=texts)
