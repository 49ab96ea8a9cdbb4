"""`check` as one operation: find the servers, sample them and judge."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..model.errors import LaunchError
from .findings import CODES, Code, Report
from .rules.judge import judge, notes_on
from .sampling.discovery import ProcessTree, all_trees, find_trees
from .sampling.sampler import sample
from .sampling.views import OneLook


def check(pids: Sequence[int], interval: float, only: Collection[Code] = CODES) -> Report:
    """Check these servers, or with no PID those that numalaunch started, or else a container's first process."""
    reader, unseen = OneLook(), dict[int, str]()
    trees = find_trees(reader, pids, unseen)
    report = _report(reader, trees, interval, only, unseen) if trees else None
    if report is None or not report.servers:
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
