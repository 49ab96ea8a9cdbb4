"""Findings about a server that is not where it was put, or not near its memory. Pure functions of a sample."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...model.cpuset import NO_CPUS, CpuSet, union
from ...model.machine import nodes_of
from ...model.phrases import plural
from ...model.plan import Plan
from ..findings import Finding
from ..observation import Server
from ..phrases import cpus_named, nodes_named, prevention, size, through_launcher
from ..processes import Process, Thread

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
    """Where the engine pins its ranks, a worker's parallel threads must keep to one rank's cores."""
    if plan.enforced_by != "engine" or not plan.ranks:
        return
    areas = [server.with_siblings(rank.cpus | rank.store) for rank in plan.ranks]
    if server.accelerated:
        areas = [area | rank.reserved for area, rank in zip(areas, plan.ranks, strict=True)]
    for group in server.pool_workers or server.ranks(len(areas)):
        threads = [t for process in group for t in (process.active if server.is_worker_pool else process.pool)]
        misfits = ([(t, t.mask - area) for t in threads if not t.mask <= area] for area in areas)
        yield from min(misfits, key=len)


def remote_pages(server: Server) -> Iterator[Finding]:
    for process in server.processes:
        if process.pages and (home := home_nodes(server, process)):
            yield from _remote(server, process, home, process.pages.private, "private")
            # An accelerator computes from its own copy.
            yield from _remote(server, process, home, {} if server.accelerated else process.pages.weights, "weights")


def _remote(server: Server, process: Process, home: CpuSet, pages: Mapping[int, int], kind: str) -> Iterator[Finding]:
    far = CpuSet(pages) - home
    remote, total = sum(pages[node] for node in far), sum(pages.values())
    if remote < max(REMOTE_BYTES, REMOTE_SHARE * total):
        return
    remedy = f"run `numalaunch repin {server.pid}`, or restart the server{through_launcher(server)}"
    if home.isdisjoint(server.machine.usable_nodes):
        remedy = f"add {nodes_named(home)} to the container's cpuset.mems, or give it CPUs beside its memory"
    elif kind == "weights" and process.pages and process.pages.weights_are_shared:
        remedy = "another process maps the same pages, so restart the server with --no-mmap to give it a copy"
    what = "mapped weights" if kind == "weights" else "private memory"
    yield Finding(
        "remote-pages",
        (server.pid,),
        f"process {process.pid} ({process.name}) has {size(remote)} of its {size(total)} of {what}"
        f" on {nodes_named(far)}, but runs nearest to {nodes_named(home)}",
        {
            "pid": process.pid,
            "local_nodes": str(home),
            "remote_nodes": str(far),
            "remote_bytes": remote,
            "private_bytes": sum(process.pages.private.values()) if process.pages else 0,
            **({"weight_bytes": total} if kind == "weights" else {}),
        },
        remedy,
    )


def home_nodes(server: Server, process: Process) -> CpuSet:
    """Where a process's pages belong: nearest to wherever its threads may run, or where they were put on purpose."""
    machine = server.machine
    if server.launch and server.launch.workload.memory.follows_threads:
        return NO_CPUS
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
