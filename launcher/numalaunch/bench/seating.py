"""See which CPUs an arm's servers use, and keep the load generator and nginx on the cores that they leave."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

import psutil

from ..model.cpuset import NO_CPUS, CpuSet, union
from ..model.machine import Core, cpus_of
from .memory import trees_of
from .result import ReplicaCpus


def observe(pids: Mapping[str, int], cores: Sequence[Core]) -> dict[str, ReplicaCpus]:
    """From the masks of the threads, so that it also holds for an arm that numalaunch did not place."""
    siblings = {cpu: core.cpus for core in cores for cpu in core.cpus}
    found: dict[str, ReplicaCpus] = {}
    for name, pid in pids.items():
        masks = set(_thread_masks(pid))
        pinned = [mask for mask in masks if mask.issubset(siblings.get(min(mask), ()))]
        found[name] = {"allowed": str(union(masks)), "pinned": str(union(pinned))}
    return found


def spare_cpus(replicas: Iterable[ReplicaCpus], cores: Sequence[Core]) -> CpuSet:
    """Whole cores only: an SMT sibling takes from its core."""
    used = union(CpuSet.parse(replica["allowed"]) for replica in replicas)
    return cpus_of(core for core in cores if used.isdisjoint(core.cpus)) if used else NO_CPUS


def move(pids: Iterable[int], cpus: CpuSet) -> None:
    """A container's nginx may be another user's, and then stays where it is."""
    for process in trees_of(pids) if cpus else ():
        with contextlib.suppress(OSError):
            os.sched_setaffinity(process.pid, cpus)


@contextlib.contextmanager
def running_on(cpus: CpuSet) -> Iterator[None]:
    """Only for a round: a server that is started later must inherit the whole mask."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _thread_masks(pid: int) -> Iterator[CpuSet]:
    for process in trees_of([pid]) if hasattr(os, "sched_getaffinity") else ():
        with contextlib.suppress(psutil.Error):
            for thread in process.threads():
                with contextlib.suppress(OSError):
                    yield CpuSet(os.sched_getaffinity(thread.id))
