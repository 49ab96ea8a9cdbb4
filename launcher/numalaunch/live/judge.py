"""Apply every rule to the sampled servers."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from . import contention, drift
from .findings import CODES, Finding
from .observation import Server

_RULES = (
    drift.cpuset_changed,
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
    found += contention.replicas_overlap(servers)
    return tuple(sorted((f for f in found if f.code in codes), key=lambda finding: CODES.index(finding.code)))
