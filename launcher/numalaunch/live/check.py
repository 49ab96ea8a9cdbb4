"""`check` as one operation: find the servers, sample them and judge."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..model.errors import LaunchError
from .findings import CODES, Report
from .rules.judge import judge, notes_on
from .sampling.discovery import all_trees
from .sampling.sampler import sample
from .sampling.trees import ProcessTree, find_trees
from .sampling.views import OneLook


def check(pids: Sequence[int], interval: float, only: Collection[str] = CODES) -> Report:
    """With no PID, it looks at the servers that numalaunch started, or else at a container's first process."""
    reader, unseen = OneLook(), dict[int, str]()
    trees = find_trees(reader, pids, unseen)
    report = _report(reader, trees, interval, only, unseen) if trees else None
    if report is None or not report.servers:
        raise LaunchError(next(iter(unseen.values())))
    return report


def check_all(interval: float, only: Collection[str] = CODES) -> Report:
    """Every inference server in sight, which may be none."""
    reader, unseen = OneLook(), dict[int, str]()
    return _report(reader, all_trees(reader, unseen), interval, only, unseen)


def _report(
    reader: OneLook, trees: Sequence[ProcessTree], interval: float, only: Collection[str], unseen: dict[int, str]
) -> Report:
    codes = tuple(code for code in CODES if code in only)
    servers = sample(reader, trees, interval, unseen, with_pages="remote-pages" in codes) if trees else ()
    findings = judge(servers, codes)
    return Report(servers, findings, interval, codes, notes_on(servers, findings, codes), unseen)
