"""Apply every rule to the sampled servers."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..findings import CODES, Finding, Remark
from ..observation import Server
from . import contention, drift, masks, neighbours, resizes
from .gaps import gaps_in

_RULES = (
    resizes.cpuset_changed,
    drift.outside_plan,
    contention.threads_stacked,
    contention.too_many_threads,
    contention.idle_cores,
    contention.throttled,
    drift.remote_pages,
)


def judge(servers: Sequence[Server], codes: Collection[str] = CODES) -> tuple[Finding, ...]:
    """The findings with these codes, causes before their effects."""
    found = [finding for server in servers for rule in _RULES for finding in rule(server)]
    found += [*neighbours.replicas_overlap(servers), *masks.stacked_while_idle(servers)]
    # Wiped masks are only a sign of a change, so a finding that says more stands for them.
    explained = {f.pids for f in found if f.code in codes and f.code in ("cpuset-changed", "outside-plan")}
    found += [f for server in servers for f in resizes.masks_wiped(server) if f.pids not in explained]
    return tuple(sorted((f for f in found if f.code in codes), key=lambda finding: CODES.index(finding.code)))


def notes_on(
    servers: Sequence[Server], findings: Sequence[Finding], codes: Collection[str] = CODES
) -> tuple[tuple[int, Remark], ...]:
    """Each with its server's PID. A wait is put down to a neighbour only where no finding may explain it."""
    faulty = {pid for finding in findings for pid in finding.pids}
    notes = [(server.pid, gap) for server in servers for gap in gaps_in(server, codes)]
    for server in servers if "replicas-overlap" in codes else ():
        if server.pid not in faulty:
            notes += [(server.pid, note) for note in neighbours.waits_for_neighbour(server)]
    return tuple(notes)
