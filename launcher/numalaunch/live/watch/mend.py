"""One repair by the watcher, of its server or of those that were launched under it."""

from __future__ import annotations

from collections.abc import Iterator

from ...model.errors import LaunchError
from ...system.reader import LiveReader
from ..phrases import plan_line
from ..repair.recount import Recount, recount
from ..repair.repin import Outcome, repin_tree
from ..repair.text import verdict
from ..sampling.trees import find_trees
from ..sampling.views import cgroups_of
from .claim import is_claimed
from .restarts import history_name
from .result import Result


def mend(pid: int, interval: float) -> Result:
    reader = LiveReader()
    lines: list[str] = []
    awaited: list[int] = []
    restartable = []
    for tree in find_trees(reader, [pid]):
        if tree.pid != pid and is_claimed(tree.pid):
            continue
        try:
            outcome = repin_tree(tree, interval, unattended=True)
        except LaunchError as error:
            lines.append(f"warning: {error}")
            continue
        advice = recount(outcome.server, outcome.plan)
        lines += _lines(outcome, advice)
        if outcome.moves.awaits_load:
            awaited += [process.pid for process in outcome.server.processes]
        if advice and advice.restart_helps and tree.record:
            restartable.append((tree.pid, tree.started, history_name(cgroups_of(reader, tree.pid), tree.record)))
    return Result(tuple(lines), tuple(awaited), tuple(restartable))


def _lines(outcome: Outcome, advice: Recount | None) -> Iterator[str]:
    yield f"server {outcome.server.pid}: {verdict(outcome)} ({plan_line(outcome.plan)})"
    yield from (f"note: {limit}" for limit in outcome.moves.limits)
    yield from (f"warning: {failure}" for failure in outcome.failures)
    if advice:
        yield f"warning: {advice.message}"
