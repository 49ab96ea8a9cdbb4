"""The verdict of a check."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from .host_map import HostMap
from .observation import Server

# Causes stand before their effects, which is the order of a report.
Code = Literal[
    "cpuset-changed",
    "outside-plan",
    "threads-stacked",
    "replicas-overlap",
    "too-many-threads",
    "idle-cores",
    "throttled",
    "remote-pages",
]
CODES: tuple[Code, ...] = get_args(Code)
Status = Literal["healthy", "idle", "warning"]
STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(frozen=True)
class Finding:
    """A fault of the servers with these `pids`."""

    code: Code
    pids: tuple[int, ...]
    message: str
    evidence: Mapping[str, object]
    # A rule leaves it to remedies.py, unless only the rule can tell.
    remedy: str = ""

    @property
    def tids(self) -> set[int]:
        """Return the threads that the evidence names."""
        tids = self.evidence.get("tids")
        return set(tids) if isinstance(tids, list) else set()


@dataclass(frozen=True)
class Remark:
    """A note: what the sample could not see, or what is no fault of the server."""

    code: str
    message: str
    # Whether it tells of something that could not be seen. Otherwise it is advice.
    is_gap: bool = True


@dataclass(frozen=True)
class Report:
    servers: tuple[Server, ...]
    findings: tuple[Finding, ...]
    interval: float
    codes: tuple[Code, ...] = CODES
    # Each with its server's PID.
    notes: tuple[tuple[int, Remark], ...] = ()
    # Why a server has no row, by its PID.
    unseen: Mapping[int, str] = field(default_factory=dict)
    # Only in a report of all servers that is printed as text or JSON.
    host: HostMap | None = None

    def container_of(self, server: Server) -> str:
        """Return the name of a server's container, or its short id, or nothing."""
        named = self.host.container_names.get(server.pid) if self.host else None
        return named or server.container

    @property
    def all_notes(self) -> list[tuple[int, Remark]]:
        return [*self.notes, *((pid, Remark("unseen", reason)) for pid, reason in self.unseen.items())]

    def status_of(self, server: Server) -> Status:
        if any(server.pid in finding.pids for finding in self.findings):
            return "warning"
        return "idle" if server.is_idle else "healthy"

    @property
    def status(self) -> Status:
        statuses = set(map(self.status_of, self.servers))
        if "warning" in statuses:
            return "warning"
        return "healthy" if "healthy" in statuses else "idle"

    @property
    def proven(self) -> bool:
        """Tell whether every server was seen at work, in full, and nothing was found."""
        seen_in_full = not any(note.is_gap for _, note in self.all_notes)
        return seen_in_full and set(map(self.status_of, self.servers)) == {"healthy"}

    def exit_status(self, strict: bool) -> int:
        passes = self.proven if strict else not self.findings
        return 0 if passes else 1
