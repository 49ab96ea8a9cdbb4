"""One repair by the watcher, and the history of the restarts that repairs have led to."""

from __future__ import annotations

import marshal
import os
import re
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ...model.errors import LaunchError
from ...model.parsers import natural
from ...system.files import read_owned, write_whole
from ...system.launch_record import FOLDERS, LaunchRecord
from ...system.reader import LiveReader
from ..formatting import plan_line
from ..repair.repin import Outcome, repin_tree
from ..repair.replan import Recount, recount
from ..repair.text import verdict
from ..sampling.discovery import find_trees
from ..sampling.views import cgroups_of
from .claim import is_claimed

FIRST_HOLD = 10.0
SECOND_HOLD = 600.0
_FORGOTTEN_AFTER = 86_400
_MOST_KEPT = 12
_HISTORY_BYTES = 4096
# What a supervisor names anew at each start: a container's id, or a transient unit's.
_RUN_ID = re.compile(r"[0-9a-f]{32,}")


class RepairResult(NamedTuple):
    """What a repair tells the watcher."""

    lines: tuple[str, ...] = ()
    # The processes whose work calls for another try. None does once the repair is finished.
    awaited: tuple[int, ...] = ()
    # For each server that a restart would help: its PID, its start time and the name of its history.
    restartable: tuple[tuple[int, int, str], ...] = ()


def repair_in_child(pid: int, interval: float) -> RepairResult:
    """Run one repair in a child process, so that what it allocates is gone afterwards."""
    try:
        reading, writing = os.pipe()
        with open(reading, "rb") as source, open(writing, "wb") as sink:
            if not (child := os.fork()):
                try:
                    sink.write(marshal.dumps(tuple(_repair(pid, interval))))
                    sink.close()
                finally:
                    os._exit(0)
            sink.close()
            output = source.read()
        os.waitpid(child, 0)
        return RepairResult(*marshal.loads(output))
    except (OSError, EOFError) as error:
        reason = error.strerror if isinstance(error, OSError) else "its process was killed"
        return RepairResult((f"warning: the repair did not finish ({reason}); it is tried again under load",), (pid,))


def _repair(pid: int, interval: float) -> RepairResult:
    try:
        return _repair_servers(pid, interval)
    except Exception as error:  # the watcher must outlive any one repair
        return RepairResult((f"warning: cannot repair: {error}",))


def _repair_servers(pid: int, interval: float) -> RepairResult:
    """Repair a server, or those that were launched under it and have no watcher of their own."""
    reader = LiveReader()
    lines: list[str] = []
    awaited: list[int] = []
    restartable = []
    unseen: dict[int, str] = {}
    for tree in find_trees(reader, [pid], unseen):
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
    lines += [f"warning: cannot repair: {reason}" for reason in unseen.values()]
    return RepairResult(tuple(lines), tuple(awaited), tuple(restartable))


def _lines(outcome: Outcome, advice: Recount | None) -> Iterator[str]:
    yield f"server {outcome.server.pid}: {verdict(outcome)} ({plan_line(outcome.plan)})"
    yield from (f"note: {limit}" for limit in outcome.moves.limits)
    yield from (f"warning: {failure}" for failure in outcome.failures)
    if advice:
        yield f"warning: {advice.message}"


def history_name(cgroups: str, record: LaunchRecord) -> str:
    """The file name of a history, which is the same for a server and the one that replaces it."""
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
        """How long the limits must have held still before a restart. It doubles with each restart of the last day."""
        count = len(self._recent())
        return SECOND_HOLD * (1 << count - 1) if count else FIRST_HOLD

    def add(self) -> bool:
        """Note a restart, and return whether it could be written anywhere."""
        text, noted = " ".join(map(str, [*self._recent(), int(time.time())])), False
        for path in self._paths:
            with suppress(OSError):
                write_whole(path, text.encode(), 0o644)
                noted = True
        return noted

    def _recent(self) -> list[int]:
        text = b" ".join(read_owned(path, [os.geteuid()], _HISTORY_BYTES) or b"" for path in self._paths)
        times = {natural(word) or 0 for word in os.fsdecode(text).split()}
        return sorted(at for at in times if abs(time.time() - at) < _FORGOTTEN_AFTER)[-_MOST_KEPT:]
