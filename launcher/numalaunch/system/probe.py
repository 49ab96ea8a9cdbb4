"""Read a Machine: which CPUs and memory a process may use, and how they are laid out."""

import os
import time
from typing import NamedTuple

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.machine import Limit, Machine, Node, Processor
from ..model.parsers import natural
from ..model.phrases import gibibytes, plural
from .accelerators import ASCEND_MANAGER
from .cgroup import TOP_MEMORY_LIMITS, Cgroups, Ids, Quota
from .reader import Reader, parse_ids
from .topology import CPU_DIR, read_available, read_cores, read_nodes, with_neighbours, with_sizes

# Where the runtime mounts the launcher in a container.
_WRAPPED_LAUNCHERS = ("/numalaunch/numalaunch", "/.numalaunch/numalaunch")
CPU_INFO = "/proc/cpuinfo"
PROCESSOR_SIGNS: dict[str, Processor] = {"amx_tile": "amx", "CPU implementer": "arm"}
# How long `--pin node` watches the CPUs to learn which node is idle.
_SAMPLE_SECONDS = 0.1
GVISOR_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # in /proc/version of its old and new releases alike


class CpuTime(NamedTuple):
    """A CPU's clock ticks since boot. `idle` includes waiting for a disk."""

    idle: int
    total: int


class _CpuBounds(NamedTuple):
    """All that limits the CPUs of a process. Each is None where the system does not give it."""

    affinity: Ids | None
    cpuset: Ids | None
    online: Ids | None
    quota: Quota | None


def probe(
    reader: Reader, *, process: str = "self", affinity: CpuSet | None = None, only: CpuSet | None = None
) -> Machine:
    """Read the machine as a process sees it. `affinity` replaces its mask, and `only` limits the cores to those CPUs.

    A process that already runs has taken its memory and chosen its code, so sizes and processor are left out for it.
    """
    status = _Status(reader, process)
    cgroups = Cgroups(reader, process)
    bounds = _read_cpu_bounds(reader, status, cgroups, affinity)
    allowed, limits = _allowed_cpus(bounds)

    mems = status.ids("Mems_allowed") or cgroups.cpuset("mems")
    nodes = read_nodes(reader, allowed, mems.ids if mems else None)
    cores = read_cores(reader, allowed & only if only else allowed, nodes)
    if len(nodes) > 1:
        nodes = with_neighbours(reader, nodes, cores)

    isolated = _isolated_cpus(reader, cgroups, allowed)
    if isolated:
        limits.append(Limit("isolated", str(isolated.ids), isolated.source))
    if mems and len(nodes) > 1:
        limits.append(Limit("memory nodes", str(mems.ids), mems.source))
    if bounds.quota:
        limits.append(Limit("quota", plural(bounds.quota.cpus, "CPU"), bounds.quota.source))

    machine = Machine(
        allowed,
        cores,
        nodes,
        cpuset=bounds.cpuset.ids if bounds.cpuset else None,
        quota=bounds.quota.cpus if bounds.quota else None,
        isolated=isolated.ids if isolated else NO_CPUS,
        in_shared_pool=cgroups.is_pod_without_exclusive_cpus(),
        is_wrapped=any(map(reader.exists, _WRAPPED_LAUNCHERS)),
        has_docker_marks=cgroups.has_docker_marks(),
        core_count=None if bounds.online else natural(reader.ask("physical-cores") or ""),
        host_cpu_count=len(bounds.online.ids) if bounds.online else 0,
        has_npus=reader.exists(ASCEND_MANAGER),
        ignores_masks=GVISOR_BUILD in (reader.text("/proc/version") or ""),
        limits=tuple(limits),
    )
    if process != "self":
        return machine
    return _with_memory(reader, cgroups, machine)._replace(processor=_processor(reader))


class _Status:
    """The lists of ids in a process's /proc/PID/status."""

    def __init__(self, reader: Reader, process: str) -> None:
        self.path = f"/proc/{process}/status"
        self._fields = reader.fields(self.path)

    def ids(self, name: str) -> Ids | None:
        """Return a field's list, or else the hex mask that older kernels have in its place."""
        try:
            found = parse_ids(self._fields.get(f"{name}_list")) or CpuSet.from_mask(self._fields.get(name, ""))
        except ValueError:
            return None
        return Ids(found, self.path) if found else None


def _read_cpu_bounds(reader: Reader, status: _Status, cgroups: Cgroups, affinity: CpuSet | None) -> _CpuBounds:
    """Read the mask, the cpuset, the online CPUs and the quota. A count that lxcfs shows as a list becomes a quota."""
    mask = affinity or parse_ids(reader.ask("affinity"))
    bounds = _CpuBounds(
        affinity=Ids(mask, status.path) if mask else status.ids("Cpus_allowed"),
        cpuset=cgroups.cpuset("cpus"),
        online=_online_cpus(reader),
        quota=cgroups.quota(),
    )
    online = bounds.online
    granted = bounds.cpuset or bounds.affinity
    if not (online and granted and _is_only_a_count(reader, online.ids, granted.ids)):
        return bounds
    quota_is_hidden = not bounds.quota and len(online.ids) < len(granted.ids)
    if quota_is_hidden:
        return bounds._replace(online=None, quota=Quota(len(online.ids), online.source))
    return bounds._replace(online=None)


def _isolated_cpus(reader: Reader, cgroups: Cgroups, allowed: CpuSet) -> Ids | None:
    """Return the allowed CPUs between which the kernel balances no load, by a cpuset partition or by `isolcpus`."""
    if partition := cgroups.isolated_partition():
        return Ids(allowed, partition)
    path = f"{CPU_DIR}/isolated"
    isolated = (reader.ids(path) or NO_CPUS) & allowed
    return Ids(isolated, path) if isolated else None


def _with_memory(reader: Reader, cgroups: Cgroups, machine: Machine) -> Machine:
    """Add the size of each node, the host's available memory, and the cgroups' memory limits."""
    machine = machine._replace(nodes=with_sizes(reader, machine.nodes), available=read_available(reader))
    limits = cgroups.memory_limits()
    if not limits:
        return machine
    tightest = limits[0]
    at_the_top = (limit.size for limit in limits if limit.source in TOP_MEMORY_LIMITS)
    return machine._replace(
        memory_limit=tightest.size,
        visible_memory_limit=next(at_the_top, None),
        limits=(*machine.limits, Limit("memory limit", gibibytes(tightest.size), tightest.source)),
    )


def _processor(reader: Reader) -> Processor:
    text = reader.text(CPU_INFO)
    if not text:
        return "unknown"
    return next((kind for sign, kind in PROCESSOR_SIGNS.items() if sign in text), "other")


def with_load(reader: Reader, machine: Machine) -> Machine:
    """Add how idle each node is, for the choice that --pin node makes.

    A machine that is kept as files has only its figures since boot, and gives every process the same turn.
    """
    before: dict[int, CpuTime] = {}
    if reader.live:
        before = read_cpu_times(reader)
        time.sleep(_SAMPLE_SECONDS)
        # Pods differ in their host's name, by one within a StatefulSet, and other processes in their id.
        machine = machine._replace(turn=sum(os.fsencode(os.uname().nodename)) + os.getpid())
    after = read_cpu_times(reader)
    nodes = {id: _with_idle(node, machine.allowed, before, after) for id, node in machine.nodes.items()}
    return machine._replace(nodes=nodes)


def _with_idle(node: Node, allowed: CpuSet, before: dict[int, CpuTime], after: dict[int, CpuTime]) -> Node:
    """Give a node the part of its allowed CPUs' time that was idle between two readings."""
    at_boot = CpuTime(0, 0)
    cpus = [cpu for cpu in node.cpus & allowed if cpu in after]
    idle = sum(after[cpu].idle - before.get(cpu, at_boot).idle for cpu in cpus)
    total = sum(after[cpu].total - before.get(cpu, at_boot).total for cpu in cpus)
    return node._replace(idle=idle / total) if total > 0 else node


def read_cpu_times(reader: Reader) -> dict[int, CpuTime]:
    """Return the time of each online CPU."""
    times = {}
    for name, line in reader.fields("/proc/stat", None).items():
        if name.startswith("cpu") and (cpu := natural(name[3:])) is not None:
            # The columns are user, nice, system, idle, iowait, irq, softirq and steal.
            ticks = [natural(word) or 0 for word in line.split()[:8]]
            times[cpu] = CpuTime(idle=sum(ticks[3:5]), total=sum(ticks))
    return times


def _is_only_a_count(reader: Reader, listed: CpuSet, granted: CpuSet) -> bool:
    """Tell whether the online list is lxcfs's `0-7` for a quota of 8. It then leaves out CPUs that are running."""
    counts_from_zero = max(listed) == len(listed) - 1
    left_out = granted - listed
    if not (counts_from_zero and left_out):
        return False
    folder = f"{CPU_DIR}/cpu{min(left_out)}"
    has_topology = bool(reader.text(f"{folder}/topology/thread_siblings_list"))
    return has_topology and reader.text(f"{folder}/online") != "0"


def _allowed_cpus(bounds: _CpuBounds) -> tuple[CpuSet, list[Limit]]:
    """Intersect the bounds, most trusted first. One that would leave nothing can only be damaged, and is skipped."""
    allowed = NO_CPUS
    limits = []
    for name, bound in (("affinity", bounds.affinity), ("cpuset", bounds.cpuset), ("online", bounds.online)):
        if bound is None:
            continue
        narrowed = allowed & bound.ids if allowed else bound.ids
        if narrowed:
            allowed = narrowed
            limits.append(Limit(name, str(bound.ids), bound.source))
    if not allowed:
        raise LaunchError(f"--machine names no CPU; it needs at least {CPU_DIR[1:]}/online")
    return allowed, limits


def _online_cpus(reader: Reader) -> Ids | None:
    """Return the kernel's list of online CPUs, or else the CPUs whose folders do not say that they are offline."""
    if listed := reader.ids(f"{CPU_DIR}/online"):
        return Ids(listed, f"{CPU_DIR}/online")
    found = CpuSet(cpu for cpu in reader.numbered(CPU_DIR, "cpu") if reader.text(f"{CPU_DIR}/cpu{cpu}/online") != "0")
    return Ids(found, CPU_DIR) if found else None
