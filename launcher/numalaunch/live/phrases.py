"""The phrases and text layout that check and repin share."""

from __future__ import annotations

from collections.abc import Sequence

from ..model.cpuset import CpuSet
from ..model.phrases import GIB, gibibytes, plural
from ..render.terminal import WIDTH
from .observation import Launch, union


def cpus_named(cpus: CpuSet) -> str:
    return f"{'CPU' if len(cpus) == 1 else 'CPUs'} {cpus.brief()}"


def nodes_named(nodes: CpuSet) -> str:
    return f"{'node' if len(nodes) == 1 else 'nodes'} {nodes}"


def size(count: int) -> str:
    if count >= GIB:
        return gibibytes(count)
    return f"{count >> 20} MiB" if count >> 20 else f"{count >> 10} KiB"


def plan_line(launch: Launch | None) -> str:
    if not launch:
        return "plan: none recorded"
    if not launch.ranks:
        return f"plan: {launch.engine}, left as it is"
    if not launch.pinned:
        return f"plan: {launch.engine}, not pinned"
    computing = cpus_named(union(rank.cpus for rank in launch.ranks))
    parts = [launch.engine, f"{plural(len(launch.ranks), 'rank')} on {computing}"]
    parts += [f"reserved {launch.reserved.brief()}"] * bool(launch.reserved)
    parts += [f"memory {launch.memory}"] * (launch.memory.policy != "none")
    return f"plan: {', '.join(parts)}"


def grid(cells: Sequence[str]) -> list[str]:
    width = max(map(len, cells)) + 2
    across = max(1, WIDTH // width)
    rows = (cells[start : start + across] for start in range(0, len(cells), across))
    return ["  " + "".join(cell.ljust(width) for cell in row).rstrip() for row in rows]
