"""Wait for loaded servers to fall idle, so that they take no CPU from another arm's round."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterable

import psutil

from .memory import trees_of

# vLLM polls for a second after its last request. A server that polls for ever slows every round alike.
_MOST_SECONDS = 2
_WINDOW_SECONDS, _IDLE_CPU_SECONDS = 0.1, 0.015


async def until_idle(pids: Iterable[int]) -> None:
    processes = trees_of(pids)
    deadline = time.monotonic() + _MOST_SECONDS
    while processes and time.monotonic() < deadline:
        before = _cpu_seconds(processes)
        await asyncio.sleep(_WINDOW_SECONDS)
        if all(used - before.get(pid, 0) < _IDLE_CPU_SECONDS for pid, used in _cpu_seconds(processes).items()):
            return


def _cpu_seconds(processes: Iterable[psutil.Process]) -> dict[int, float]:
    used = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            used[process.pid] = times.user + times.system
    return used
