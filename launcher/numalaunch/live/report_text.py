"""A report for people: the findings, then each server in detail or as one row, then the verdict."""

import re
from collections import Counter
from collections.abc import Iterator

from ..model.cpuset import NO_CPUS
from ..model.machine import Core
from ..model.phrases import plural
from ..render.terminal import IDLE, WIDTH, Mark, Style, draw_map, page, paragraph, rank_mark, styled, table
from .findings import Code, Finding, Report
from .formatting import cpus_named, plan_line, size
from .host_map import HostMap
from .observation import Pages, Process, Server, Thread, store_of

# A process with more working threads gets a grid of them, and rows only for those that waited notably.
_MOST_ROWS = 16
_NOTABLE_WAIT = 0.05
_MOST_PORTS = 3
_MOST_IDLE_PROCESSES = 8
_BUSY = Mark("#", "green")
_SHARED = Mark("+", "green")
_STACKED = Mark("!", "red")
_RESERVED = Mark("r", "yellow")
_STORE = Mark("s", "yellow")
_OTHERS = Mark("-", "dim")
_LEGEND = (
    (_BUSY, "one thread"),
    (_SHARED, "several"),
    (_STACKED, "several, waiting"),
    (_RESERVED, "reserved"),
    (_STORE, "store"),
    (IDLE, "unused"),
    (_OTHERS, "not in the plan"),
)
_CONTENTION: tuple[Code, ...] = ("threads-stacked", "too-many-threads", "replicas-overlap")
_OVERVIEW_HEADER = ("PID", "engine", "container", "port", "launched", "CPUs", "used", "waited", "status")


def as_text(report: Report, *, strict: bool = False, colour: bool = False) -> str:
    """Return the report with each server's cores, threads and pages."""
    sections = [section for server in report.servers for section in _server(report, server, colour)]
    return _framed(report, sections, strict, colour)


def _framed(report: Report, sections: list[list[str]], strict: bool, colour: bool) -> str:
    """Put the findings before the sections, and the notes and the verdict after them.

    Each finding is one line, since a Kubernetes event shows only a probe's first.
    """
    names = {server.pid: name for server in report.servers if (name := report.container_of(server))}
    findings = [
        [styled(_headline(finding, names), "yellow", colour), _wrapped(f"remedy: {finding.remedy}", "  ")]
        for finding in report.findings
    ]
    notes = [_wrapped(f"note: server {pid}: {note.message} [{note.code}]") for pid, note in report.all_notes]
    return page([*findings, *sections, notes, [styled(*_verdict(report, strict), colour)]])


def _wrapped(text: str, indent: str = "") -> str:
    """Make a paragraph that breaks no quoted command, so that it can be copied."""
    glued = re.sub("`.*?`", lambda quote: quote[0].replace(" ", "\0"), text)
    return paragraph(glued, indent).replace("\0", " ")


def _headline(finding: Finding, names: dict[int, str]) -> str:
    about = f"server {finding.pids[0]}: " if len(finding.pids) == 1 else ""
    containers = ", ".join(names[pid] for pid in finding.pids if pid in names)
    where = f"{containers}: " if containers else ""
    return f"warning: {where}{about}{finding.message} [{finding.code}]"


def _verdict(report: Report, strict: bool) -> tuple[str, Style]:
    if report.findings:
        return f"warning: {plural(len(report.findings), 'finding')}", "yellow"
    if not report.servers:
        return "found no inference server; in a container, this needs the host's PID namespace", "yellow"
    if strict and report.status == "healthy" and not report.proven:
        return "not proven: no finding, but a server was idle or only partly seen", "yellow"
    if not all(note.is_gap for _, note in report.notes):
        return "no finding under load, but a note has advice", "yellow"
    if report.status == "idle":
        return "idle: no thread was at work, so the placement is not proven; check again under load", "yellow"
    return "healthy: no finding under load", "green"


def _server(report: Report, server: Server, colour: bool) -> Iterator[list[str]]:
    """Yield the sections about one server: a summary, its cores, and its processes."""
    title = f"server {server.pid} ({server.name}): {report.status_of(server)}"
    yield [
        styled(title, "bold", colour),
        paragraph(_summary(server, report.interval)),
        paragraph(plan_line(server.plan)),
    ]
    yield _map(report, server, colour)
    resting = sorted((process for process in server.processes if not process.active), key=lambda p: -p.resident)
    unlisted = {process.pid for process in resting[_MOST_IDLE_PROCESSES:]}
    listed = (process for process in server.processes if process.pid not in unlisted)
    lines = [line for process in listed for line in _process(server, process, colour)]
    if unlisted:
        lines.append(f"and {len(unlisted)} more with no thread at work")
    yield lines


def _summary(server: Server, interval: float) -> str:
    quota = f", with a quota of {server.machine.quota:g}" if server.machine.quota else ""
    lease = f"; has a lease of {cpus_named(server.lease)}" if server.lease else ""
    allowed = cpus_named(server.machine.allowed)
    return f"used {server.used:.2f} CPUs over {interval:g} s; may use {allowed}{quota}{lease}"


def _map(report: Report, server: Server, colour: bool) -> list[str]:
    """Draw the server's cores, each marked by what runs on it."""
    working = Counter(thread.cpu for thread in server.active)
    waiting = {tid for finding in report.findings if finding.code in _CONTENTION for tid in finding.tids}
    contested = {thread.cpu for thread in server.active if thread.tid in waiting}
    reserved = server.plan.reserved if server.plan else NO_CPUS
    store = store_of(server.plan)

    def mark(core: Core) -> Mark:
        if not contested.isdisjoint(core.cpus):
            return _STACKED
        if not store.isdisjoint(core.cpus):
            return _STORE
        if count := sum(working[cpu] for cpu in core.cpus):
            return _BUSY if count == 1 else _SHARED
        if server.own_cpus.isdisjoint(core.cpus):
            return _OTHERS
        return IDLE if reserved.isdisjoint(core.cpus) else _RESERVED

    return draw_map(server.machine.nodes, server.machine.cores, mark, _LEGEND, colour=colour)


def _process(server: Server, process: Process, colour: bool) -> Iterator[str]:
    working = f"{len(process.active)} of {plural(len(process.threads), 'thread')} at work"
    yield f"process {process.pid} ({process.name}): {working}"
    threads = sorted(process.active, key=lambda thread: (thread.cpu, thread.tid))
    if len(threads) > _MOST_ROWS:
        yield styled("  thread@CPU", "dim", colour)
        yield from _grid([f"{thread.tid}@{thread.cpu}" for thread in threads])
        waiting = [thread for thread in threads if thread.wait >= _NOTABLE_WAIT]
        threads = sorted(waiting, key=lambda thread: -thread.wait)[: _MOST_ROWS // 4]
        if threads:
            yield styled("  the longest waits:", "dim", colour)
    if threads:
        header = ("thread", "name", "CPU", "core", "node", "ran", "waited", "mask")
        yield from table(header, [_row(server, thread) for thread in threads], colour, "  ")
    if process.pages:
        yield from _pages(process.pages)


def _grid(cells: list[str]) -> Iterator[str]:
    width = max(map(len, cells)) + 2
    across = max(1, WIDTH // width)
    for start in range(0, len(cells), across):
        yield "  " + "".join(cell.ljust(width) for cell in cells[start : start + across]).rstrip()


def _row(server: Server, thread: Thread) -> tuple[str, ...]:
    core = server.core_of.get(thread.cpu)
    place = (str(core.cpus[0]), str(core.node)) if core else ("?", "?")
    times = f"{thread.run:.0%}", f"{thread.wait:.0%}"
    return str(thread.tid), thread.name, str(thread.cpu), *place, *times, thread.mask.brief()


def _pages(pages: Pages) -> Iterator[str]:
    kinds = (
        f"{kind} {', '.join(f'{size(counts[node])} on node {node}' for node in sorted(counts))}"
        for kind, counts in pages.by_kind().items()
        if counts
    )
    if text := "; ".join(kinds):
        yield paragraph(f"pages: {text}", "  ")


def as_overview(report: Report, *, strict: bool = False, colour: bool = False) -> str:
    """Return the report with one row for each server."""
    rows = [_overview_row(report, server) for server in report.servers]
    title = f"{plural(len(rows), 'inference server')} in sight"
    sections = []
    if rows:
        sections.append([title, *table(_OVERVIEW_HEADER, rows, colour, "  ")])
    if report.host and (rows or report.host.holders):
        sections += _host_map(report.host, colour)
    return _framed(report, sections, strict, colour)


def _host_map(host: HostMap, colour: bool) -> Iterator[list[str]]:
    """Yield a map of the host's cores, each marked with its holder, and then a table of the holders."""
    marks = [rank_mark(index) for index in range(len(host.holders))]

    def mark(core: Core) -> Mark:
        held = [mark for mark, holder in zip(marks, host.holders, strict=True) if holder.cpus.intersection(core.cpus)]
        if len(held) > 1:
            return _STACKED
        return held[0] if held else IDLE

    legend = ((_STACKED, "several holders"), (IDLE, "no holder"))
    *cores, key = draw_map(host.nodes, host.cores, mark, legend, colour=colour)
    yield ["who holds the host's cores", *cores, key.rstrip(": ")]
    rows = []
    for own, holder in zip(marks, host.holders, strict=True):
        name = host.container_names.get(holder.pid, holder.name)
        rows.append((own.symbol, name, str(holder.pid), holder.cpus.brief(), holder.by))
    if rows:
        yield table(("mark", "holder", "PID", "CPUs", "held by"), rows, colour, "  ")


def _overview_row(report: Report, server: Server) -> tuple[str, ...]:
    codes = [finding.code for finding in report.findings if server.pid in finding.pids]
    quota = f", quota {server.machine.quota:g}" if server.machine.quota else ""
    no_record = "no" if server.record_seen else "?"
    return (
        str(server.pid),
        server.identity.engine if server.identity else "",
        report.container_of(server) or "-",
        _ports(server),
        "yes" if server.launch else no_record,
        server.machine.allowed.brief() + quota,
        f"{server.used:.2f}",
        f"{server.waited:.2f}",
        " ".join(dict.fromkeys(codes)) or report.status_of(server),
    )


def _ports(server: Server) -> str:
    if server.ports is None:
        return "?"
    return ",".join(map(str, server.ports[:_MOST_PORTS])) or "-"
