"""`check` as one operation: find the servers, sample them and judge."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..system.reader import LiveReader
from .findings import CODES, Report
from .gaps import gaps_in
from .judge import judge
from .sampler import sample
from .trees import find_trees


def check(pids: Sequence[int], interval: float, only: Collection[str] = CODES) -> Report:
    """With no PID, it looks at the servers that numalaunch started, or else at a container's first process."""
    reader, codes = LiveReader(), tuple(code for code in CODES if code in only)
    servers = sample(reader, find_trees(reader, pids), interval, with_pages="remote-pages" in codes)
    gaps = tuple((server.pid, gap) for server in servers for gap in gaps_in(server, codes))
    return Report(servers, judge(servers, codes), interval, codes, gaps)
