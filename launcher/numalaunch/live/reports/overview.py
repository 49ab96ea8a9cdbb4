"""A report on many servers, for people: the findings, then one row for each."""

from __future__ import annotations

from ...model.phrases import plural
from ...render.terminal import table
from ..findings import Report
from ..observation import Server
from .text import framed

_HEADER = ("PID", "engine", "container", "launched", "CPUs", "used", "waited", "status")


def as_overview(report: Report, *, strict: bool = False, colour: bool = False) -> str:
    rows = [_row(report, server) for server in report.servers]
    title = f"{plural(len(rows), 'inference server')} in sight"
    return framed(report, [[title, *table(_HEADER, rows, colour, "  ")]] if rows else [], strict, colour)


def _row(report: Report, server: Server) -> tuple[str, ...]:
    codes = [finding.code for finding in report.findings if server.pid in finding.pids]
    quota = f", quota {server.machine.quota:g}" if server.machine.quota else ""
    return (
        str(server.pid),
        server.identity.engine if server.identity else "",
        server.container or "-",
        "yes" if server.launch else "no" if server.record_seen else "?",
        server.machine.allowed.brief() + quota,
        f"{server.used:.2f}",
        f"{server.waited:.2f}",
        " ".join(dict.fromkeys(codes)) or report.status_of(server),
    )
