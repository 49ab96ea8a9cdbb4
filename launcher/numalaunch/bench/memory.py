"""Whether servers will fit in memory: from what their commands say, and from what a loaded arm holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import psutil

from ..model.machine import Machine
from ..model.phrases import gibibytes
from ..resolve.planning import Job


@dataclass(frozen=True)
class Need:
    """The least that some servers take. `nodes` counts workers that size their cache as a part of a node."""

    private: int = 0
    mapped: int = 0
    nodes: float = 0

    @classmethod
    def of(cls, jobs: Iterable[Job]) -> Need:
        """One job for each server."""
        needs = []
        for job in jobs:
            load = job.workload
            mapped = load.memory.weight_bytes if job.engine and job.engine.maps_weights else 0
            private = load.cache.size + load.memory.weight_bytes - mapped
            needs.append(cls(load.ranks * private, mapped, load.ranks * load.cache.node_fraction))
        return cls.together(needs)

    @classmethod
    def together(cls, needs: Sequence[Need]) -> Need:
        """Servers that map the same weights share one copy."""
        return cls(sum(n.private for n in needs), max(n.mapped for n in needs), sum(n.nodes for n in needs))


@dataclass(frozen=True)
class Room:
    size: int
    nodes: int

    @classmethod
    def on(cls, machine: Machine) -> Room:
        """What this machine has free or can reclaim now, within the cgroup's limit and the allowed nodes."""
        totals = [machine.nodes[node].total or 0 for node in machine.usable_nodes]
        bounds = (psutil.virtual_memory().available, machine.memory_limit, sum(totals))
        return cls(min(bound for bound in bounds if bound), max(1, len(totals)))

    def shortage(self, need: Need) -> str | None:
        if (size := need.private + need.mapped) > self.size:
            return f"weights and caches take at least {gibibytes(size)}, and {gibibytes(self.size)} is free"
        if need.nodes > self.nodes:
            return f"with no cache size set, the servers take {need.nodes / self.nodes:.0%} of it"
        return None


def held_by(pids: Iterable[int]) -> int:
    """The memory of these process trees that a copy of them would need again."""
    total = 0
    for process in trees_of(pids):
        with contextlib.suppress(psutil.Error):
            sizes = process.memory_info()
            total += sizes.rss - getattr(sizes, "shared", 0)
    return total


def trees_of(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            found += [root, *root.children(recursive=True)]
    return found
