"""Findings about limits that changed under a launched server. Pure functions of a sample."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.cpuset import CpuSet, union
from ...model.phrases import plural
from ...system.launch_record import LaunchRecord
from ..findings import Finding
from ..observation import Server
from ..phrases import cpus_named, nodes_named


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
    remedy = f"run `numalaunch repin {launch.pid}`, or restart the server, which also fits its thread count"
    quotas = {}
    if quota_shrank(server):
        quotas = {"quota_before": launch.quota, "quota_now": server.machine.quota}
        was = plural(launch.quota, "CPU") if launch.quota else "none"
        changes.append(f"the quota went from {was} to {plural(server.machine.quota or 0, 'CPU')}")
        remedy = "restart the server, since only a new thread count fits it to the quota"
    if changes:
        evidence = {"before": str(before), "now": str(now or before), "lost_nodes": str(lost), **quotas}
        message = f"since the plan was made, {' and '.join(changes)}"
        yield Finding("cpuset-changed", (server.pid,), message, evidence, remedy)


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
    held = union(thread.mask for thread in server.threads)
    wanted = min(len(launch.original.plan.affinity), sum(rank.threads for rank in plan.ranks))
    return now != launch.cpuset and (len(now) < min(len(plan.affinity), wanted) or len(held) < min(len(now), wanted))


def masks_wiped(server: Server) -> Iterator[Finding]:
    """Before Linux 6.2, a change of a cpuset gives each thread all of it, and changing back restores nothing."""
    launch, now = server.launch, server.machine.cpuset
    if not (launch and now and all(thread.mask == now for thread in server.threads)):
        return
    plan = launch.plan
    narrowed = not now <= plan.affinity and (plan.pinned or plan.affinity != launch.cpuset)
    has_workers = server.pool_workers or any(process.titled_worker for process in server.processes)
    pins_workers = plan.enforced_by == "engine" and has_workers and not server.accelerated
    if narrowed or (pins_workers and len(server.cores_in(now)) > 1):
        yield Finding(
            "cpuset-changed",
            (server.pid,),
            f"every thread has lost its mask and may run on {cpus_named(now)}, as when a cpuset shrinks and grows back",
            {"before": str(now), "now": str(now), "lost_nodes": ""},
            f"run `numalaunch repin {launch.pid}` under load",
        )
