"""A report as the document that `check --json` prints."""

from __future__ import annotations

from collections.abc import Mapping

from ..model.codec import plan_document
from .findings import Finding, Report, Status
from .observation import Pages, Process, Server, Thread

SCHEMA = 1
# A report holds no variable, and no path of the launch.
_PLAN_FIELDS = ("engine", "pinned", "enforced_by", "replica", "affinity", "ranks", "memory")


def as_document(report: Report) -> dict[str, object]:
    return {
        "schema": SCHEMA,
        "status": report.status,
        "interval": report.interval,
        "findings": [_finding(finding) for finding in report.findings],
        "notes": [
            {"code": note.code, "level": "info", "message": note.message, "pid": pid} for pid, note in report.all_notes
        ],
        "servers": [_server(server, report.status_of(server)) for server in report.servers],
    }


def _finding(finding: Finding) -> dict[str, object]:
    return {
        "code": finding.code,
        "level": "warning",
        "message": finding.message,
        "pids": list(finding.pids),
        "evidence": dict(finding.evidence),
        "remedy": finding.remedy,
    }


def _server(server: Server, status: Status) -> dict[str, object]:
    plan = plan_document(server.plan) if server.plan else {}
    return {
        "pid": server.pid,
        "name": server.name,
        **server.labels,
        "status": status,
        "cpuset": str(server.machine.allowed),
        "quota": server.machine.quota,
        "plan": {name: value for name, value in plan.items() if name in _PLAN_FIELDS} or None,
        "processes": [_process(server, process) for process in server.processes],
    }


def _process(server: Server, process: Process) -> dict[str, object]:
    return {
        "pid": process.pid,
        "name": process.name,
        "thread_count": len(process.threads),
        "threads": [_thread(server, thread) for thread in process.active],
        "pages": _pages(process.pages) if process.pages else None,
    }


def _thread(server: Server, thread: Thread) -> dict[str, object]:
    core = server.core_of.get(thread.cpu)
    return {
        "tid": thread.tid,
        "name": thread.name,
        "cpu": thread.cpu,
        "core": core.cpus[0] if core else None,
        "node": core.node if core else None,
        "mask": str(thread.mask),
        "run": round(thread.run, 3),
        "wait": round(thread.wait, 3),
    }


def _pages(pages: Pages) -> dict[str, Mapping[str, int]]:
    return {kind: {str(node): counts[node] for node in sorted(counts)} for kind, counts in pages.by_kind().items()}
