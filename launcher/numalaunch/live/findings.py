"""The verdict of a check."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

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
class Gap:
    """Something that the sample could not see."""

    code: str
    message: str


@dataclass(frozen=True)
class Report:
    servers: tuple[Server, ...]
    findings: tuple[Finding, ...]
    interval: float
    codes: tuple[str, ...] = CODES
    # Each with its server's PID.
    gaps: tuple[tuple[int, Gap], ...] = ()

    def status_of(self, server: Server) -> str:
        if any(server.pid in finding.pids for finding in self.findings):
            return "warning"
        return "idle" if server.is_idle else "healthy"

    @property
    def status(self) -> str:
        statuses = set(map(self.status_of, self.servers))
        return next(status for status in ("warning", "healthy", "idle") if status in statuses)

    @property
    def proven(self) -> bool:
        """Every server was seen at work, in full, and nothing was found."""
        return not self.gaps and all(self.status_of(server) == "healthy" for server in self.servers)

    def exit_status(self, strict: bool) -> int:
        return int(not self.proven if strict else bool(self.findings))
