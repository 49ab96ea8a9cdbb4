"""Find every inference server in sight: by its launch record, its command, or the title that its engine gives it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ...command.installation import Installation
from ...command.wrappers import see_through
from ...engines.registry import all_engines, engines_mentioned, is_engine
from ...model.errors import LaunchError
from ...model.options import Options
from ...system import launch_record
from ...system.reader import Reader
from ...system.tasks import NAME_BYTES, Stat, read_processes
from ..observation import Identity
from .containers import ContainerNames
from .trees import ProcessTree, require_proc

_TITLES = {engine.process_title[:NAME_BYTES]: engine.name for engine in all_engines() if engine.process_title}


def all_trees(reader: Reader, unseen: dict[int, str]) -> list[ProcessTree]:
    """The servers, none within another. `unseen` receives those that cannot be looked at, each with the reason."""
    require_proc(reader)
    stats = {pid: stat for pid, stat in read_processes(reader).items() if not stat.kernel and pid != os.getpid()}
    launched = dict(_launched(reader, stats, unseen))
    # As with a named PID, a wrapper stands for what was launched under it.
    wrappers = {ancestor for pid in launched for ancestor in _ancestors(stats, pid)}
    found = {pid: Identity(record.plan.engine) for pid, record in launched.items() if pid not in wrappers}
    for pid in stats.keys() - wrappers - found.keys():
        if identity := _recognised(reader, pid, stats[pid]):
            found[pid] = identity
    containers, taken = ContainerNames(reader), found.keys() | unseen.keys()
    trees = (
        ProcessTree(pid, stats[pid].started, launched.get(pid), replace(found[pid], container=containers.of(pid)))
        for pid in sorted(found.keys() - unseen.keys())
        if taken.isdisjoint(_ancestors(stats, pid))
    )
    return [tree for tree in trees if tree.is_alive(reader)]


def _launched(
    reader: Reader, stats: Mapping[int, Stat], unseen: dict[int, str]
) -> Iterator[tuple[int, launch_record.LaunchRecord]]:
    """Each container's folders are listed once, and only a process that started when a record says is asked."""
    start_times: dict[tuple[str | None, ...], set[int]] = {}
    for pid, stat in stats.items():
        home = tuple(reader.link(f"/proc/{pid}/ns/{kind}") for kind in ("pid", "mnt"))
        if home not in start_times:
            start_times[home] = {started for _, started in launch_record.files_in_sight(pid)}
        try:
            if stat.started in start_times[home] and (record := launch_record.find(pid)) and record.pid == pid:
                yield pid, record
        except launch_record.DamagedRecord as error:
            unseen[pid] = str(error)


def _recognised(reader: Reader, pid: int, stat: Stat) -> Identity | None:
    """The command line is only matched here, and goes no further."""
    line = reader.text(f"/proc/{pid}/cmdline") or ""
    try:
        if any(engines_mentioned(line)) and (identity := _by_command(line.split("\0"), stat.name)):
            return identity
    except LaunchError:
        pass
    return next((Identity(name) for title, name in _TITLES.items() if stat.name.startswith(title)), None)


def _by_command(words: list[str], process_name: str) -> Identity | None:
    program = see_through(words, {}, is_engine)
    # A wrapper such as tini or sh -c has the engine's words too. Only an interpreter is the program that it runs.
    is_itself = len(program.words) == len(words) or words[0] == program.python
    if program.inner_flags is not None or not (is_itself or process_name == program.name[:NAME_BYTES]):
        return None
    engines = [engine for engine in engines_mentioned(program.name) if engine.recognises(program)]
    if not engines:
        return None
    engine = engines[-1]  # a plugin stands before its host, and only the installation tells them apart
    if engine.process_title:
        return Identity(engine.name)
    workload = engine(program, Installation(program, live=False)).workload(Options(), accelerated=False)
    return Identity(engine.name, workload.threads.preset)


def _ancestors(stats: Mapping[int, Stat], pid: int) -> set[int]:
    found: set[int] = set()
    while pid in stats and (pid := stats[pid].parent) not in found:
        found.add(pid)
    return found
