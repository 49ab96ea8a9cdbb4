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
# Pages are reported once this much of a process's is remote, both as a share and in bytes.
REMOTE_SHARE = 0.25
REMOTE_BYTES = 16 << 20


def cpuset_changed(server: Server) -> Iterator[Finding]:
    """Find a server whose cpuset, memory nodes or quota are no longer those that its plan was made for."""
    launch = server.launch
    if not launch:
        return
    before = launch.cpuset or launch.plan.affinity
    now = server.machine.cpuset
    lost = launch.plan.memory.nodes - server.machine.usable_nodes
    evidence: dict[str, object] = {"before": str(before), "now": str(now or before), "lost_nodes": str(lost)}
    changes = []
    if now and _cpus_moved(server, launch, now):
        changes.append(f"the cpuset went from {cpus_named(before)} to {cpus_named(now)}")
    if now and lost:
        changes.append(f"memory on {nodes_named(lost)} was taken away")
    if quota_shrank(server):
        evidence |= {"quota_before": launch.quota, "quota_now": server.machine.quota}
        was = plural(launch.quota, "CPU") if launch.quota else "none"
        changes.append(f"the quota went from {was} to {plural(server.machine.quota or 0, 'CPU')}")
    if changes:
        yield Finding("cpuset-changed", (server.pid,), f"since the plan was made, {' and '.join(changes)}", evidence)


def quota_shrank(server: Server) -> bool:
    """Tell whether the quota fell below what the launch shared out. No move changes that."""
    launch = server.launch
    quota = server.machine.quota
    if not launch or not quota:
        return False
    plan = launch.original.plan
    _, replicas = plan.replica
    shared_out = replicas * sum(rank.threads + launch.workload.reserve for rank in plan.ranks)
    # Quotas are rounded, because the oldest records hold only six digits of theirs.
    needed = min(shared_out, len(plan.allowed), round(launch.quota or shared_out, 3))
    return round(quota, 3) < needed


def _cpus_moved(server: Server, launch: LaunchRecord, now: CpuSet) -> bool:
    """Tell whether the cpuset's CPUs have changed in a way that matters to this plan."""
    plan = launch.plan
    if now == launch.cpuset:
        return False
    if plan.pinned:
        cpuset_was_known = bool(launch.cpuset)
        return cpuset_was_known or not plan.affinity <= now
    # A shared pool is resized whenever a pod with exclusive CPUs comes or goes, which matters only if it cramps.
    wanted = min(len(launch.original.plan.affinity), sum(rank.threads for rank in plan.ranks))
    pool_is_too_small = len(now) < min(len(plan.affinity), wanted)
    masks_did_not_grow = len(masks_of(server.threads)) < min(len(now), wanted)
    return pool_is_too_small or masks_did_not_grow


def masks_wiped(server: Server) -> Iterator[Finding]:
    """Find a server that lost every mask. Before Linux 6.2 any change of a cpuset does that, even if undone."""
    launch = server.launch
    now = server.machine.cpuset
    if not (launch and now and all(thread.mask == now for thread in server.threads)):
        return
    plan = launch.plan
    launcher_set_a_mask = not now <= plan.affinity and (plan.pinned or plan.affinity != launch.cpuset)
    engine_set_masks = _engine_had_bound(server, plan) and len(server.cores_in(now)) > 1
    if launcher_set_a_mask or engine_set_masks:
        yield Finding(
            "cpuset-changed",
            (server.pid,),
            f"every thread has lost its mask and may run on {cpus_named(now)}, as when a cpuset shrinks and grows back",
            {"before": str(now), "now": str(now), "lost_nodes": ""},
        )


def _engine_had_bound(server: Server, plan: Plan) -> bool:
    """Tell whether the engine is sure to have bound its workers by now."""
    # SGLang binds only on some processors.
    if plan.enforced_by != "engine" or plan.engine == "sglang" or server.accelerated:
        return False
    if server.pool_workers:
        return True
    has_workers = any(process.titled_worker for process in server.processes)
    # Threads that outnumber their CPUs are not pinned by `repin` either.
    threads = max(len(server.computing), sum(rank.threads for rank in plan.ranks))
    threads_fit = threads <= sum(len(rank.cpus) for rank in plan.ranks)
    return has_workers and (threads_fit or server.is_worker_pool)


def outside_plan(server: Server) -> Iterator[Finding]:
    """Find working threads that may leave the plan's mask, or the cores of their own rank."""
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
        cpus = masks_of(strays) - store
        busiest = max(strays, key=lambda thread: thread.run)
        yield Finding(
            "outside-plan",
            (server.pid,),
            f"{plural(len(strays), 'store thread')}, such as {busiest.name}, may run on {cpus_named(cpus)},"
            f" outside the store's {cpus_named(store)}",
            {"cpus": str(cpus), "affinity": str(store), "tids": sorted(thread.tid for thread in strays)},
            f"run `numalaunch repin {server.launch.pid}`; with --watch repin, each launch moves them by itself",
        )


def _outside_their_ranks(server: Server, plan: Plan) -> Iterator[tuple[Thread, CpuSet]]:
    """Yield each thread that the engine pins and that may leave its rank's cores, with the CPUs it may go to."""
    if plan.enforced_by != "engine" or not plan.ranks:
        return
    areas = [server.with_siblings(rank.cpus | rank.store) for rank in plan.ranks]
    if server.accelerated:
        areas = [area | rank.reserved for area, rank in zip(areas, plan.ranks, strict=True)]
    for group in server.pool_workers or server.ranks(len(areas)):
        threads: list[Thread] = []
        for process in group:
            threads += process.active if server.is_worker_pool else process.pool
        # A worker does not say which rank it is, so it is taken for the one that it fits best.
        yield from min((_outside(threads, area) for area in areas), key=len)


def _outside(threads: list[Thread], area: CpuSet) -> list[tuple[Thread, CpuSet]]:
    return [(thread, thread.mask - area) for thread in threads if not thread.mask <= area]


def remote_pages(server: Server) -> Iterator[Finding]:
    """Find processes with much of their memory on a node that is not the nearest to their threads."""
    for process in server.processes:
        if process.pages and (home := home_nodes(server, process)):
            yield from _remote(server, process, process.pages, home, "private memory")
            if not server.accelerated:  # an accelerator computes from its own copy
                yield from _remote(server, process, process.pages, home, "mapped weights")


def _remote(server: Server, process: Process, pages: Pages, home: CpuSet, what: _PageKind) -> Iterator[Finding]:
    sizes = pages.weights if what == "mapped weights" else pages.private
    far = CpuSet(sizes) - home
    remote = sum(sizes[node] for node in far)
    total = sum(sizes.values())
    if remote < max(REMOTE_BYTES, REMOTE_SHARE * total):
        return
    remedy = ""
    if home.isdisjoint(server.machine.usable_nodes):
        remedy = f"add {nodes_named(home)} to the container's cpuset.mems, then run `numalaunch repin {server.pid}`"
    elif what == "mapped weights" and pages.weights_are_shared:
        remedy = "another process maps the same pages, so restart the server with --no-mmap to give it a copy"
    evidence = {
        "pid": process.pid,
        "local_nodes": str(home),
        "remote_nodes": str(far),
        "remote_bytes": remote,
        "private_bytes": sum(pages.private.values()),
    }
    if what == "mapped weights":
        evidence["weight_bytes"] = total
    message = (
        f"process {process.pid} ({process.name}) has {size(remote)} of its {size(total)} of {what}"
        f" on {nodes_named(far)}, but runs nearest to {nodes_named(home)}"
    )
    yield Finding("remote-pages", (server.pid,), message, evidence, remedy)


def home_nodes(server: Server, process: Process) -> CpuSet:
    """Return the nodes that a process's pages belong on: nearest to its threads, or chosen on purpose."""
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
