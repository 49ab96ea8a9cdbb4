"""The measure that the rules about waiting share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...model.cpuset import CpuSet
from ..processes import Thread

# In CPUs: how much more than its CPUs a group must ask for, and how long it must wait in all.
CROWDED_BY = 0.25


def crowded(threads: Sequence[Thread], cpus: int) -> bool:
    """They would wait for each other even with these CPUs to themselves, so no neighbour is to blame."""
    demand, wait = sum(thread.demand for thread in threads), sum(thread.wait for thread in threads)
    return demand >= cpus + CROWDED_BY and wait >= CROWDED_BY


def by_mask(threads: Iterable[Thread]) -> dict[CpuSet, list[Thread]]:
    groups = defaultdict(list)
    for thread in threads:
        groups[thread.mask].append(thread)
    return groups


def mean_wait(threads: Sequence[Thread]) -> str:
    return f"{sum(thread.wait for thread in threads) / len(threads):.0%}"


def waiting(threads: Sequence[Thread]) -> dict[str, object]:
    return {
        "tids": sorted(thread.tid for thread in threads),
        "run": round(sum(thread.run for thread in threads), 3),
        "wait": round(sum(thread.wait for thread in threads), 3),
    }
