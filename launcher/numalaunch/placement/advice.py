"""Say how a different number of ranks or replicas would use the machine better."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..model.cpuset import CpuSet
from ..model.machine import Core, Machine, nodes_of
from ..model.options import Options
from ..model.plan import Note, Workload, info, warning


def idle_cores(idle: int, computing: Sequence[Core], workload: Workload, options: Options) -> Note:
    nodes = len(nodes_of(computing))
    if nodes == 1 or (options.span or workload.span) == "all":
        remedy = f"choose a number of ranks or replicas that divides {len(computing)}"
    else:
        remedy = f"to fill the {nodes} nodes, run {_layout_for(nodes, workload)}, or pass --span all"
    return warning("idle-cores", f"{idle} of {len(computing)} cores are in no rank's share; {remedy}")


def crossed_sockets(machine: Machine, homes: CpuSet, replicas: int) -> Iterator[Note]:
    sockets = {node.package for node in machine.nodes.values()} - {None}
    crossed = {machine.nodes[home].package for home in homes if home in machine.nodes} - {None}
    if len(crossed) > 1:
        better = -(-replicas // len(sockets)) * len(sockets)
        remedy = f"{better} replicas, or fewer ranks in each," if better != replicas else "fewer ranks in each replica"
        yield info(
            "crosses-sockets",
            f"this replica runs on nodes {homes}, which are on different sockets; {remedy} could stay on one each",
        )


def _layout_for(nodes: int, workload: Workload) -> str:
    """The ranks of one server split the attention heads among them, and must do so evenly."""
    if not workload.lockstep:
        return f"{nodes} replicas"
    if not workload.heads:
        return f"{nodes} replicas, or {nodes} ranks if the model's attention heads divide by {nodes}"
    ranks = max(count for count in range(1, nodes + 1) if nodes % count == workload.heads % count == 0)
    if ranks == nodes:
        return f"{nodes} ranks or replicas"
    layout = f"{nodes} replicas" if ranks == 1 else f"{nodes // ranks} replicas of {ranks} ranks"
    return f"{layout} (the model's {workload.heads} attention heads do not divide by {nodes})"
