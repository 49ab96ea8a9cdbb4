"""A map of nodes and cores, one character for each core. The characters carry the meaning; colour only repeats it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..model.machine import UNKNOWN_NODE, Core, Node, cpus_of
from ..model.phrases import plural
from .terminal import styled

_GROUP, _ROW = 8, 32
_SYMBOLS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
_RANK_STYLES = ("green", "cyan", "magenta", "blue")


@dataclass(frozen=True)
class Mark:
    symbol: str
    style: str = ""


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
            drawn = "".join(
                (" " if index and index % _GROUP == 0 else "") + styled(cell.symbol, cell.style, colour)
                for index, (_, cell) in enumerate(row)
            )
            cpus = styled(f"CPUs {cpus_of(core for core, _ in row).brief()}", "dim", colour)
            padding = " " * (row_width - _width(len(row)))
            lines.append(f"{'' if start else labels[node]:<{label_width}}  {drawn}{padding}  {cpus}")
    used = {cell for cells in by_node.values() for _, cell in cells}
    entries = [f"{styled(cell.symbol, cell.style, colour)} {meaning}" for cell, meaning in legend if cell in used]
    return [*lines, " " * label_width + "  each character is a core: " + "  ".join(entries)]


def _width(cells: int) -> int:
    return cells + (cells - 1) // _GROUP
