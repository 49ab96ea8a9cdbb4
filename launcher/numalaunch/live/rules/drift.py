"""Findings about a server that is not where it was put, or not near its memory. Pure functions of a sample."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.cpuset import NO_CPUS, CpuSet, union
from ...model.machine import nodes_of
from ...model.phrases import plural
from ...model.plan import Plan
from ..findings import Finding
from ..observation import Process, Server, Thread
from ..phrases import cpus_named, nodes_named, prevention, size, through_launcher

REMOTE_SHARE = 0.25
REMOTE_BYTES = 16 << 20


def outside_plan(server: Server) -> Iterator[Finding]:
    launch = server.launch
    if not launch or not launch.plan.pinned:
        return
    plan = launch.plan
    strays = {thread.tid: thread for thread in server.active if not thread.mask <= plan.affinity}
    cpus = union(thread.mask for thread in strays.values()) - plan.affinity
    for thread, extra in _outside_their_ranks(server, plan):
        strays[thread.tid] = thread
        cpus |= extra
    if strays:
        yield Finding(
            "outside-plan",
            (server.pid,),
            f"{plural(len(strays), 'working thread')} may run on {cpus_named(cpus)}, which the plan did not give"
            f" {'it' if len(strays) == 1 else 'them'}",
            {"cpus": str(cpus), "affinity": str(plan.affinity), "tids": sorted(strays)},
            f"run `numalaunch repin {launch.pid}`; {prevention(server)}",
        )


def _outside_their_ranks(server: Server, plan: Plan) -> Iterator[tuple[Thread, CpuSet]]:
    """Where the engine pins its ranks, a worker's pool must keep to one rank's cores."""
    if plan.enforced_by != "engine" or not plan.ranks:
        return
    areas = [server.with_siblings(rank.cpus | rank.store) for rank in plan.ranks]
    if server.accelerated:
        areas = [area | rank.reserved for area, rank in zip(areas, plan.ranks, strict=True)]
    for worker in server.workers(len(areas)):
        misfits = ([(t, t.mask - area) for t in worker.pool if not t.mask <= area] for area in areas)
        yield from min(misfits, key=len)


def remote_pages(server: Server) -> Iterator[Finding]:
    for process in server.processes:
        private = process.pages.private if process.pages else {}
        home = home_nodes(server, process)
        far = {node: count for node, count in private.items() if node not in home}
        remote, total = sum(far.values()), sum(private.values())
        if home and remote >= max(REMOTE_BYTES, REMOTE_SHARE * total):
            yield Finding(
                "remote-pages",
                (server.pid,),
                f"process {process.pid} ({process.name}) has {size(remote)} of its {size(total)} of private memory"
                f" on {nodes_named(CpuSet(far))}, but runs nearest to {nodes_named(home)}",
                {
                    "pid": process.pid,
                    "local_nodes": str(home),
                    "remote_nodes": str(CpuSet(far)),
                    "remote_bytes": remote,
                    "private_bytes": total,
                },
                f"run `numalaunch repin {server.pid}`, or restart the server{through_launcher(server)}"
                if any(server.machine.nodes[node].usable for node in home if node in server.machine.nodes)
                else f"add {nodes_named(home)} to the container's cpuset.mems, or give it CPUs beside its memory",
            )


def home_nodes(server: Server, process: Process) -> CpuSet:
    """Where a process's pages belong: nearest to wherever its threads may run, or where they were put on purpose."""
    machine = server.machine
    cores = server.cores_in(union(thread.mask for thread in process.active or process.threads))
    with_memory = server.memory_nodes or CpuSet(machine.nodes)
    near = union(machine.nearest(node, with_memory) for node in nodes_of(cores))
    return near and near | _chosen_nodes(server, process)


def _chosen_nodes(server: Server, process: Process) -> CpuSet:
    """Nodes that the user named, and memory without CPUs (HBM, CXL) that a policy asks for."""
    nodes = server.machine.nodes
    asked = process.pages.policy_nodes if process.pages else NO_CPUS
    chosen = CpuSet(node for node in asked if node in nodes and not nodes[node].cpus)
    return chosen | server.named_nodes
