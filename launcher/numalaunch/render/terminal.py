"""Text for a terminal: colour, tables, wrapped paragraphs and the map of cores."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from ..model.machine import UNKNOWN_NODE, Core, Node, cpus_of
from ..model.phrases import plural

_Item = TypeVar("_Item")

WIDTH = 100
Style = Literal["bold", "dim", "red", "green", "yellow", "blue", "magenta", "cyan"]
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
_CORES_IN_A_GROUP = 8
_CORES_IN_A_ROW = 32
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

    def line(row: Sequence[str]) -> str:
        return indent + "  ".join(map(str.ljust, row, widths)).rstrip()

    return [styled(line(header), "dim", colour), *map(line, rows)]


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
    """Draw each node's cores in rows, with their CPUs beside them, and then the entries of the legend that occur."""
    cores_by_node: dict[int, list[Core]] = {node: [] for node in nodes}
    for core in cores:
        cores_by_node.setdefault(core.node, []).append(core)
    label_width = max(len(_label(node)) for node in cores_by_node)
    longest_row = min(_CORES_IN_A_ROW, max(map(len, cores_by_node.values())))

    lines = []
    for node, own_cores in cores_by_node.items():
        rows = [_draw_row(row, mark, longest_row, colour) for row in _pieces(own_cores, _CORES_IN_A_ROW)]
        label = _label(node)
        for row in rows or [styled(_why_no_cores(nodes[node], cores), "dim", colour)]:
            lines.append(f"{label:<{label_width}}  {row}")
            label = ""  # only a node's first row has it

    used = set(map(mark, cores))
    entries = [f"{styled(cell.symbol, cell.style, colour)} {meaning}" for cell, meaning in legend if cell in used]
    return [*lines, " " * label_width + "  each character is a core: " + "  ".join(entries)]


def _label(node: int) -> str:
    return "node ?" if node == UNKNOWN_NODE else f"node {node}"


def _why_no_cores(node: Node, cores: Sequence[Core]) -> str:
    if not node.cpus:
        return "memory only"
    for core in cores:
        if core.cpus[0] in node.cpus:  # as with numa=fake=N
            return f"more memory for the CPUs of node {core.node}"
    return f"{plural(len(node.cpus), 'CPU')}, none allowed"


def _draw_row(cores: Sequence[Core], mark: Callable[[Core], Mark], longest_row: int, colour: bool) -> str:
    symbols = [styled(cell.symbol, cell.style, colour) for cell in map(mark, cores)]
    drawn = " ".join("".join(group) for group in _pieces(symbols, _CORES_IN_A_GROUP))
    padding = " " * (_width(longest_row) - _width(len(cores)))
    cpus = styled(f"CPUs {cpus_of(cores).brief()}", "dim", colour)
    return f"{drawn}{padding}  {cpus}"


def _pieces(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _width(cores: int) -> int:
    """Return the columns that a row takes, with the spaces between its groups."""
    return cores + (cores - 1) // _CORES_IN_A_GROUP
