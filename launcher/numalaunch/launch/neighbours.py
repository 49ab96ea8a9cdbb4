"""Notice that a server is about to compute on the cores of another that numalaunch started here."""

from collections.abc import Iterable

from ..model.cpuset import NO_CPUS, CpuSet, union
from ..model.notes import Note, warning
from ..system import launch_record
from ..system.launch_record import LaunchRecord
from ..system.reader import LiveReader
from ..system.tasks import lineage, read_stat


def overlap_with(record: LaunchRecord, others: Iterable[int]) -> Note | None:
    """Warn of the first of these servers that computes on the same CPUs. An ancestor is no neighbour."""
    reader = LiveReader()
    for pid in sorted(set(others).difference(lineage(reader, record.pid))):
        try:
            other = launch_record.find(pid, own=True)
        except launch_record.DamagedRecord:
            continue
        stat = read_stat(reader, pid)
        is_running = stat and stat.state != "Z"
        if not other or not is_running:
            continue
        if shared := _computing(record) & _computing(other):
            return warning(
                "replicas-overlap",
                f"the {other.plan.engine} server with PID {pid} already computes on CPUs {shared.brief()}; "
                f"start each through numalaunch {_way_to_part()}, or give each its own --cpus",
            )
    return None


def _way_to_part() -> str:
    """Return the option that gives servers separate cores here. Inside a container, `--cores` sees no neighbour."""
    from ..system.lease_holders import sees_every_process  # a launch without this warning does not load it

    return "--cores N" if sees_every_process() else "--replica I/N"


def _computing(record: LaunchRecord) -> CpuSet:
    """Return the CPUs that a server keeps busy.

    An unknown program or a sole web worker may be no server, and one with an accelerator hardly uses its cores.
    """
    workload = record.workload
    is_sole_web_worker = workload.independent and workload.ranks == 1
    if record.plan.engine == "generic" or is_sole_web_worker or workload.accelerated:
        return NO_CPUS
    return union(rank.cpus for rank in record.plan.ranks)
