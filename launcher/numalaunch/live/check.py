"""`check`: find the servers, sample them, apply every rule, and note what the sample could not see."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ..model.errors import LaunchError
from ..model.phrases import plural
from . import contention, drift
from .discovery import ProcessTree, all_trees, find_trees
from .findings import CODES, Code, Finding, Remark, Report
from .host_map import read_host_map
from .idle_stacks import stacked_while_idle
from .observation import Server
from .remedies import fitting_plan, remedy_for, restart_advice
from .sampler import sample
from .views import OneLook

_RULES = (
    drift.cpuset_changed,
    drift.outside_plan,
    drift.outside_store,
    contention.threads_stacked,
    contention.too_many_threads,
    contention.idle_cores,
    contention.throttled,
    drift.remote_pages,
)
# How many PIDs a note names.
_MOST_LISTED = 8
_NEED_A_PLAN: set[Code] = {"cpuset-changed", "outside-plan"}
_NEED_DELAYS: set[Code] = {"threads-stacked", "too-many-threads", "replicas-overlap"}


def check(pids: Sequence[int], interval: float, only: Collection[Code] = CODES) -> Report:
    """Check these servers, or with no PID those that numalaunch started, or else a container's first process."""
    reader = OneLook()
    unseen: dict[int, str] = {}
    report = _report(reader, find_trees(reader, pids, unseen), interval, only, unseen)
    if not report.servers:
        raise LaunchError(next(iter(unseen.values())))
    return report


def check_all(interval: float, only: Collection[Code] = CODES) -> Report:
    """Check every inference server in sight, which may be none."""
    reader = OneLook()
    unseen: dict[int, str] = {}
    return _report(reader, all_trees(reader, unseen), interval, only, unseen)


def with_host_map(report: Report) -> Report:
    """Add who holds each of the host's cores, and the containers' names, for which an engine's client may be run."""
    return replace(report, host=read_host_map(OneLook(), report.servers))


def _report(
    reader: OneLook, trees: Sequence[ProcessTree], interval: float, only: Collection[Code], unseen: dict[int, str]
) -> Report:
    codes = tuple(code for code in CODES if code in only)
    servers = sample(reader, trees, interval, unseen, with_pages="remote-pages" in codes) if trees else ()
    findings = judge(servers, codes)
    return Report(servers, findings, interval, codes, notes_on(servers, findings, codes), unseen)


def judge(servers: Sequence[Server], codes: Collection[Code] = CODES) -> tuple[Finding, ...]:
    """Return the findings with these codes, each with its remedy, and causes before their effects."""
    found = [finding for server in servers for rule in _RULES for finding in rule(server)]
    found += contention.replicas_overlap(servers)
    found += stacked_while_idle(servers)
    # Wiped masks are only a sign of a change, so a finding that says more stands for them.
    explained = {finding.pids for finding in found if finding.code in _NEED_A_PLAN.intersection(codes)}
    for server in servers:
        if (server.pid,) not in explained:
            found += drift.masks_wiped(server)
    asked_for = [finding for finding in found if finding.code in codes]
    asked_for.sort(key=lambda finding: CODES.index(finding.code))
    by_pid = {server.pid: server for server in servers}
    return tuple(_with_remedy(finding, by_pid[finding.pids[0]]) for finding in asked_for)


def _with_remedy(finding: Finding, server: Server) -> Finding:
    return finding if finding.remedy else replace(finding, remedy=remedy_for(finding, server))


def notes_on(
    servers: Sequence[Server], findings: Sequence[Finding], codes: Collection[Code] = CODES
) -> tuple[tuple[int, Remark], ...]:
    """Return the notes with their servers' PIDs. Advice is given only where no finding may explain what was seen."""
    faulty = {pid for finding in findings for pid in finding.pids}
    notes = [(server.pid, gap) for server in servers for gap in gaps_in(server, codes)]
    for server in servers:
        if server.pid in faulty:
            continue
        if "replicas-overlap" in codes:
            notes += [(server.pid, note) for note in contention.waits_for_neighbour(server)]
        if "idle-cores" in codes:
            with suppress(LaunchError):
                notes += [(server.pid, note) for note in _uses_few_cores(server)]
    return tuple(notes)


def _uses_few_cores(server: Server) -> Iterator[Remark]:
    """Note a server whose workers are all busy on under half of its cores, if a launch would give it more threads."""
    busy_workers = {thread.pid for thread in server.computing}
    if len(busy_workers) < server.worker_count or not contention.leaves_most_cores_idle(server):
        return
    plan = fitting_plan(server)
    used = len(server.computing)
    cores = len(server.cores_in(plan.allowed))
    uses_under_half = 2 * used < min(cores, server.machine.quota or cores)
    launch_gives_more = used < sum(rank.threads for rank in plan.ranks)
    if uses_under_half and launch_gives_more:
        message = f"it computes on {used} of its {cores} cores; if it should use more, {restart_advice(server)}"
        yield Remark("uses-few-cores", message, is_gap=False)


def gaps_in(server: Server, asked: Collection[Code]) -> Iterator[Remark]:
    """Say what a sample could not see, as far as it bears on the findings that were asked for."""
    codes = set(asked)
    if codes & _NEED_DELAYS and not server.delays_seen:
        yield Remark(
            "no-schedstat", "this kernel keeps no run-queue delays, so waiting is estimated from thread states"
        )
    closed = [process.pid for process in server.processes if process.pages is None]
    if "remote-pages" in codes and closed:
        yield Remark("pages-unreadable", f"may not read the pages of {_listed(closed)}; run with CAP_SYS_PTRACE")
    if not server.cgroup_seen:
        yield Remark(
            "cgroup-unseen", "its cpuset and quota are not visible from here; run in its container or on the host"
        )
    if server.strays:
        yield Remark("other-cpuset", f"left out {_listed(server.strays)}, in another cpuset; name each on its own")
    named_one_that_needs_a_plan = codes != set(CODES) and codes & _NEED_A_PLAN
    if named_one_that_needs_a_plan and not server.launch:
        yield Remark(
            "no-plan",
            f"there is no record of a launch, so {' and '.join(sorted(codes & _NEED_A_PLAN))} cannot be found",
        )


def _listed(pids: Sequence[int]) -> str:
    shown = ", ".join(map(str, pids[:_MOST_LISTED]))
    more = ", ..." if len(pids) > _MOST_LISTED else ""
    return f"{plural(len(pids), 'PID')} ({shown}{more})"
