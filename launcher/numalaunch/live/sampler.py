"""Read the kernel's running totals for process trees before and after a pause, and turn them into a sample."""

from __future__ import annotations

import mmap
import os
import re
import time
from collections.abc import Mapping, Sequence

from ..engines.libraries import variables_of_loaded
from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..system.launch_record import pid_namespace
from ..system.lease_holders import sees_every_process
from ..system.leases import LeaseStore
from ..system.probe import probe, read_cpu_times
from ..system.reader import Reader
from ..system.tasks import Stat, children_by_parent, listening_ports, read_command
from ..system.topology import CPU_DIR, NODE_DIR
from .discovery import HOST_PID_NAMESPACE, ProcessTree, noting
from .observation import Process, Server, Thread, grouped, masks_of
from .pages import read_pages
from .readings import Reading, idle_between, take_reading, threads_between, throttling_between
from .recognition import recognised
from .views import cgroups_of, sees_cgroup, view_of

_DRIVER_FOLDERS = ("/proc/driver/nvidia/gpus", "/sys/class/kfd", "/sys/class/accel")
_DEVICE = re.compile(r"/dev/(nvidia|kfd|dri/render|davinci|accel|neuron|vfio)|\[vfio-device\]")
_POOL_ASSISTANT = re.compile(r"multiprocessing\.(resource_tracker|forkserver)")


def sample(
    reader: Reader, trees: Sequence[ProcessTree], interval: float, unseen: dict[int, str], with_pages: bool = True
) -> tuple[Server, ...]:
    """Sample all trees over the same period. `unseen` receives those that exit meanwhile.

    Counting pages walks page tables, so it can be left out.
    """
    views = [view_of(reader, tree.pid) for tree in trees]
    began = time.monotonic()
    firsts = _read_trees(reader, trees, views)
    # The CPUs are timed between the two readings, which would themselves keep one from being idle.
    cpu_times = read_cpu_times(reader)
    # Each thread is timed from its own first reading, so the time that the others' took is part of its sample.
    time.sleep(max(interval / 2, interval - (time.monotonic() - began)))
    idle = idle_between(cpu_times, read_cpu_times(reader))
    lasts = _read_trees(reader, trees, views)
    servers = []
    for view, tree, first, last in zip(views, trees, firsts, lasts, strict=True):
        with noting(unseen, tree.pid):
            servers.append(read_server(view, tree, first, last, idle, with_pages))
    return tuple(servers)


def _read_trees(reader: Reader, trees: Sequence[ProcessTree], views: Sequence[Reader]) -> list[Reading]:
    """Read the running totals of each tree, through its own view."""
    children = children_by_parent(reader)
    return [take_reading(view, tree, children) for tree, view in zip(trees, views, strict=True)]


def read_server(
    reader: Reader, tree: ProcessTree, first: Reading, last: Reading, idle: Mapping[int, float], with_pages: bool
) -> Server:
    """Return what a tree did between two readings, and where it is now."""
    throttling = throttling_between(first, last)
    threads = threads_between(reader, first, last, throttled=bool(throttling and throttling.throttled))
    stats = {task.pid: task.stat for task in last.tasks.values()}
    commands = {pid: read_command(pid) for pid in stats}
    processes = tuple(
        _process(reader, tree, own, stats[pid], commands[pid], with_pages)
        for pid, own in grouped(threads, lambda thread: thread.pid).items()
    )
    cgroup_seen = sees_cgroup(reader, tree.pid)
    machine = _machine(reader, tree.pid, masks_of(threads), cgroup_seen)
    tree.require_alive(reader, "while it was being sampled")
    if not processes:
        raise LaunchError(f"every thread of process {tree.pid} ended while it was being sampled; try again")
    identities = (recognised(commands[process.pid], process.name) for process in processes)
    return Server(
        tree.pid,
        processes,
        machine,
        tree.record,
        throttling,
        idle,
        memory_nodes=reader.ids(f"{NODE_DIR}/has_memory") or NO_CPUS,
        delays_seen=any(task.schedule for task in last.tasks.values()),
        cgroup_seen=cgroup_seen,
        record_seen=not reader.forbids(f"/proc/{tree.pid}/root"),
        strays=last.strays,
        identity=tree.identity,
        ports=_ports(processes) if tree.identity else None,
        stored_lease=NO_CPUS if tree.record else _stored_lease(tree.pid),
        pid_namespace=_container_namespace(tree.pid),
        command=next(filter(None, identities), None),
    )


def _stored_lease(pid: int) -> CpuSet:
    """Return the CPUs of a process's lease. A cpuset that was given by hand is in the store too, and may change."""
    lease = LeaseStore().lease_of(pid) if sees_every_process() else None
    return lease.cpus if lease and lease.kind != "cpuset" else NO_CPUS


def _container_namespace(pid: int) -> int | None:
    namespace = pid_namespace(pid)
    return None if namespace == HOST_PID_NAMESPACE else namespace


def _ports(processes: Sequence[Process]) -> tuple[int, ...] | None:
    """Return the ports of the first process that listens, or None if unreadable. Its workers' are for each other."""
    for process in processes:
        ports = listening_ports(process.pid)
        if ports is None or ports:
            return ports
    return ()


def _process(
    reader: Reader, tree: ProcessTree, threads: list[Thread], stat: Stat, command: str, with_pages: bool
) -> Process:
    """Describe one process of a tree, from its sampled threads and from what it has mapped."""
    pid = threads[0].pid
    name = next((thread.name for thread in threads if thread.tid == pid), threads[0].name)
    maps = reader.text(f"/proc/{pid}/maps")
    return Process(
        pid,
        name,
        tuple(threads),
        pages=read_pages(reader, pid, name) if with_pages else None,
        resident=stat.resident_pages * mmap.PAGESIZE,
        accelerated=_drives_an_accelerator(reader, maps),
        parent=stat.parent,
        assists=stat.parent == tree.pid and bool(_POOL_ASSISTANT.search(command)),
        kind=hash(re.sub(r"\d+", "", command)),
        count_variables=variables_of_loaded(maps or ""),
    )


def _drives_an_accelerator(reader: Reader, maps: str | None) -> bool:
    """Tell whether a process has mapped an accelerator. If its mappings may not be read, any on the host counts."""
    if maps is None:
        return any(map(reader.names, _DRIVER_FOLDERS))
    return bool(_DEVICE.search(maps))


def _machine(reader: Reader, pid: int, masks: CpuSet, cgroup_seen: bool) -> Machine:
    """Read the machine as a process has it. Where its cpuset is hidden, only the masks in its cgroups are known."""
    if cgroups_of(reader, pid) == cgroups_of(reader, os.getpid()):
        masks |= reader.mask(os.getpid()) or NO_CPUS
    online = reader.ids(f"{CPU_DIR}/online") if cgroup_seen else None
    return probe(reader, process=str(pid), affinity=online or masks)
