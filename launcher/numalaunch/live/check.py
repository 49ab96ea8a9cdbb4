"""`check`: find the servers, sample them, apply every rule, and note what the sample could not see."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ..model.errors import LaunchError
from ..model.phrases import plural
from . import contention, drift
from .discovery import ProcessTree, all_trees, find_trees
from .findings import CODES, Code, Finding, Remark, Report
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
_MOST_LISTED = 8
_NEED_A_PLAN: set[Code] = {"cpuset-changed", "outside-plan"}
_NEED_DELAYS: set[Code] = {"threads-stacked", "too-many-threads", "replicas-overlap"}


def check(pids: Sequence[int], interval: float, only: Collection[Code] = CODES) -> Report:
    """Check these servers, or with no PID those that numalaunch started, or else a container's first process."""
    reader, unseen = OneLook(), dict[int, str]()
    report = _report(reader, find_trees(reader, pids, unseen), interval, only, unseen)
    if not report.servers:
        raise LaunchError(next(iter(unseen.values())))
    return report


def check_all(interval: float, only: Collection[Code] = CODES) -> Report:
    """Check every inference server in sight, which may be none."""
    reader, unseen = OneLook(), dict[int, str]()
    return _report(reader, all_trees(reader, unseen), interval, only, unseen)


def _report(
    reader: OneLook, trees: Sequence[ProcessTree], interval: float, only: Collection[Code], unseen: dict[int, str]
) -> Report:
    codes = tuple(code for code in CODES if code in only)
    servers = sample(reader, trees, interval, unseen, with_pages="remote-pages" in codes) if trees else ()
    findings = judge(servers, codes)
    return Report(servers, findings, interval, codes, notes_on(servers, findings, codes), unseen)


def judge(servers: Sequence[Server], codes: Collection[Code] = CODES) -> tuple[Finding, ...]:
    """The findings with these codes, causes before their effects."""
    found = [finding for server in servers for rule in _RULES for finding in rule(server)]
    found += [*contention.replicas_overlap(servers), *contention.stacked_while_idle(servers)]
    # Wiped masks are only a sign of a change, so a finding that says more stands for them.
    explained = {f.pids for f in found if f.code in codes and f.code in _NEED_A_PLAN}
    found += [f for server in servers for f in drift.masks_wiped(server) if f.pids not in explained]
    by_pid = {server.pid: server for server in servers}
    found = [replace(f, remedy=f.remedy or remedy_for(f, by_pid[f.pids[0]])) for f in found if f.code in codes]
    return tuple(sorted(found, key=lambda finding: CODES.index(finding.code)))


def notes_on(
    servers: Sequence[Server], findings: Sequence[Finding], codes: Collection[Code] = CODES
) -> tuple[tuple[int, Remark], ...]:
    """The notes, each with its server's PID. Advice is given only where no finding may explain what was seen."""
    faulty = {pid for finding in findings for pid in finding.pids}
    notes = [(server.pid, gap) for server in servers for gap in gaps_in(server, codes)]
    for server in servers:
        if "replicas-overlap" in codes and server.pid not in faulty:
            notes += [(server.pid, note) for note in contention.waits_for_neighbour(server)]
        if "idle-cores" in codes and server.pid not in faulty:
            with suppress(LaunchError):
                notes += [(server.pid, note) for note in _uses_few_cores(server)]
    return tuple(notes)


def _uses_few_cores(server: Server) -> Iterator[Remark]:
    """A note if every worker is busy, on under half of the cores, and a launch would give them more threads."""
    used, all_work = len(server.computing), len({t.pid for t in server.computing}) >= server.worker_count
    if all_work and contention.leaves_most_cores_idle(server):
        plan = fitting_plan(server)
        cores = len(server.cores_in(plan.allowed))
        if 2 * used < min(cores, server.machine.quota or cores) and used < sum(rank.threads for rank in plan.ranks):
            message = f"it computes on {used} of its {cores} cores; if it should use more, {restart_advice(server)}"
            yield Remark("uses-few-cores", message, is_gap=False)


def gaps_in(server: Server, asked: Collection[Code]) -> Iterator[Remark]:
    """What a sample could not see, as far as it bears on the findings that were asked for."""
    codes = set(asked)
    if codes & _NEED_DELAYS and not server.delays_seen:
        yield Remark(
            "no-schedstat", "this kernel keeps no run-queue delays, so waiting is estimated from thread states"
        )
    if "remote-pages" in codes and (closed := [process.pid for process in server.processes if process.pages is None]):
        yield Remark("pages-unreadable", f"may not read the pages of {_listed(closed)}; run with CAP_SYS_PTRACE")
    if not server.cgroup_seen:
        yield Remark(
            "cgroup-unseen", "its cpuset and quota are not visible from here; run in its container or on the host"
        )
    if server.strays:
        yield Remark("other-cpuset", f"left out {_listed(server.strays)}, in another cpuset; name each on its own")
    if not server.launch and codes & _NEED_A_PLAN and codes != set(CODES):
        yield Remark(
            "no-plan",
            f"there is no record of a launch, so {' and '.join(sorted(codes & _NEED_A_PLAN))} cannot be found",
        )


def _listed(pids: Sequence[int]) -> str:
    shown = ", ".join(map(str, pids[:_MOST_LISTED]))
    more = ", ..." if len(pids) > _MOST_LISTED else ""
    return f"{plural(len(pids), 'PID')} ({shown}{more})"
