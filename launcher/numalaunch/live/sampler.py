"""Watch process trees for a moment. All of them are watched over the same period."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ..system.reader import Reader
from .counters import idle_between, read_cpu_times
from .observation import Server
from .reading import read_server, read_trees
from .trees import ProcessTree


def sample(
    reader: Reader, trees: Sequence[ProcessTree], interval: float, with_pages: bool = True
) -> tuple[Server, ...]:
    """Counting pages walks the server's page tables, so it can be left out."""
    firsts = read_trees(reader, trees)
    # The CPUs are timed between the two readings, which would themselves keep one from being idle.
    cpu_times = read_cpu_times(reader)
    time.sleep(interval)
    idle = idle_between(cpu_times, read_cpu_times(reader))
    lasts = read_trees(reader, trees)
    return tuple(read_server(reader, *each, idle, with_pages) for each in zip(trees, firsts, lasts, strict=True))
