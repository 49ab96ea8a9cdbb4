"""A report in Prometheus's text format. No label names a thread or a child process, so series stay few."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from .findings import STATUSES, Report
from .observation import Server

_HELP = {
    "status": "1 for the server's status, 0 for the others.",
    "finding": "1 if the check made this finding about the server.",
    "threads": "Threads in the server's process tree.",
    "busy_threads": "Threads that ran or waited for a CPU for at least a third of the sample.",
    "running_cpus": "CPU seconds that the server used per second.",
    "waiting_cpus": "Seconds that the server's threads waited for a CPU per second.",
    "throttled_cpus": "Seconds that a CPU quota held the server back per second.",
    "resident_bytes": "Resident memory by NUMA node and kind, summed over the server's processes.",
}


def as_metrics(report: Report) -> str:
    lines = {
        name: [f"# HELP numalaunch_{name} {text}", f"# TYPE numalaunch_{name} gauge"] for name, text in _HELP.items()
    }
    for server in report.servers:
        for name, labels, value in _samples(report, server):
            pairs = ",".join(
                f'{key}="{_escaped(text)}"' for key, text in {"pid": server.pid, "name": server.name, **labels}.items()
            )
            lines[name].append(f"numalaunch_{name}{{{pairs}}} {round(value, 3)}")
    return "\n".join(line for family in lines.values() for line in family)


def _samples(report: Report, server: Server) -> Iterator[tuple[str, dict[str, object], float]]:
    for status in STATUSES:
        yield "status", {"status": status}, int(status == report.status_of(server))
    found = {finding.code for finding in report.findings if server.pid in finding.pids}
    for code in report.codes:
        yield "finding", {"code": code}, int(code in found)
    yield "threads", {}, len(server.threads)
    yield "busy_threads", {}, len(server.busy)
    yield "running_cpus", {}, server.used
    yield "waiting_cpus", {}, sum(thread.wait for thread in server.threads)
    yield "throttled_cpus", {}, server.throttling.stalled if server.throttling else 0
    resident = Counter[tuple[int, str]]()
    for pages in filter(None, (process.pages for process in server.processes)):
        for kind, counts in pages.by_kind().items():
            resident.update({(node, kind): count for node, count in counts.items()})
    for (node, kind), count in sorted(resident.items()):
        yield "resident_bytes", {"node": node, "kind": kind}, count


def _escaped(value: object) -> str:
    return str(value).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
