"""A result for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from . import phrases
from .result import Result
from .supervisor import printable

_STYLES = {"arm": "bold", "slow": "bold red"}
_WIDTH_OF_A_FILE = 200


def print_result(result: Result, stderr: bool) -> None:
    console, table = console_for(stderr), new_table(phrases.COLUMNS)
    for arm in result["arms"]:
        for row in phrases.rows(arm):
            add_row(table, row, indent="" if row.kind == "arm" else "  ")
    console.print()
    console.print(table)
    lines = [(phrases.load_line(result), "dim"), ("", "")]
    for arm in result["arms"]:
        lines += [(f"{arm['name']}: {each.text}", "yellow" if each.warning else "dim") for each in phrases.remarks(arm)]
    if result["comparisons"]:
        lines += [("", ""), *((verdict, "bold") for verdict in phrases.verdicts(result))]
    print_lines(console, lines)


def console_for(stderr: bool) -> Console:
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_FILE
    return console


def print_lines(console: Console, lines: Iterable[tuple[str, str]]) -> None:
    """Each is a text and its style."""
    for text, style in lines:
        console.print(Text(printable(text), style), soft_wrap=not console.is_terminal)


def new_table(columns: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(columns):
        table.add_column(title.replace(" p", "\np", 1), justify="right" if index else "left", overflow="fold")
    return table


def add_row(table: Table, row: phrases.Row, indent: str = "") -> None:
    cells = (indent + row.cells[0], *row.cells[1:])
    table.add_row(*(Text(printable(cell)) for cell in cells), style=_STYLES.get(row.kind, ""))
