"""A run on the terminal: its progress, and its result's table and lines."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ...model.phrases import plural
from .wording import Row, printable

_HEARTBEAT_SECONDS = 20
_STYLES = {"arm": "bold", "slow": "bold red"}
_WIDTH_OF_A_FILE = 200


class Progress:
    """Says on stderr what a run is doing: live bars on a terminal, and plain lines anywhere else."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._console = Console(stderr=True)
        self.live = self._console.is_interactive and not quiet
        self.bars = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=12),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn(
                "{task.fields[detail]}", "dim", markup=False, table_column=Column(no_wrap=True, ratio=1)
            ),
            console=self._console,
            # Each redraw takes time from the CPUs that are being measured.
            refresh_per_second=2,
            transient=True,
            expand=True,
        )

    def shown(self) -> AbstractContextManager[object]:
        return self.bars if self.live else nullcontext()

    def say(self, text: str) -> None:
        if not self._quiet:
            self._console.print(Text(text), soft_wrap=True)

    def warn(self, text: str) -> None:
        self._console.print(Text(f"numalaunch: warning: {text}", "yellow"), soft_wrap=True)

    @contextmanager
    def step(self, label: str, total: int | None = None) -> Iterator[Step]:
        began = time.monotonic()
        step = Step(self, label, self.bars.add_task(label, total=total, detail=""), total, began)
        if not self.live and total is None:
            self.say(f"{label} ...")
        try:
            yield step
        finally:
            self.bars.remove_task(step.task)
        self.say(f"{label}: {step.outcome} in {time.monotonic() - began:.1f} s")


@dataclass
class Step:
    progress: Progress
    label: str
    task: rich.progress.TaskID
    total: int | None
    last_said: float
    done: int = 0
    outcome: str = "done"

    def advance(self) -> None:
        self.done += 1
        self.progress.bars.advance(self.task)
        self.detail(f"{self.done} of {self.total} requests" if self.total else plural(self.done, "request"))

    def detail(self, text: str) -> None:
        self.progress.bars.update(self.task, detail=text)
        has_been_silent = time.monotonic() - self.last_said > _HEARTBEAT_SECONDS
        if has_been_silent and not self.progress.live:
            self.last_said = time.monotonic()
            self.progress.say(f"{self.label}: {text[:120] or 'waiting'}")


def print_table(columns: Sequence[str], rows: Iterable[Row], stderr: bool) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(columns):
        heading = title.replace(" p", "\np", 1)  # the percentiles go on a second line
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        name, *figures = map(printable, row.cells)
        if row.indented:
            name = f"  {name}"
        table.add_row(Text(name), *map(Text, figures), style=_STYLES.get(row.kind, ""))
    console = _console(stderr)
    console.print()
    console.print(table)


def print_lines(lines: Iterable[str], stderr: bool, style: str = "") -> None:
    console = _console(stderr)
    for line in lines:
        console.print(Text(printable(line), style), soft_wrap=not console.is_terminal)


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_FILE
    return console
