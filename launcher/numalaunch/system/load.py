"""Read how busy each node is, for the choice that --pin node makes."""

from __future__ import annotations

import os
import time
from dataclasses import replace

from ..model.machine import Machine
from ..model.parsers import natural
from .reader import Reader

_SAMPLE_SECONDS = 0.1


def with_load(reader: Reader, machine: Machine) -> Machine:
    """A machine that is kept as files has only its figures since boot, and gives every process the same turn."""
    before: dict[int, tuple[int, int]] = {}
    if reader.live:
        before = _ticks(reader)
        time.sleep(_SAMPLE_SECONDS)
        # Pods differ in their host's name, by one within a StatefulSet, and other processes in their id.
        machine = replace(machine, turn=sum(os.fsencode(os.uname().nodename)) + os.getpid())
    after = _ticks(reader)
    nodes = {}
    for id, node in machine.nodes.items():
        cpus = [cpu for cpu in node.cpus & machine.allowed if cpu in after]
        idle, total = (sum(after[cpu][kind] - before.get(cpu, (0, 0))[kind] for cpu in cpus) for kind in (0, 1))
        nodes[id] = replace(node, idle=idle / total) if total > 0 else node
    return replace(machine, nodes=nodes)


def _ticks(reader: Reader) -> dict[int, tuple[int, int]]:
    """Each CPU's idle time, which includes waiting for a disk, and its whole time."""
    ticks = {}
    for name, line in reader.fields("/proc/stat", None).items():
        if name.startswith("cpu") and (cpu := natural(name[3:])) is not None:
            times = [natural(word) or 0 for word in line.split()[:8]]
            ticks[cpu] = sum(times[3:5]), sum(times)
    return ticks
