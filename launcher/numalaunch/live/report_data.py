"""A report for programs, as JSON and as gauges.

No gauge's label names a thread or a child process, so series stay few, and none holds a command.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..model.codec import plan_document
from ..model.cpuset import union
from ..model.machine import cpus_of
from .findings import STATUSES, Finding, Report
from .host_map import HostMap
from .observation import Pages, Process, Server, Thread

SCHEMA = 1
# A report holds no variable, and no path of the launch.
_PLAN_FIELDS = ("engine", "pinned", "enforced_by", "replica", "affinity", "ranks", "memory")
_HELP = {
    "status": "1 for the server's status, 0 for the others.",
    "finding": "1 if the check made this finding about the server.",
    "note": "1 while this note holds for the server.",
    "launched": "1 if numalaunch started the server.",
    "threads": "Threads in the server's process tree.",
    "busy_threads": "Threads that ran or waited for a CPU for at least a third of the sample.",
    "running_cpus": "CPU seconds that the server used per second.",
    "waiting_cpus": "Seconds that the server's threads waited for a CPU per second.",
    "throttled_cpus": "Seconds that a CPU quota held the server back per second.",
    "resident_bytes": "Resident memory by NUMA node and kind, summed over the server's processes.",
}


def as_document(report: Report) -> dict[str, object]:
    """Return the report as the object that `--json` prints."""
    document: dict[str, object] = {
        "schema": SCHEMA,
        "status": report.status,
        "interval": report.interval,
        "findings": [_finding(finding) for finding in report.findings],
        "notes": [
            {"code": note.code, "level": "info", "message": note.message, "pid": pid} for pid, note in report.all_notes
        ],
        "servers": [_server(report, server) for server in report.servers],
    }
    if report.host:
        document["host"] = _host(report.host)
    return document


def _host(host: HostMap) -> dict[str, object]:
    held = union(holder.cpus for holder in host.holders)
    return {
        "cpus": str(cpus_of(host.cores)),
        "free_cpus": str(cpus_of(core for core in host.cores if held.isdisjoint(core.cpus))),
        "holders": [
            {
                "pid": holder.pid,
                "name": holder.name,
                "container_name": host.container_names.get(holder.pid, ""),
                "cpus": str(holder.cpus),
                "by": holder.by,
            }
            for holder in host.holders
        ],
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


def _server(report: Report, server: Server) -> dict[str, object]:
    plan = plan_document(server.plan) if server.plan else {}
    found_by_all = {}
    if server.identity:
        found_by_all = {**server.labels, "container_name": report.container_of(server), "ports": server.ports}
    return {
        "pid": server.pid,
        "name": server.name,
        **found_by_all,
        "status": report.status_of(server),
        "cpuset": str(server.machine.allowed),
        "lease": str(server.lease) or None,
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


class Gauge(NamedTuple):
    name: str
    help: str
    samples: list[tuple[dict[str, str], float]]


def gauges(report: Report, with_totals: bool) -> list[Gauge]:
    """Return the gauges of each server and, `with_totals`, those that count the servers."""
    found = {name: Gauge(f"numalaunch_{name}", text, []) for name, text in _HELP.items()}
    for server in report.servers:
        labels = {"pid": str(server.pid), "name": server.name, **server.labels}
        for name, more, value in _samples(report, server):
            found[name].samples.append((labels | more, round(value, 3)))
    totals = [
        Gauge("numalaunch_servers", "Servers that were sampled.", [({}, len(report.servers))]),
        Gauge("numalaunch_unseen_servers", "Servers that vanished or could not be read.", [({}, len(report.unseen))]),
    ]
    return [*found.values(), *(totals if with_totals else ())]


def as_metrics(report: Report, *, with_totals: bool = False) -> str:
    """Write Prometheus's text format, which the zipapp must do without prometheus_client."""
    lines = []
    for name, text, samples in gauges(report, with_totals):
        lines += [f"# HELP {name} {text}", f"# TYPE {name} gauge"]
        for labels, value in samples:
            pairs = ",".join(f'{key}="{_escaped(label)}"' for key, label in labels.items())
            lines.append(f"{name}{{{pairs}}} {value}" if pairs else f"{name} {value}")
    return "\n".join(lines)


def _samples(report: Report, server: Server) -> Iterator[tuple[str, dict[str, str], float]]:
    """Yield each value of one server, with its gauge's name and its further labels."""
    for status in STATUSES:
        yield "status", {"status": status}, int(status == report.status_of(server))
    found = {finding.code for finding in report.findings if server.pid in finding.pids}
    for code in report.codes:
        yield "finding", {"code": code}, int(code in found)
    for pid, note in report.notes:
        if pid == server.pid:
            yield "note", {"code": note.code}, 1
    if server.launch or server.record_seen:
        yield "launched", {}, int(server.launch is not None)
    yield "threads", {}, len(server.threads)
    yield "busy_threads", {}, len(server.busy)
    yield "running_cpus", {}, server.used
    yield "waiting_cpus", {}, server.waited
    yield "throttled_cpus", {}, server.throttling.stalled if server.throttling else 0
    resident = Counter[tuple[int, str]]()
    for pages in filter(None, (process.pages for process in server.processes)):
        for kind, counts in pages.by_kind().items():
            resident.update({(node, kind): count for node, count in counts.items()})
    for (node, kind), count in sorted(resident.items()):
        yield "resident_bytes", {"node": str(node), "kind": kind}, count


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
