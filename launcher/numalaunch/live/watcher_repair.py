"""One repair by the watcher, and the history of the restarts that repairs have led to."""

from __future__ import annotations

import os
import re
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ..model.errors import LaunchError
from ..model.parsers import natural
from ..system.files import read_owned, write_whole
from ..system.launch_record import FOLDERS, LaunchRecord
from ..system.reader import LiveReader
from .claims import is_claimed
from .discovery import ProcessTree, find_trees
from .formatting import plan_line
from .moves import Caller, Status
from .repin import repin_tree
from .repin_text import verdict
from .replan import recount
from .views import cgroups_of

# The seconds for which the limits must hold still before a day's first restart, and before its second.
FIRST_HOLD = 10.0
SECOND_HOLD = 600.0
_FORGOTTEN_AFTER = 86_400
# After this many restarts the hold is longer than the time that they are remembered for.
_MOST_KEPT = 12
_HISTORY_BYTES = 4096
# What a supervisor names anew at each start: a container's id, or a transient unit's.
_RUN_ID = re.compile(r"[0-9a-f]{32,}")


@dataclass
class RepairResult:
    """What a repair tells the watcher."""

    lines: list[str] = field(default_factory=list)
    # The processes whose work calls for another try. None does once the repair is finished.
    awaited: list[int] = field(default_factory=list)
    # The servers that a restart would help.
    restartable: dict[ProcessTree, History] = field(default_factory=dict)


def repair_servers(pid: int, interval: float) -> RepairResult:
    """Repair a server, or those that were launched under it and have no watcher of their own."""
    result = RepairResult()
    unseen: dict[int, str] = {}
    try:
        for tree in find_trees(LiveReader(), [pid], unseen):
            if tree.pid == pid or not is_claimed(tree.pid):
                _repair(tree, interval, result)
    except Exception as error:  # the watcher must outlive any one repair
        return RepairResult([f"warning: cannot repair: {error}"])
    result.lines += [f"warning: cannot repair: {reason}" for reason in unseen.values()]
    return result


def _repair(tree: ProcessTree, interval: float, result: RepairResult) -> None:
    """Repair one server, and add to `result` what there is to say, to wait for and to restart."""
    try:
        outcome = repin_tree(tree, interval, Caller.WATCHER)
    except LaunchError as error:
        result.lines.append(f"warning: {error}")
        return
    result.lines.append(f"server {tree.pid}: {verdict(outcome)} ({plan_line(outcome.plan)})")
    result.lines += [f"note: {limit}" for limit in outcome.moves.limits]
    result.lines += [f"warning: {failure}" for failure in outcome.failures]
    if outcome.moves.status is not Status.DONE:
        result.awaited += [process.pid for process in outcome.server.processes]
    if advice := recount(outcome.server, outcome.plan):
        result.lines.append(f"warning: {advice.message}")
        if advice.restart_helps and tree.record:
            name = history_name(cgroups_of(LiveReader(), tree.pid), tree.record)
            result.restartable[ProcessTree(tree.pid, tree.started)] = History(name)


def history_name(cgroups: str, record: LaunchRecord) -> str:
    """Return the file name of a history, which is the same for a server and the one that replaces it."""
    identity = _RUN_ID.sub("", cgroups), record.plan.engine, record.plan.replica, record.options.get("cpus")
    return f"numalaunch-restarts-{os.geteuid()}-{zlib.crc32(ascii(identity).encode()):08x}"


class History:
    """The restarts that this user's watchers have caused, so that a flapping pool cannot cause a loop.

    It must outlive the server and its container. A pod keeps /dev/shm when a container restarts, and Docker keeps
    /tmp, so it is written to both.
    """

    def __init__(self, name: str, folders: Sequence[str] = FOLDERS) -> None:
        self._paths = [f"{folder}/{name}" for folder in folders]

    def hold(self) -> float:
        """Return how long the limits must hold still before a restart. It doubles with each one of the last day."""
        count = len(self._recent())
        if not count:
            return FIRST_HOLD
        return SECOND_HOLD * (1 << (count - 1))

    def add(self) -> bool:
        """Note a restart, and return whether it could be written anywhere."""
        text = " ".join(map(str, [*self._recent(), int(time.time())]))
        noted = False
        for path in self._paths:
            with suppress(OSError):
                write_whole(path, text.encode(), 0o644)
                noted = True
        return noted

    def _recent(self) -> list[int]:
        """Return the times of the last day's restarts."""
        text = b" ".join(read_owned(path, [os.geteuid()], _HISTORY_BYTES) or b"" for path in self._paths)
        times = {natural(word) or 0 for word in os.fsdecode(text).split()}
        return sorted(at for at in times if abs(time.time() - at) < _FORGOTTEN_AFTER)[-_MOST_KEPT:]
