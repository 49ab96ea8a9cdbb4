"""Findings about a server whose limits have changed, or that is not where it was put, or not near its memory."""

from collections.abc import Iterator
from typing import Literal

from ..model.cpuset import NO_CPUS, CpuSet, union
from ..model.machine import nodes_of
from ..model.phrases import plural
from ..model.plan import Plan
from ..system.launch_record import LaunchRecord
from .findings import Finding
from .formatting import cpus_named, nodes_named, size
from .observation import Pages, Process, Server, Thread, masks_of, store_of

_PageKind = Literal["private memory", "mapped weights"]
REMOTE_SHARE = 0.25
REMOTE_BYTES = 16 << 20


def cpuset_changed(server: Server) -> Iterator[Finding]:
    launch, now = server.launch, server.machine.cpuset
    if not launch:
        return
    before, lost = launch.cpuset or launch.plan.affinity, launch.plan.memory.nodes - server.machine.usable_nodes
    changes = []
    if now and _cpus_moved(server, launch, now):
        changes.append(f"the cpuset went from {cpus_named(before)} to {cpus_named(now)}")
    if now and lost:
        changes.append(f"memory on {nodes_named(lost)} was taken away")
    quotas = {}
    if quota_shrank(server):
        quotas = {"quota_before": launch.quota, "quota_now": server.machine.quota}
        was = plural(launch.quota, "CPU") if launch.quota else "none"
        changes.append(f"the quota went from {was} to {plural(server.machine.quota or 0, 'CPU')}")
    if changes:
        evidence = {"before": str(before), "now": str(now or before), "lost_nodes": str(lost), **quotas}
        message = f"since the plan was made, {' and '.join(changes)}"
        yield Finding("cpuset-changed", (server.pid,), message, evidence)


def quota_shrank(server: Server) -> bool:
    """Whether the quota fell below what the launch shared out. No move changes that."""
    launch, quota = server.launch, server.machine.quota
    if not launch or not quota:
        return False
    plan = launch.original.plan
    cpus = sum(rank.threads + launch.workload.reserve for rank in plan.ranks) * plan.replica[1]
    # Release 0.1.0 recorded six digits.
    return round(quota, 3) < min(cpus, len(plan.allowed), round(launch.quota or cpus, 3))


def _cpus_moved(server: Server, launch: LaunchRecord, now: CpuSet) -> bool:
    plan = launch.plan
    if plan.pinned:
        return now != launch.cpuset if launch.cpuset else not plan.affinity <= now
    # A shared pool is resized whenever a pod with exclusive CPUs comes or goes, which matters only if it cramps.
    held = masks_of(server.threads)
    wanted = min(len(launch.original.plan.affinity), sum(rank.threads for rank in plan.ranks))
    return now != launch.cpuset and (len(now) < min(len(plan.affinity), wanted) or len(held) < min(len(now), wanted))


def masks_wiped(server: Server) -> Iterator[Finding]:
    """Find a server that lost every mask. Before Linux 6.2 any change of a cpuset does that, even if undone."""
    launch, now = server.launch, server.machine.cpuset
    if not (launch and now and all(thread.mask == now for thread in server.threads)):
        return
    plan = launch.plan
    narrowed = not now <= plan.affinity and (plan.pinned or plan.affinity != launch.cpuset)
    has_workers = server.pool_workers or any(process.titled_worker for process in server.processes)
    pins_workers = plan.enforced_by == "engine" and has_workers and not server.accelerated
    # Unless the launcher itself set a mask, the engine may never have bound. SGLang does so only on some processors.
    # Threads that outnumber their CPUs are not pinned by `repin` either.
    threads = max(len(server.computing), sum(rank.threads for rank in plan.ranks))
    fit = server.is_worker_pool or threads <= sum(len(rank.cpus) for rank in plan.ranks)
    was_bound = pins_workers and fit and plan.engine != "sglang"
    if narrowed or (was_bound and len(server.cores_in(now)) > 1):
        yield Finding(
            "cpuset-changed",
            (server.pid,),
            f"every thread has lost its mask and may run on {cpus_named(now)}, as when a cpuset shrinks and grows back",
            {"before": str(now), "now": str(now), "lost_nodes": ""},
        )


def outside_plan(server: Server) -> Iterator[Finding]:
    launch = server.launch
    if not launch or not launch.plan.pinned:
        return
    plan = launch.plan
    strays = {thread.tid: thread for thread in server.active if not thread.mask <= plan.affinity}
    cpus = masks_of(strays.values()) - plan.affinity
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
        )


def outside_store(server: Server) -> Iterator[Finding]:
    """Find the store threads that UCM did not bind, asleep or not."""
    store = store_of(server.plan)
    strays = [thread for thread in server.threads if thread.is_store and not thread.mask <= store]
    if server.launch and store and strays:
        cpus, busiest = masks_of(strays) - store, max(strays, key=lambda thread: thread.run)
        yield Finding(
            "outside-plan",
            (server.pid,),
            f"{plural(len(strays), 'store thread')}, such as {busiest.name}, may run on {cpus_named(cpus)},"
            f" outside the store's {cpus_named(store)}",
            {"cpus": str(cpus), "affinity": str(store), "tids": sorted(thread.tid for thread in strays)},
            f"run `numalaunch repin {server.launch.pid}`; with --watch repin, each launch moves them by itself",
        )


def _outside_their_ranks(server: Server, plan: Plan) -> Iterator[tuple[Thread, CpuSet]]:
    """Where the engine pins its ranks, the parallel threads that may leave their rank's cores, and for which CPUs."""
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
            yield from _remote(server, process, process.pages, home, "private memory")
            if not server.accelerated:  # an accelerator computes from its own copy
                yield from _remote(server, process, process.pages, home, "mapped weights")


def _remote(server: Server, process: Process, pages: Pages, home: CpuSet, what: _PageKind) -> Iterator[Finding]:
    sizes = pages.weights if what == "mapped weights" else pages.private
    far = CpuSet(sizes) - home
    remote, total = sum(sizes[node] for node in far), sum(sizes.values())
    if remote < max(REMOTE_BYTES, REMOTE_SHARE * total):
        return
    remedy = ""
    if home.isdisjoint(server.machine.usable_nodes):
        remedy = f"add {nodes_named(home)} to the container's cpuset.mems, then run `numalaunch repin {server.pid}`"
    elif what == "mapped weights" and pages.weights_are_shared:
        remedy = "another process maps the same pages, so restart the server with --no-mmap to give it a copy"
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
            "private_bytes": sum(pages.private.values()),
            **({"weight_bytes": total} if what == "mapped weights" else {}),
        },
        remedy,
    )


def home_nodes(server: Server, process: Process) -> CpuSet:
    """Where a process's pages belong: nearest to wherever its threads may run, or where they were put on purpose."""
    machine = server.machine
    if server.launch and server.launch.workload.memory.follows_threads:
        return NO_CPUS
    cores = server.cores_in(masks_of(process.active or process.threads))
    with_memory = server.memory_nodes or CpuSet(machine.nodes)
    near = union(machine.nearest(node, with_memory) for node in nodes_of(cores))
    if not near:
        return NO_CPUS
    # A policy that asks for memory without CPUs (HBM, CXL) does so on purpose.
    asked = process.pages.policy_nodes if process.pages else NO_CPUS
    without_cpus = CpuSet(node.id for node in machine.nodes.values() if not node.cpus)
    return near | (asked & without_cpus) | server.named_nodes
