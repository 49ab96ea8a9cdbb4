"""A result for the terminal."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..replicas.supervisor import printable
from . import phrases
from .result import Result

_STYLES = {"arm": "bold", "replica": "", "slow": "bold red"}
_WIDTH_OF_A_FILE = 200


def print_result(result: Result, stderr: bool) -> None:
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_FILE
    console.print()
    console.print(_table(result))
    lines = [(phrases.load_line(result), "dim"), ("", "")]
    for arm in result["arms"]:
        lines += [(f"{arm['name']}: {each.text}", "yellow" if each.warning else "dim") for each in phrases.remarks(arm)]
    if result["comparisons"]:
        lines += [("", ""), *((verdict, "bold") for verdict in phrases.verdicts(result))]
    for text, style in lines:
        console.print(Text(printable(text), style), soft_wrap=not console.is_terminal)


def _table(result: Result) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(phrases.COLUMNS):
        table.add_column(title.replace(" p50", "\np50"), justify="right" if index else "left", overflow="fold")
    for arm in result["arms"]:
        for row in phrases.rows(arm):
            name = row.cells[0] if row.kind == "arm" else f"  {row.cells[0]}"
            table.add_row(*(Text(printable(cell)) for cell in (name, *row.cells[1:])), style=_STYLES[row.kind])
    return table
