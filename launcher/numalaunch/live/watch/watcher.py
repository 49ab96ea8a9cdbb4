"""`repin --watch`: wait for a server's limits to change, and repair it. While it waits it has loaded little."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from ...model.errors import LaunchError
from ...system.reader import LiveReader
from ...system.tasks import WATCHER_NAME
from ..sampling.trees import ProcessTree, sole_tree, tree_of
from .claim import claim
from .errand import repair_in_child
from .limits import LimitReader, cpu_seconds
from .restarts import History
from .result import Result
from .schedule import Schedule

_TICK = 1.0
_READER = LiveReader()


def watch(
    pids: Sequence[int], interval: float, say: Callable[[str], None], *, restart: bool, quiet: bool, from_launch: bool
) -> None:
    """Return when the server has ended. A launch may end at once, or be wrapped twice, and neither is an error."""
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(WATCHER_NAME)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        tree = tree_of(_READER, pids[0]) if from_launch else sole_tree(_READER, pids)
        _claim(tree.pid)
    except LaunchError:
        if from_launch:
            return
        raise
    if restart and not tree.record and not from_launch:
        raise LaunchError(
            f"--restart cannot change the thread count of process {tree.pid}, which numalaunch did not start;"
            " leave it out, or start the server with numalaunch --watch restart"
        )
    watcher = _Watcher(tree, interval, restart, lambda line: say(f"numalaunch: watcher: {line}"))
    watcher.run(quiet, look_first=not from_launch)


def _claim(pid: int) -> None:
    try:
        if claim(pid) is None:
            raise LaunchError(f"process {pid} has a watcher already; end that one first (its name is {WATCHER_NAME})")
    except OSError as error:
        raise LaunchError(f"cannot watch process {pid} ({error.strerror}); name a running server") from None


class _Watcher:
    def __init__(self, tree: ProcessTree, interval: float, restart: bool, say: Callable[[str], None]) -> None:
        self.tree, self.interval, self.restart, self.say = tree, interval, restart, say
        self.limits = LimitReader(tree.pid)
        if not self.limits.sees_cgroup:
            raise LaunchError(f"cannot watch process {tree.pid}, whose cgroup is not visible; mount /sys/fs/cgroup")
        self.seen = self.limits.read()
        self.schedule = Schedule(time.monotonic())
        self.last = Result()
        self.restart_at: dict[tuple[int, int, str], float] = {}
        self.exit_notice: list[int] = []
        with suppress(OSError, AttributeError):  # without a pidfd, the end is noticed at the next tick
            self.exit_notice.append(os.pidfd_open(tree.pid))

    def run(self, quiet: bool, look_first: bool) -> None:
        self.limits.mark(self.seen.cpus)
        if not quiet:
            self.say(f"watching process {self.tree.pid}: {self.seen}")
        if self.tree.record and (look_first or not self.seen.are_those_of(self.tree.record)):
            self.schedule.changed(time.monotonic())
        while self._is_alive():
            used = cpu_seconds(self.last.awaited)
            if select.select(self.exit_notice, [], [], _TICK)[0]:
                return
            self._notice_changes()
            if self.schedule.repair_is_due(time.monotonic(), (cpu_seconds(self.last.awaited) - used) / _TICK):
                self._repair()
            elif self.restart_at and not self.schedule.is_settling:
                self._restart_those_due()

    def _is_alive(self) -> bool:
        return bool(self.exit_notice) or self.tree.is_alive(_READER)

    def _notice_changes(self) -> None:
        now = self.limits.read()
        if now == self.seen and not self.limits.masks_were_wiped():
            return
        if not self.schedule.is_settling and self.tree.is_alive(_READER):
            what = f"went from {self.seen} to {now}" if now != self.seen else "changed and changed back"
            self.say(f"the limits {what}")
        self.seen = now
        self.limits.mark(now.cpus)
        self.schedule.changed(time.monotonic())

    def _repair(self) -> None:
        said = () if self.schedule.is_settling else self.last.lines
        self.last = repair_in_child(self.tree.pid, self.interval)
        self.schedule.repaired(time.monotonic(), finished=not self.last.awaited)
        if not self.tree.is_alive(_READER):
            return
        for line in self.last.lines:
            if line not in said:
                self.say(line)
        if self.restart and not said:
            holds = {server: History(server[2]).hold() for server in self.last.restartable}
            self.restart_at = {server: self.schedule.changed_at + hold for server, hold in holds.items()}
            for (pid, _, _), hold in holds.items():
                self.say(f"server {pid} will be stopped for a restart once the limits have held for {hold:g} s")

    def _restart_those_due(self) -> None:
        for server in [server for server, at in self.restart_at.items() if time.monotonic() >= at]:
            del self.restart_at[server]
            pid, started, history = server
            if not ProcessTree(pid, started, None).is_alive(_READER):
                continue
            if not History(history).add():
                self.say("warning: no restart, since nothing would prevent a loop; make /dev/shm or /tmp writable")
                continue
            self.say(f"stopping server {pid} with SIGTERM, so that its supervisor starts it with a fitting count")
            try:
                os.kill(pid, signal.SIGTERM)
            except OSError as error:
                self.say(f"warning: cannot stop server {pid} ({error.strerror}); run the watcher as its user")
