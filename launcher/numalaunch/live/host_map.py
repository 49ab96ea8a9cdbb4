"""What `check --all` adds about the whole host: its cores, who holds each, and the names of the servers' containers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.lease import Lease
from ..model.machine import Core, Node
from ..system.lease_holders import sees_every_process
from ..system.leases import LeaseStore
from ..system.reader import Reader
from ..system.tasks import Stat, lineage, read_stat, users_of
from ..system.topology import CPU_DIR, read_cores, read_nodes
from .containers import Containers
from .observation import Server, masks_of

# What keeps a holder on its CPUs. Only a lease, and the cpuset of a wrapped container, also keep other leases off them.
Hold = Literal["lease", "cpuset", "plan", "mask"]


class Holder(NamedTuple):
    """A process that has some of the host's CPUs for itself, or is meant to."""

    pid: int
    name: str
    cpus: CpuSet
    by: Hold


@dataclass(frozen=True)
class HostMap:
    nodes: Mapping[int, Node]
    cores: Sequence[Core]
    holders: Sequence[Holder]
    # The name of the container of each server and holder that has one, by PID.
    container_names: Mapping[int, str]


def read_host_map(reader: Reader, servers: Sequence[Server]) -> HostMap:
    """Read the host's cores and its leases, and name the containers."""
    online = reader.ids(f"{CPU_DIR}/online") or CpuSet(reader.mask(0) or ())
    nodes = read_nodes(reader, online, None)
    holders = holders_of(servers, _leases_in_sight(reader, servers), online)
    pids = {server.pid for server in servers} | {holder.pid for holder in holders}
    stats = _with_ancestors(reader, pids)
    containers = Containers(reader, stats)
    names = {pid: container.title for pid in pids if (container := containers.of(pid))}
    named = [each._replace(name=stats[each.pid].name) if each.pid in stats else each for each in holders]
    return HostMap(nodes, read_cores(reader, online, nodes), named, names)


def holders_of(servers: Sequence[Server], leases: Sequence[Lease], online: CpuSet) -> list[Holder]:
    """Return the servers that have CPUs of their own, and the other holders of leases, in the order of their CPUs."""
    holders = [holder for server in servers if (holder := _as_holder(server, leases, online))]
    shown = {holder.cpus for holder in holders if holder.by == "lease"}
    in_cpusets = {server.machine.cpuset for server in servers}
    for lease in leases:
        if lease.kind != "cpuset" and lease.cpus not in shown:
            holders.append(Holder(lease.holder.pid, "", lease.cpus, "lease"))
        elif lease.kind == "cpuset" and lease.cpus not in in_cpusets:
            holders.append(Holder(lease.holder.pid, "", lease.cpus, "cpuset"))
    return sorted(holders, key=lambda holder: (min(holder.cpus, default=0), holder.pid))


def _as_holder(server: Server, leases: Sequence[Lease], online: CpuSet) -> Holder | None:
    """Say which CPUs a server holds. One that may run anywhere, or in the kubelet's shared pool, holds none."""
    if server.lease:
        # After `docker update`, the runtime counts the container's new cpuset as taken, in place of its first lease.
        present = (each.cpus for each in leases if each.kind == "container" and each.cpus == server.machine.cpuset)
        return Holder(server.pid, server.name, next(present, server.lease), "lease")
    if server.machine.in_shared_pool:
        return None
    cpuset = server.machine.allowed
    planned = server.own_cpus if server.plan and server.plan.pinned else NO_CPUS
    masks = masks_of(server.threads)
    if planned and planned != cpuset:
        return Holder(server.pid, server.name, planned, "plan")
    if not planned and masks < cpuset:
        return Holder(server.pid, server.name, masks, "mask")
    if server.cgroup_seen and cpuset < online:
        return Holder(server.pid, server.name, cpuset, "cpuset")
    return None


def _leases_in_sight(reader: Reader, servers: Sequence[Server]) -> list[Lease]:
    if not sees_every_process():  # a lease's PID means nothing here
        return []
    users = {user for server in servers for user in users_of(reader, server.pid)}
    return LeaseStore().leases(sorted(users))


def _with_ancestors(reader: Reader, pids: set[int]) -> dict[int, Stat]:
    family = {member for pid in pids for member in lineage(reader, pid)}
    return {pid: stat for pid in sorted(family) if (stat := read_stat(reader, pid))}
