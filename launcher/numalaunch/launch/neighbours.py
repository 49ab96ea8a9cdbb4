"""Notice that a server is about to compute on the cores of another that numalaunch started here."""

from collections.abc import Iterable

from ..model.cpuset import NO_CPUS, CpuSet, union
from ..model.plan import Note, warning
from ..system import launch_record
from ..system.launch_record import LaunchRecord
from ..system.reader import LiveReader
from ..system.tasks import lineage, read_stat


def overlap_with(record: LaunchRecord, others: Iterable[int]) -> Note | None:
    """An ancestor is no neighbour: this server is a part of it."""
    reader = LiveReader()
    for pid in sorted(set(others).difference(lineage(reader, record.pid))):
        try:
            other = launch_record.find(pid, own=True)
        except launch_record.DamagedRecord:
            continue
        stat = read_stat(reader, pid)
        if other and stat and stat.state != "Z" and (shared := _computing(record) & _computing(other)):
            return warning(
                "replicas-overlap",
                f"the {other.plan.engine} server with PID {pid} already computes on CPUs {shared.brief()}; "
                "start each through numalaunch --replica I/N, or give each its own --cpus",
            )
    return None


def _computing(record: LaunchRecord) -> CpuSet:
    """An unknown program or a sole web worker may be no server, and one with an accelerator hardly uses its cores."""
    workload = record.workload
    if record.plan.engine == "generic" or workload.accelerated or (workload.independent and workload.ranks == 1):
        return NO_CPUS
    return union(rank.cpus for rank in record.plan.ranks)
