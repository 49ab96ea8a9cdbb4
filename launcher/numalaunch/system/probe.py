"""Read a Machine: which CPUs and memory a process may use, and how they are laid out."""

import os
import time

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.machine import Limit, Machine, Processor
from ..model.parsers import natural
from ..model.phrases import gibibytes, plural
from .accelerators import ASCEND_MANAGER
from .cgroup import TOP_MEMORY_LIMITS, Cgroups
from .reader import Reader, parse_ids
from .topology import CPU_DIR, read_available, read_cores, read_nodes, with_neighbours, with_sizes

CPU_INFO = "/proc/cpuinfo"
PROCESSOR_SIGNS: dict[str, Processor] = {"amx_tile": "amx", "CPU implementer": "arm"}
_SAMPLE_SECONDS = 0.1
GVISOR_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"  # in /proc/version of its old and new releases alike


def probe(
    reader: Reader, *, process: str = "self", affinity: CpuSet | None = None, only: CpuSet | None = None
) -> Machine:
    """Read the machine as a process sees it. `affinity` replaces its mask, and `only` limits the cores to those CPUs.

    A process that already runs has taken its memory and chosen its code, so sizes and processor are left out for it.
    """
    is_new = process == "self"
    status_path = f"/proc/{process}/status"
    status = reader.fields(status_path)
    cgroups = Cgroups(reader, process)
    affinity = affinity or parse_ids(reader.ask("affinity")) or _status_ids(status, "Cpus_allowed")
    online, cpuset = _online_cpus(reader), cgroups.cpuset("cpus")
    bounds = {"affinity": (affinity, status_path) if affinity else None, "cpuset": cpuset, "online": online}
    quota = cgroups.quota()
    if online and (real := cpuset[0] if cpuset else affinity) and _is_only_a_count(reader, online[0], real):
        bounds["online"] = None
        if not quota and len(online[0]) < len(real):
            quota = len(online[0]), online[1]
    allowed, limits = _allowed_cpus(bounds)

    listed_mems = _status_ids(status, "Mems_allowed")
    mems = (listed_mems, status_path) if listed_mems else cgroups.cpuset("mems")
    nodes = read_nodes(reader, allowed, mems[0] if mems else None)
    cores = read_cores(reader, allowed & only if only else allowed, nodes)
    if len(nodes) > 1:
        nodes = with_neighbours(reader, nodes, cores)
    memory_limits = cgroups.memory_limits() if is_new else []
    memory_limit = memory_limits[0] if memory_limits else None
    if is_new:
        nodes = with_sizes(reader, nodes)

    isolated = (reader.ids(f"{CPU_DIR}/isolated") or NO_CPUS) & allowed
    if isolated:
        limits.append(Limit("isolated", str(isolated), f"{CPU_DIR}/isolated"))
    if mems and len(nodes) > 1:
        limits.append(Limit("memory nodes", str(mems[0]), mems[1]))
    if quota:
        limits.append(Limit("quota", plural(quota[0], "CPU"), quota[1]))
    if memory_limit:
        limits.append(Limit("memory limit", gibibytes(memory_limit[0]), memory_limit[1]))
    return Machine(
        allowed,
        cores,
        nodes,
        cpuset=cpuset[0] if cpuset else None,
        quota=quota[0] if quota else None,
        memory_limit=memory_limit[0] if memory_limit else None,
        visible_memory_limit=next((size for size, path in memory_limits if path in TOP_MEMORY_LIMITS), None),
        available=read_available(reader) if is_new else None,
        isolated=isolated,
        in_shared_pool=quota is not None and cgroups.is_pod_without_exclusive_cpus(),
        core_count=None if online else natural(reader.ask("physical-cores") or ""),
        host_cpu_count=len(online[0]) if online else 0,
        processor=_processor(reader) if is_new else "unknown",
        has_npus=reader.exists(ASCEND_MANAGER),
        ignores_masks=GVISOR_BUILD in (reader.text("/proc/version") or ""),
        limits=tuple(limits),
    )


def _processor(reader: Reader) -> Processor:
    text = reader.text(CPU_INFO) or ""
    return next((kind for sign, kind in PROCESSOR_SIGNS.items() if sign in text), "other" if text else "unknown")


def with_load(reader: Reader, machine: Machine) -> Machine:
    """Add how idle each node is, for the choice that --pin node makes.

    A machine that is kept as files has only its figures since boot, and gives every process the same turn.
    """
    before: dict[int, tuple[int, int]] = {}
    if reader.live:
        before = read_cpu_times(reader)
        time.sleep(_SAMPLE_SECONDS)
        # Pods differ in their host's name, by one within a StatefulSet, and other processes in their id.
        machine = machine._replace(turn=sum(os.fsencode(os.uname().nodename)) + os.getpid())
    after = read_cpu_times(reader)
    nodes = {}
    for id, node in machine.nodes.items():
        cpus = [cpu for cpu in node.cpus & machine.allowed if cpu in after]
        idle = sum(after[cpu][0] - before.get(cpu, (0, 0))[0] for cpu in cpus)
        total = sum(after[cpu][1] - before.get(cpu, (0, 0))[1] for cpu in cpus)
        nodes[id] = node._replace(idle=idle / total) if total > 0 else node
    return machine._replace(nodes=nodes)


def read_cpu_times(reader: Reader) -> dict[int, tuple[int, int]]:
    """Each CPU's idle time, which includes waiting for a disk, and its whole time. Offline CPUs are absent."""
    ticks = {}
    for name, line in reader.fields("/proc/stat", None).items():
        if name.startswith("cpu") and (cpu := natural(name[3:])) is not None:
            times = [natural(word) or 0 for word in line.split()[:8]]
            ticks[cpu] = sum(times[3:5]), sum(times)
    return ticks


def _is_only_a_count(reader: Reader, listed: CpuSet, granted: CpuSet) -> bool:
    """Whether the online list is lxcfs's `0-7` for a quota of 8. It then leaves out CPUs that are running."""
    if max(listed) != len(listed) - 1 or granted <= listed:
        return False
    folder = f"{CPU_DIR}/cpu{min(granted - listed)}"
    return bool(reader.text(f"{folder}/topology/thread_siblings_list")) and reader.text(f"{folder}/online") != "0"


def _allowed_cpus(bounds: dict[str, tuple[CpuSet, str] | None]) -> tuple[CpuSet, list[Limit]]:
    """Intersect the bounds, most trusted first. One that would leave nothing can only be damaged."""
    allowed: CpuSet | None = None
    limits = []
    for name, bound in bounds.items():
        if bound is None:
            continue
        cpus, source = bound
        if narrowed := cpus if allowed is None else allowed & cpus:
            allowed = narrowed
            limits.append(Limit(name, str(cpus), source))
    if allowed is None:
        raise LaunchError(f"--machine names no CPU; it needs at least {CPU_DIR[1:]}/online")
    return allowed, limits


def _status_ids(status: dict[str, str], name: str) -> CpuSet | None:
    try:
        return parse_ids(status.get(f"{name}_list")) or CpuSet.from_mask(status.get(name, ""))
    except ValueError:
        return None


def _online_cpus(reader: Reader) -> tuple[CpuSet, str] | None:
    if listed := reader.ids(f"{CPU_DIR}/online"):
        return listed, f"{CPU_DIR}/online"
    found = CpuSet(cpu for cpu in reader.numbered(CPU_DIR, "cpu") if reader.text(f"{CPU_DIR}/cpu{cpu}/online") != "0")
    return (found, CPU_DIR) if found else None
