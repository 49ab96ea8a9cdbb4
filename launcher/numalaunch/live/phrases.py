"""The phrases and text layout that check and repin share."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from ..cpumap import styled
from ..cpuset import CpuSet
from ..errors import GIB, gibibytes

_WIDTH = 100


def cpus_named(cpus: CpuSet) -> str:
    return f"{'CPU' if len(cpus) == 1 else 'CPUs'} {cpus.brief()}"


def nodes_named(nodes: CpuSet) -> str:
    return f"{'node' if len(nodes) == 1 else 'nodes'} {nodes}"


def size(count: int) -> str:
    if count >= GIB:
        return gibibytes(count)
    return f"{count >> 20} MiB" if count >> 20 else f"{count >> 10} KiB"


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=indent + "  ", break_on_hyphens=False)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], colour: bool) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    first, *rest = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return [styled(first, "dim", colour), *rest]


def grid(cells: Sequence[str]) -> list[str]:
    width = max(map(len, cells)) + 2
    across = max(1, _WIDTH // width)
    rows = (cells[start : start + across] for start in range(0, len(cells), across))
    return ["  " + "".join(cell.ljust(width) for cell in row).rstrip() for row in rows]
