"""The threads and pages of one sampled process. CPU times are fractions of the sampling time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ..engines.registry import all_engines
from ..model.cpuset import NO_CPUS, CpuSet
from ..system.tasks import NAME_BYTES

ACTIVE_RUN = 0.1
BUSY_DEMAND = 1 / 3
# The scheduler treats hungry threads alike. One far behind the others only looks hungry because the CPU is crowded.
PEER_SHARE = 0.25
# Behind a greedy neighbour, threads that only wake to poll wait a lot too. They hardly run, alone or together.
LEAST_RUN, LEAST_TEAM_RUN = 0.02, 0.25
_WORKER_TITLES = tuple(engine.worker_title[:NAME_BYTES] for engine in all_engines() if engine.worker_title)
_ENGINE_TITLES = tuple(engine.process_title[:NAME_BYTES] for engine in all_engines() if engine.process_title)


@dataclass(frozen=True)
class Thread:
    pid: int
    tid: int
    name: str
    mask: CpuSet
    cpu: int
    run: float = 0.0
    wait: float = 0.0
    # Whether it was on another CPU when the sample began.
    moved: bool = False
    started: int = 0

    @property
    def demand(self) -> float:
        return min(1.0, self.run + self.wait)


@dataclass(frozen=True)
class Pages:
    """Resident bytes per node. Only `private` pages and `weights` say anything about the process's placement."""

    private: Mapping[int, int] = field(default_factory=dict)
    interleaved: Mapping[int, int] = field(default_factory=dict)
    shared: Mapping[int, int] = field(default_factory=dict)
    # The nodes that a bind or preferred policy names.
    policy_nodes: CpuSet = NO_CPUS
    # The part of `shared` that is a mapped model, and whether another process maps it too.
    weights: Mapping[int, int] = field(default_factory=dict)
    weights_are_shared: bool = False

    @property
    def movable(self) -> Mapping[int, int]:
        return Counter(self.private) + Counter({} if self.weights_are_shared else self.weights)

    def by_kind(self) -> dict[str, Mapping[int, int]]:
        return {"private": self.private, "interleaved": self.interleaved, "shared": self.shared}


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    threads: tuple[Thread, ...]
    pages: Pages | None = None
    resident: int = 0
    accelerated: bool = False
    parent: int = 0
    # Python's resource tracker or fork server, which a pool's master starts beside its workers.
    assists: bool = False

    @cached_property
    def active(self) -> list[Thread]:
        busy = {thread.tid for thread in self.busy}
        return [thread for thread in self.threads if thread.run >= ACTIVE_RUN or thread.tid in busy]

    @cached_property
    def busy(self) -> list[Thread]:
        hungry = peers([thread for thread in self.threads if thread.demand >= BUSY_DEMAND])
        if sum(thread.run for thread in hungry) >= LEAST_TEAM_RUN:
            return hungry
        return [thread for thread in hungry if thread.run >= LEAST_RUN]

    @property
    def pool(self) -> list[Thread]:
        """Its busy threads, if they work in parallel. An event loop or a polling scheduler is one thread."""
        return self.busy if len(self.busy) > 1 else []

    @property
    def titled_worker(self) -> bool:
        return self.name.startswith(_WORKER_TITLES)

    @property
    def titled(self) -> bool:
        return self.name.startswith(_ENGINE_TITLES)


def peers(threads: list[Thread]) -> list[Thread]:
    """Drop the threads that ran far less than the typical hungry thread under the same mask."""
    # Weighted by CPU time, so that many light threads cannot pull the bar down.
    sums: dict[CpuSet, tuple[float, float]] = {}
    for thread in threads:
        total, squares = sums.get(thread.mask, (0.0, 0.0))
        sums[thread.mask] = total + thread.run, squares + thread.run**2
    return [thread for thread in threads if thread.run * sums[thread.mask][0] >= PEER_SHARE * sums[thread.mask][1]]
