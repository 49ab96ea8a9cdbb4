"""Say what a sample could not see, as far as it bears on the findings that were asked for."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ...model.phrases import plural
from ..findings import CODES, Remark
from ..observation import Server

_NEED_A_PLAN = {"cpuset-changed", "outside-plan"}
_NEED_DELAYS = {"threads-stacked", "too-many-threads", "replicas-overlap"}


def gaps_in(server: Server, asked: Collection[str]) -> Iterator[Remark]:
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
    return f"{plural(len(pids), 'PID')} ({', '.join(map(str, pids[:8]))}{', ...' * (len(pids) > 8)})"
