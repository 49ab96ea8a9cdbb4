"""Watch process trees for a moment. All of them are watched over the same period."""

from __future__ import annotations

import time
from collections.abc import Sequence

from ...model.errors import LaunchError
from ...system.reader import Reader
from ..observation import Server
from .counters import idle_between, read_cpu_times
from .reading import read_server, read_trees
from .trees import ProcessTree
from .views import view_of


def sample(
    reader: Reader, trees: Sequence[ProcessTree], interval: float, unseen: dict[int, str], with_pages: bool = True
) -> tuple[Server, ...]:
    """`unseen` receives those that exit meanwhile. Counting pages walks page tables, so it can be left out."""
    views = [view_of(reader, tree.pid) for tree in trees]
    began = time.monotonic()
    firsts = read_trees(reader, trees, views, [None] * len(trees))
    # The CPUs are timed between the two readings, which would themselves keep one from being idle.
    cpu_times = read_cpu_times(reader)
    # Each thread is timed from its own first reading, so the time that the others' took is part of its sample.
    time.sleep(max(interval / 2, interval - (time.monotonic() - began)))
    idle = idle_between(cpu_times, read_cpu_times(reader))
    servers = []
    for view, tree, first, last in zip(views, trees, firsts, read_trees(reader, trees, views, firsts), strict=True):
        try:
            servers.append(read_server(view, tree, first, last, idle, with_pages))
        except LaunchError as error:
            unseen[tree.pid] = str(error)
    return tuple(servers)
