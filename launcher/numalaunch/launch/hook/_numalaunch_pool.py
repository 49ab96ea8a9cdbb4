"""Give each worker of a pool its share of the machine.

The master asks the launcher for all the shares once, and chooses one whenever it starts a worker. The worker only
applies it. No pool offers a call for that, so a worker's start is known by the pool's functions on the stack.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import _numalaunch_counts as counts
from _numalaunch_hook import ask, say


class _Pool(NamedTuple):
    """The module and a part of the function's name that start a worker, and the attribute that counts the workers."""

    module: str
    function: str
    count_attribute: str


class _Given(NamedTuple):
    """The CPUs that a worker was given, and those that its master had then."""

    cpus: set[int]
    whole: set[int]


_POOLS = {
    "gunicorn": _Pool("gunicorn.arbiter", "spawn_worker", "num_workers"),
    "uvicorn": _Pool("uvicorn.supervisors", "start", "processes_num"),
    "fastapi": _Pool("uvicorn.supervisors", "start", "processes_num"),
    "granian": _Pool("granian.server", "start", "workers"),
}
_TAKE_IN_A_NEW_PYTHON = """
import sys
sys.path.append(folder)
try:
    __import__("_numalaunch_counts").adopt()
    __import__("_numalaunch_pool").take(share)
except Exception:
    pass
sys.path.remove(folder)
"""


def place_workers(pool: str) -> None:
    """Make this Python the master that places the pool's workers."""
    del os.environ["_NUMALAUNCH_HOOK_POOL"]  # a pool below this one is a launch of its own
    master = _Master(pool)
    master.watch_forks()
    master.watch_kills()
    if pool == "gunicorn":
        sys.meta_path.insert(0, master)
    else:
        master.watch_spawns()


def take(share: dict[str, Any]) -> None:
    """Apply a share to this process, and log it once it holds."""
    try:
        counts.set_defaults(share["env"])
        if share["cpus"]:
            _confine(set(share["cpus"]))
        _set_policy(share, share["policy"])
    except Exception as error:
        say(f"warning: worker {os.getpid()} did not get all of its share ({error}) [binding-bypassed]")
        return
    if share["place"]:
        threads = ""
        with suppress(KeyError):
            threads = f"thread variables at {os.environ['OMP_NUM_THREADS']} "
        say(f"{share['name']}: {threads}{share['place']}, worker {os.getpid()}")


def _take_after_post_fork(share: dict[str, Any], worker: Any) -> None:
    """Let gunicorn's `post_fork` see the whole mask, and narrow that afterwards only if the function has not.

    The counts and the memory policy come first, since the function may load a model.
    """
    whole = os.sched_getaffinity(0)
    inherited_policy = None
    with suppress(Exception):
        counts.set_defaults(share["env"])
        if share["policy"]:
            inherited_policy = _native(share["library"]).Numa().get_policy()
            _set_policy(share, share["policy"])

    def init_process() -> None:
        del worker.init_process
        if os.sched_getaffinity(0) == whole:
            take(share)
        else:
            with suppress(Exception):
                _set_policy(share, inherited_policy)
            if share["place"]:
                say(f"worker {os.getpid()} keeps the CPUs that its post_fork chose [own-pinning]")
        worker.init_process()

    worker.init_process = init_process


def free_share(shares: list[set[int]], held: list[set[int]]) -> int:
    """Return the share that no worker holds, or else the one whose latest worker is the oldest.

    `held` is oldest first. So a replacement takes the dead worker's share, and a reload's workers take one each.
    """
    latest = [max((age for age, cpus in enumerate(held) if cpus <= share), default=-1) for share in shares]
    return latest.index(min(latest))


class _Master:
    """What a pool's master knows of its shares and of the workers that hold them."""

    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.pool = _POOLS[engine]
        # A forked worker inherits this object, and must not act on it.
        self.is_worker = False
        self.is_past_preloading = False
        # The launcher's last answer, and the number of workers and the mask that it is for.
        self.answer: Any = None
        self.asked_for: tuple[int, set[int]] | None = None
        # By PID, oldest first.
        self.given: dict[int, _Given] = {}

    def watch_forks(self) -> None:
        """Give a share to each worker that is forked."""
        plain_fork = os.fork

        def fork() -> int:
            share = self.next_share()
            pid = plain_fork()
            if share and pid:
                self.note_start(pid, share)
            elif share:
                self.become_worker(share)
            return pid

        os.fork = fork

    def watch_spawns(self) -> None:
        """Give a share to each worker that starts as a new Python."""
        from multiprocessing.context import SpawnProcess  # which gunicorn must not import before gevent does

        plain_start = SpawnProcess.start

        def start(process: Any) -> None:
            share = self.next_share()
            if share:
                process.numalaunch_share = _Delivery(share)
            plain_start(process)
            if share:
                self.note_start(process.pid, share)

        SpawnProcess.start = start  # type: ignore[assignment]

    def watch_kills(self) -> None:
        """Notice a pool that shrinks. It starts no worker then, and only signals one."""
        plain_kill = os.kill

        def kill(pid: int, signal: int, /) -> None:
            plain_kill(pid, signal)
            with suppress(Exception):
                if not self.is_worker and self.count_has_changed():
                    self.plan()

        os.kill = kill

    def find_spec(self, *_: object) -> None:
        """Find nothing, but set the counts when gunicorn has read its config and begins to preload the app."""
        if self.is_past_preloading:
            return
        with suppress(Exception):
            for frame in self.pools_frames():
                is_setting_up = frame.f_code.co_name == "setup" and self.count()
                if is_setting_up and frame.f_locals["self"].cfg.preload_app:
                    self.is_past_preloading = True
                    counts.set_defaults(self.plan()["env"])

    def next_share(self) -> dict[str, Any] | None:
        """Return the share for the process that is about to start, if that is a worker."""
        with suppress(Exception):
            if not self.is_worker and self.starting_frame():
                self.is_past_preloading = True
                shares: list[dict[str, Any]] = self.plan()["shares"]
                return shares[free_share([set(share["cpus"]) for share in shares], list(self.held()))]
        return None

    def note_start(self, pid: int, share: dict[str, Any]) -> None:
        self.given[pid] = _Given(set(share["cpus"]), os.sched_getaffinity(0))

    def become_worker(self, share: dict[str, Any]) -> None:
        """Take a share in a forked worker: at once, unless the user's `post_fork` may pin it."""
        self.is_worker = True
        with suppress(Exception):
            worker = self.starting_frame().f_locals["worker"]
            if share["cpus"] and worker.cfg.post_fork.__module__ != "gunicorn.config":
                _take_after_post_fork(share, worker)
                return
        take(share)

    def plan(self) -> Any:
        """Return the launcher's answer for the present number of workers and mask, or None if it gave none."""
        wanted = self.count(), os.sched_getaffinity(0)
        if wanted == self.asked_for:
            return self.answer
        if self.count_has_changed():
            self.release_workers()
        self.asked_for = wanted
        self.answer = None
        try:
            self.answer = json.loads(ask("shares", self.engine, str(self.count()), str(os.getpid()), _start_time()))
        except ValueError:
            say(f"warning: {self.engine}'s workers get no shares: the launcher does not answer [binding-bypassed]")
            return None
        share = self.answer["shares"][0]
        if share["policy"]:
            _native(share["library"])  # loaded once, so that no forked worker has to
        return self.answer

    def count_has_changed(self) -> bool:
        return self.asked_for is not None and self.count() not in (0, self.asked_for[0])

    def release_workers(self) -> None:
        """Give the whole mask back to the running workers, whose shares were cut for another number."""
        whole = os.sched_getaffinity(0)
        pinned = {pid: given for pid, given in self.given.items() if given.cpus}
        self.given.clear()
        for pid, given in pinned.items():
            with suppress(OSError):
                # If the master's own mask has changed, `repin` has moved the workers as well.
                share = given.cpus if given.whole == whole else os.sched_getaffinity(pid)
                _widen(pid, share, whole)
        if pinned and self.answer and self.answer["shares"][0]["place"]:
            say(f"{self.engine}: the number of workers has changed, so those that run give up their shares")

    def held(self) -> Iterator[set[int]]:
        """Yield the CPUs of each live worker: where `repin` may have moved it, or what it has yet to take."""
        whole = os.sched_getaffinity(0)
        for pid, given in list(self.given.items()):
            try:
                cpus = os.sched_getaffinity(pid)
            except ProcessLookupError:
                del self.given[pid]
                continue
            is_still_starting = given.cpus and cpus == whole
            yield given.cpus if is_still_starting else cpus

    def count(self) -> int:
        """Return how many workers the pool wants now. 0 stands for the number that the launch planned for."""
        found = (getattr(frame.f_locals.get("self"), self.pool.count_attribute, 0) for frame in self.pools_frames())
        return next(filter(None, found), 0)

    def starting_frame(self) -> Any:
        """Return the frame of the pool's function that starts a worker, or None if that is not running."""
        return next((frame for frame in self.pools_frames() if self.pool.function in frame.f_code.co_name), None)

    def pools_frames(self) -> Iterator[FrameType]:
        """Yield the frames of the pool's own code on this thread's stack, innermost first."""
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_globals.get("__name__", "").startswith(self.pool.module):
                yield frame
            frame = frame.f_back


class _Delivery:
    """A share that the new Python takes as it unpickles its process, whatever its PYTHONPATH has become."""

    def __init__(self, share: dict[str, Any]) -> None:
        self.share = share

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_TAKE_IN_A_NEW_PYTHON, {"folder": os.path.dirname(__file__), "share": self.share})


def _start_time() -> str:
    """Return when this process started, in the kernel's ticks. With its PID, that names it for good."""
    with open("/proc/self/stat", "rb") as file:
        return file.read().rpartition(b") ")[2].split()[19].decode()


def _confine(cpus: set[int]) -> None:
    """Hold every thread of this process to these CPUs, or raise OSError."""
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
    if os.sched_getaffinity(0) != cpus:
        raise OSError("the cpuset has changed")


def _widen(pid: int, share: set[int], whole: set[int]) -> None:
    """Give the whole mask to each thread of a process and its descendants that has just the share.

    A thread with any other mask has chosen that itself.
    """
    for thread in os.listdir(f"/proc/{pid}/task"):
        with suppress(OSError):
            if os.sched_getaffinity(int(thread)) == share:
                os.sched_setaffinity(int(thread), whole)
            with open(f"/proc/{pid}/task/{thread}/children") as children:
                for child in children.read().split():
                    _widen(int(child), share, whole)


def _set_policy(share: dict[str, Any], policy: Any) -> None:
    if policy:
        _native(share["library"]).Numa().set_policy(*policy)


def _native(folder: str) -> Any:
    """Import the launcher's libnuma shim from its folder."""
    sys.path.append(folder)
    try:
        return __import__("numalaunch_native")
    finally:
        sys.path.remove(folder)
