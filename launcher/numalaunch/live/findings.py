"""The verdict of a check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .observation import Server

CODES = (
    "cpuset-changed",
    "outside-plan",
    "threads-stacked",
    "replicas-overlap",
    "too-many-threads",
    "idle-cores",
    "throttled",
    "remote-pages",
)
STATUSES = ("healthy", "idle", "warning")
NEIGHBOUR = "waits-for-neighbour"


@dataclass(frozen=True)
class Finding:
    """`pids` are the servers that it is about."""

    code: str
    pids: tuple[int, ...]
    message: str
    evidence: Mapping[str, object]
    remedy: str
    level: str = "warning"


@dataclass(frozen=True)
class Remark:
    """A note: what the sample could not see, or what is no fault of the server."""

    code: str
    message: str


@dataclass(frozen=True)
class Report:
    servers: tuple[Server, ...]
    findings: tuple[Finding, ...]
    interval: float
    codes: tuple[str, ...] = CODES
    # Each with its server's PID.
    notes: tuple[tuple[int, Remark], ...] = ()
    # Why a server has no row, by its PID.
    unseen: Mapping[int, str] = field(default_factory=dict)

    @property
    def all_notes(self) -> list[tuple[int, Remark]]:
        return [*self.notes, *((pid, Remark("unseen", reason)) for pid, reason in self.unseen.items())]

    def status_of(self, server: Server) -> str:
        if any(server.pid in finding.pids for finding in self.findings):
            return "warning"
        return "idle" if server.is_idle else "healthy"

    @property
    def status(self) -> str:
        statuses = set(map(self.status_of, self.servers))
        return next((status for status in ("warning", "healthy") if status in statuses), "idle")

    @property
    def proven(self) -> bool:
        """Every server was seen at work, in full, and nothing was found."""
        seen_in_full = all(note.code == NEIGHBOUR for _, note in self.all_notes)
        return seen_in_full and set(map(self.status_of, self.servers)) == {"healthy"}

    def exit_status(self, strict: bool) -> int:
        return int(not self.proven if strict else bool(self.findings))
