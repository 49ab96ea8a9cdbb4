"""`repin --watch`: wait for a server's limits to change, and repair it."""

import os
import select
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from ..model.errors import LaunchError
from ..system import launch_record
from ..system.reader import LiveReader
from ..system.tasks import WATCHER_NAME, read_stat, users_of
from .claims import claim, is_claimed, is_relieved, relieve
from .discovery import ProcessTree, sole_tree, tree_of
from .limits import LimitReader, cpu_seconds, stray_store_threads
from .observation import store_of
from .replan import options_of
from .watcher_repair import History, RepairResult, repair_servers

_READER = LiveReader()
# The seconds between two reads of the limits, and between two looks for a store's new threads.
_TICK = 1.0
_STORE_SECONDS = 5.0
# A repair waits until the limits have held still for this long, since a resize often comes in several steps.
SETTLE_SECONDS = 1.5
# Limits that never hold still are followed at this pace.
LONGEST_WAIT = 10.0
# An unfinished repair is tried again while the server uses this many CPUs, after a pause that doubles each time.
AT_WORK = 0.1
_FIRST_RETRY = 1.0
_LAST_RETRY = 300.0


def watch(
    pids: Sequence[int], interval: float, say: Callable[[str], None], *, restart: bool, quiet: bool, from_launch: bool
) -> None:
    """Watch a server, and return when it has ended."""
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(WATCHER_NAME)

    def log(line: str) -> None:
        say(f"numalaunch: watcher: {line}")

    if from_launch:
        _watch_launch(pids[0], interval, log, restart, quiet)
        return
    tree = sole_tree(_READER, pids)
    with ExitStack() as held:
        _claim_whole_server(tree, held)
        if restart and not tree.record:
            raise LaunchError(
                f"--restart cannot change the thread count of process {tree.pid}, which numalaunch did not start;"
                " leave it out, or start the server with numalaunch --watch restart"
            )
        Watcher(tree, interval, restart, log).run(quiet, from_launch=False)


def _claim_whole_server(tree: ProcessTree, held: ExitStack) -> None:
    """Claim a process, unless it or the launched server that it is a part of has a watcher."""
    server = tree.record.pid if tree.record else tree.pid
    try:
        whole_is_watched = server != tree.pid and is_claimed(server)
        if whole_is_watched or not claim(tree.pid, held):
            raise LaunchError(
                f"process {tree.pid} has a watcher already; end that one first (its name is {WATCHER_NAME})"
            )
    except OSError as error:
        raise LaunchError(f"cannot watch process {tree.pid} ({error.strerror}); name a running server") from None


def _watch_launch(pid: int, interval: float, say: Callable[[str], None], restart: bool, quiet: bool) -> None:
    """Watch a launch in place of the watchers of the launches around it, and take their work up again when it ends.

    A launch may end at once, or be wrapped twice, and neither is an error.
    """
    try:
        launches = [tree_of(_READER, pid)]
    except LaunchError:
        return
    launches += _watched_ancestors(pid)
    while launches:
        tree = launches.pop(0)
        with ExitStack() as held:
            try:
                if not tree.is_alive(_READER):
                    continue
                if not claim(tree.pid, held) or is_relieved(tree.pid):
                    return
            except OSError:
                continue
            for outer in launches:
                with suppress(OSError):
                    relieve(outer.pid, held)
            if tree.pid != pid and tree.record:
                restart = options_of(tree.record).watch == "restart"
                quiet = True
            Watcher(tree, interval, restart, say).run(quiet, from_launch=True)
            if tree.is_alive(_READER):
                return  # a watcher further down has taken over


def _watched_ancestors(pid: int) -> list[ProcessTree]:
    """Return this user's launches around a process that asked for a watcher, nearest first."""
    found = []
    with suppress(LaunchError):
        while (stat := read_stat(_READER, pid)) and (record := launch_record.find(stat.parent)):
            pid = record.pid
            if options_of(record).watch != "never" and os.geteuid() in users_of(_READER, pid):
                found.append(tree_of(_READER, pid))
    return found


class Watcher:
    """Follows the limits of one process tree."""

    def __init__(self, tree: ProcessTree, interval: float, restart: bool, say: Callable[[str], None]) -> None:
        self.tree = tree
        self.interval = interval
        self.restart = restart
        self.say = say
        self.limits = LimitReader(tree.pid)
        if not self.limits.sees_cgroup:
            raise LaunchError(f"cannot watch process {tree.pid}, whose cgroup is not visible; mount /sys/fs/cgroup")
        self.seen = self.limits.read()
        self.schedule = Schedule(time.monotonic())
        self.last = RepairResult()
        self.store_due = 0.0
        self.store_strays: set[int] = set()
        # When each server is to be stopped, and the history that its restart goes into.
        self.restarts: dict[ProcessTree, tuple[float, History]] = {}
        self.exit_notice: list[int] = []
        with suppress(OSError, AttributeError):  # without a pidfd, the end is noticed at the next tick
            self.exit_notice.append(os.pidfd_open(tree.pid))

    def run(self, quiet: bool, from_launch: bool) -> None:
        """Watch until the process ends or, for a launch's watcher, until a server below it has its own."""
        self.limits.mark(self.seen.cpus)
        if not quiet:
            self.say(f"watching process {self.tree.pid}: {self.seen}")
        record = self.tree.record
        was_just_placed = from_launch and record is not None and self.seen.are_those_of(record)
        if record and not was_just_placed:
            self.schedule.changed(time.monotonic())
        while self.tree.is_alive(_READER) and not (from_launch and is_relieved(self.tree.pid)):
            used = cpu_seconds(self.last.awaited)
            if select.select(self.exit_notice, [], [], _TICK)[0]:
                return
            self.tick((cpu_seconds(self.last.awaited) - used) / _TICK)

    def tick(self, used_cpus: float) -> None:
        """Read the limits, and repair or restart if that is due. No restart comes between a change and its repair."""
        self._notice_changes()
        self._notice_store_threads()
        if self.schedule.repair_is_due(time.monotonic(), used_cpus):
            self._repair()
        elif not self.schedule.is_settling:
            self._restart_those_due()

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

    def _notice_store_threads(self) -> None:
        """Repair for each new stray, since a store starts its threads at any time after the launch."""
        has_a_store = self.tree.record and store_of(self.tree.record.original.plan)
        if not has_a_store or time.monotonic() < self.store_due:
            return
        strays = stray_store_threads(self.tree)
        if strays - self.store_strays:
            self.schedule.changed(time.monotonic())
        self.store_strays = strays
        self.store_due = time.monotonic() + _STORE_SECONDS

    def _repair(self) -> None:
        """Repair, and log the result. Another try for the same change logs only what is new."""
        said = () if self.schedule.is_settling else self.last.lines
        self.last = repair_servers(self.tree.pid, self.interval)
        self.schedule.repaired(time.monotonic(), finished=not self.last.awaited)
        if not self.tree.is_alive(_READER):
            return
        for line in self.last.lines:
            if line not in said:
                self.say(line)
        if self.restart and not said:
            self.restarts = {}
            for server, history in self.last.restartable.items():
                hold = history.hold()
                self.restarts[server] = self.schedule.changed_at + hold, history
                self.say(f"server {server.pid} will be stopped for a restart once the limits have held for {hold:g} s")

    def _restart_those_due(self) -> None:
        due = [server for server, (at, _) in self.restarts.items() if time.monotonic() >= at]
        for server in due:
            pid = server.pid
            _, history = self.restarts.pop(server)
            if not server.is_alive(_READER):
                continue
            if not history.add():
                self.say("warning: no restart, since nothing would prevent a loop; make /dev/shm or /tmp writable")
                continue
            self.say(f"stopping server {pid} with SIGTERM, so that its supervisor starts it with a fitting count")
            try:
                os.kill(pid, signal.SIGTERM)
            except OSError as error:
                self.say(f"warning: cannot stop server {pid} ({error.strerror}); run the watcher as its user")


class Schedule:
    """When the watcher repairs. Pure: it is told the time and what was read."""

    def __init__(self, now: float) -> None:
        self.changed_at = now
        self._unrepaired_since: float | None = None
        self._retry_at: float | None = None
        self._pause = _FIRST_RETRY

    @property
    def is_settling(self) -> bool:
        return self._unrepaired_since is not None

    def changed(self, now: float) -> None:
        if self._unrepaired_since is None:
            self._unrepaired_since = now
        self.changed_at = now
        self._pause = _FIRST_RETRY

    def repair_is_due(self, now: float, used_cpus: float) -> bool:
        if self._unrepaired_since is not None:
            has_settled = now - self.changed_at >= SETTLE_SECONDS
            is_overdue = now - self._unrepaired_since >= LONGEST_WAIT
            return has_settled or is_overdue
        may_retry = self._retry_at is not None and now >= self._retry_at
        return may_retry and used_cpus >= AT_WORK

    def repaired(self, now: float, finished: bool) -> None:
        """Note a repair. An unfinished one is tried again when the server works, and ever more rarely."""
        self._unrepaired_since = None
        self._retry_at = None if finished else now + self._pause
        self._pause = min(2 * self._pause, _LAST_RETRY)
