"""Cores that one server holds, and the reason why it got none."""

from typing import Literal, NamedTuple

from .cpuset import CpuSet
from .errors import LaunchError

# A launch on the host took it, the runtime chose it for a container, or a container was given this cpuset by hand.
LeaseKind = Literal["launch", "container", "cpuset"]


class Process(NamedTuple):
    """One process of this boot. `started` is in clock ticks, and tells it from a later one with its PID."""

    pid: int
    started: int

    def __str__(self) -> str:
        return f"{self.pid}-{self.started}"


class Lease(NamedTuple):
    """CPUs that are taken for as long as `holder` lives."""

    cpus: CpuSet
    kind: LeaseKind
    owner: int
    # The process that took the lease, which names it.
    taker: Process
    # Its session then, by which a daemon is told from a worker. None once the server is known never to be a daemon.
    session: int | None
    # The taker, until a container's first process or a daemon has taken its place.
    holder: Process
    # The id that the container engine gave to the runtime.
    container: str = ""

    @property
    def name(self) -> str:
        return str(self.taker)


class NoLease(LaunchError):
    """The server cannot have cores of its own. The message says why, and what is free."""

    def __init__(self, message: str, cores: int | None = None) -> None:
        super().__init__(message)
        # How many cores it asked for, where that is known.
        self.cores = cores
