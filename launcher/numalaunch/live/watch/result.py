"""What a repair tells the watcher."""

from __future__ import annotations

from typing import NamedTuple


class Result(NamedTuple):
    lines: tuple[str, ...] = ()
    # The processes whose work calls for another try. None does once the repair is finished.
    awaited: tuple[int, ...] = ()
    # For each server that a restart would help: its PID, its start time and the name of its history.
    restartable: tuple[tuple[int, int, str], ...] = ()
