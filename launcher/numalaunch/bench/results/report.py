"""A result as one HTML page that needs no network, with a map of each arm's cores."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import jinja2

from ...model.cpuset import CpuSet, union
from . import charts, wording
from .stored import Result

_COLOURS = ("#0969da", "#1a7f37", "#8250df", "#9a6700", "#1b7c83", "#bf3989")
CellKind = Literal["computes", "open", "contended", "shared", "load", "unused"]
_MEANINGS: dict[CellKind, str] = {
    "computes": "this replica computes here",
    "open": "this replica's other threads may run here",
    "contended": "several replicas are pinned here",
    "shared": "several replicas may run here",
    "load": "the load generator and nginx",
    "unused": "unused",
}


@dataclass(frozen=True)
class Cell:
    kind: CellKind
    text: str = ""
    colour: str = "#59636e"
    title: str = ""


@dataclass(frozen=True)
class CoreMap:
    rows: dict[str, list[Cell]]
    legend: list[tuple[Cell, str]]


def core_map(host: Mapping[str, Any] | None, arm: Mapping[str, Any]) -> CoreMap | None:
    """Map an arm with a row for each node and a cell for each core, or return None if its CPUs are not known."""
    replicas = _replica_cpus(arm)
    if not host or not replicas:
        return None
    nodes = {f"node {each['node']}": each["cores"] for each in host.get("topology", ())}
    if not nodes:  # an older result has no topology, so each CPU gets a cell
        nodes = {"CPUs": CpuSet.parse(host["cpus"])}
    spare = CpuSet.parse(arm.get("load_cpus", ""))
    rows = {
        label: [_cell(CpuSet.parse(str(core)), replicas, spare) for core in cores] for label, cores in nodes.items()
    }
    first: dict[CellKind, Cell] = {}
    for cell in chain.from_iterable(rows.values()):
        first.setdefault(cell.kind, cell)
    return CoreMap(rows, [(first[kind], meaning) for kind, meaning in _MEANINGS.items() if kind in first])


def _replica_cpus(arm: Mapping[str, Any]) -> list[tuple[CpuSet, CpuSet]]:
    """Return where each replica computes and where it may run. Only a plan knows that a mask holds the threads."""
    found = []
    for name in arm["commands"]:
        seen = arm.get("cpus", {}).get(name)
        plan = arm["plans"].get(name)
        if plan and plan["pinned"]:
            computes = union(CpuSet.parse(rank["cpus"]) for rank in plan["ranks"])
        else:
            computes = CpuSet.parse(seen["pinned"] if seen else "")
        if seen:
            found.append((computes, CpuSet.parse(seen["allowed"])))
        else:
            found.append((computes, CpuSet.parse(plan["affinity"] if plan else "")))
    return found if any(allowed for _, allowed in found) else []


def _cell(core: CpuSet, replicas: list[tuple[CpuSet, CpuSet]], spare: CpuSet) -> Cell:
    title = f"CPUs {core}" if len(core) > 1 else f"CPU {core}"
    computing = [index for index, (computes, _) in enumerate(replicas) if core & computes]
    may_run = [index for index, (_, allowed) in enumerate(replicas) if core & allowed]
    if len(computing) == 1:
        return _cell_of_replica("computes", computing[0], title)
    if computing:
        return Cell("contended", "!", title=title)
    if len(may_run) == 1:
        return _cell_of_replica("open", may_run[0], title)
    if may_run:
        return Cell("shared", "*", title=title)
    if core & spare:
        return Cell("load", "L", title=title)
    return Cell("unused", title=title)


def _cell_of_replica(kind: CellKind, replica: int, title: str) -> Cell:
    return Cell(kind, str(replica), _COLOURS[replica % len(_COLOURS)], title)


def render_bench(result: Result) -> str:
    drawn = [charts.throughput(result), *(charts.latency(result, name) for name in wording.latencies(result))]
    return render_page("bench.html", result=result, charts=drawn)


def render_page(name: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name).render(wording=wording, core_map=core_map, join=shlex.join, **values)
