"""Text for a terminal: colour, tables, wrapped paragraphs and the map of cores."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from ..model.machine import UNKNOWN_NODE, Core, Node, cpus_of
from ..model.phrases import plural

WIDTH = 100
Style = Literal["bold", "dim", "red", "green", "yellow", "blue", "magenta", "cyan"]
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
_GROUP, _ROW = 8, 32
_SYMBOLS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_RANK_STYLES: tuple[Style, ...] = ("green", "cyan", "magenta", "blue")


def styled(text: str, style: Style, colour: bool) -> str:
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if colour else text


def paragraph(text: str, indent: str = "") -> str:
    """Wrap text with a hanging indent. Paths, flags and CPU lists stay in one piece."""
    hanging = indent + "  "
    return textwrap.fill(
        text, WIDTH, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False, break_long_words=False
    )


def page(sections: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(section) for section in sections if section)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], colour: bool, indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    first, *rest = (indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return [styled(first, "dim", colour), *rest]


class Mark(NamedTuple):
    """How a core is drawn. The symbol carries the meaning; colour only repeats it."""

    symbol: str
    style: Style


IDLE = Mark(".", "dim")


def rank_mark(index: int) -> Mark:
    return Mark(_SYMBOLS[index % len(_SYMBOLS)], _RANK_STYLES[index % len(_RANK_STYLES)])


def draw_map(
    nodes: Mapping[int, Node],
    cores: Sequence[Core],
    mark: Callable[[Core], Mark],
    legend: Iterable[tuple[Mark, str]],
    *,
    colour: bool = False,
) -> list[str]:
    """Rows of each node's cores with their CPUs beside them, then the entries of the legend that occur."""
    by_node: dict[int, list[tuple[Core, Mark]]] = {node: [] for node in nodes}
    for core in cores:
        by_node.setdefault(core.node, []).append((core, mark(core)))
    labels = {node: "node ?" if node == UNKNOWN_NODE else f"node {node}" for node in by_node}
    label_width = max(map(len, labels.values()))
    row_width = _width(min(_ROW, max(map(len, by_node.values()))))
    lines = []
    for node, cells in by_node.items():
        if not cells:
            absent = f"{plural(len(nodes[node].cpus), 'CPU')}, none allowed" if nodes[node].cpus else "memory only"
            lines.append(f"{labels[node]:<{label_width}}  {styled(absent, 'dim', colour)}")
        for start in range(0, len(cells), _ROW):
            row = cells[start : start + _ROW]
            symbols = [styled(cell.symbol, cell.style, colour) for _, cell in row]
            drawn = " ".join("".join(symbols[at : at + _GROUP]) for at in range(0, len(row), _GROUP))
            cpus = styled(f"CPUs {cpus_of(core for core, _ in row).brief()}", "dim", colour)
            padding = " " * (row_width - _width(len(row)))
            lines.append(f"{'' if start else labels[node]:<{label_width}}  {drawn}{padding}  {cpus}")
    used = {cell for cells in by_node.values() for _, cell in cells}
    entries = [f"{styled(cell.symbol, cell.style, colour)} {meaning}" for cell, meaning in legend if cell in used]
    return [*lines, " " * label_width + "  each character is a core: " + "  ".join(entries)]


def _width(cells: int) -> int:
    return cells + (cells - 1) // _GROUP
