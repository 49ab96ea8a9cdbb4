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
from typing import Any

import _numalaunch_counts as counts
from _numalaunch_hook import ask, say

_MASTER = "_NUMALAUNCH_HOOK_MASTER"
# For each pool: the module and a part of the function's name that start a worker, and the attribute that counts them.
_POOLS = {
    "gunicorn": ("gunicorn.arbiter", "spawn_worker", "num_workers"),
    "uvicorn": ("uvicorn.supervisors", "start", "processes_num"),
    "fastapi": ("uvicorn.supervisors", "start", "processes_num"),
    "granian": ("granian.server", "start", "workers"),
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


def join(name: str, pool: str) -> bool:
    """Begin to place workers if this Python is the pool's master, and say whether it belongs to the pool."""
    engine, comma, _ = pool.partition(",")
    if _MASTER not in os.environ and name.startswith(engine):
        os.environ[_MASTER] = str(os.getpid())
        _Master(engine).watch_starts()
        return True
    is_worker = os.environ.get(_MASTER) == str(os.getppid()) and "--multiprocessing-fork" in sys.argv
    if is_worker and comma:  # a master of release 0.1 hands out no shares
        answer = json.loads(ask("worker", engine, "0"))
        os.environ.update(answer["env"])
        _set_policy(answer)
    return is_worker


def take(share: dict[str, Any]) -> None:
    """Apply a share to this process, and log it once it holds."""
    try:
        counts.set_defaults(share["env"])
        if share["cpus"]:
            for thread in os.listdir("/proc/self/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), share["cpus"])
            if os.sched_getaffinity(0) != set(share["cpus"]):
                raise OSError("the cpuset has changed")
        _set_policy(share)
    except Exception as error:
        say(f"warning: worker {os.getpid()} did not get all of its share ({error}) [binding-bypassed]")
        return
    if share["place"]:
        threads = ""
        with suppress(KeyError):
            threads = f"thread variables at {os.environ['OMP_NUM_THREADS']} "
        say(f"{share['name']}: {threads}{share['place']}, worker {os.getpid()}")


def free_share(shares: list[set[int]], held: list[set[int]]) -> int:
    """The share that no worker holds, or else the one whose latest worker is the oldest. `held` is oldest first.

    So a replacement takes the dead worker's share, and the new workers of a reload take one share each.
    """
    latest = [max((age for age, cpus in enumerate(held) if cpus <= share), default=-1) for share in shares]
    return latest.index(min(latest))


class _Master:
    def __init__(self, engine: str) -> None:
        self.engine = engine
        self.module, self.function, self.count_attribute = _POOLS[engine]
        self.is_worker = self.has_preloaded = False
        self.plans: dict[tuple[int, frozenset[int]], Any] = {}
        # The CPUs that each worker was given, by PID, oldest first.
        self.given: dict[int, set[int]] = {}

    def watch_starts(self) -> None:
        plain_fork = os.fork

        def fork() -> int:
            share = self.next_share()
            pid = plain_fork()
            if share and pid:
                self.given[pid] = set(share["cpus"])
            elif share:
                self.is_worker = True
                take(share)
            return pid

        os.fork = fork
        if self.engine == "gunicorn":
            sys.meta_path.insert(0, self)
            return
        from multiprocessing.context import SpawnProcess  # which gunicorn must not import before gevent does

        plain_start = SpawnProcess.start

        def start(process: Any) -> None:
            share = self.next_share()
            if share:
                process.numalaunch_share = _Delivery(share)
            plain_start(process)
            if share:
                self.given[process.pid] = set(share["cpus"])

        SpawnProcess.start = start  # type: ignore[assignment]

    def find_spec(self, *_: object) -> None:
        """Find nothing, but set the counts when gunicorn has read its config and begins to preload the app."""
        with suppress(Exception):
            for frame in () if self.has_preloaded else self.pools_frames():
                if frame.f_code.co_name == "setup" and self.count() and frame.f_locals["self"].cfg.preload_app:
                    self.has_preloaded = True
                    counts.set_defaults(self.plan()["env"])

    def next_share(self) -> dict[str, Any] | None:
        """The share for the process that is about to start, if that is a worker."""
        with suppress(Exception):
            if not self.is_worker and any(self.function in frame.f_code.co_name for frame in self.pools_frames()):
                self.has_preloaded = True
                shares: list[dict[str, Any]] = self.plan()["shares"]
                return shares[free_share([set(share["cpus"]) for share in shares], list(self.held()))]
        return None

    def plan(self) -> Any:
        """The launcher's answer for the present number of workers and the present mask."""
        key = self.count(), frozenset(os.sched_getaffinity(0))
        if key not in self.plans:
            self.plans = {key: None}
            try:
                self.plans[key] = plan = json.loads(ask("shares", self.engine, str(key[0])))
            except ValueError:
                say(f"warning: {self.engine}'s workers get no shares: the launcher does not answer [binding-bypassed]")
                raise
            if plan["shares"][0]["policy"]:
                _native(plan["shares"][0]["library"])  # loaded once, so that no forked worker has to
        return self.plans[key]

    def held(self) -> Iterator[set[int]]:
        """The CPUs of each live worker: where `repin` may have moved it, or what it has yet to take."""
        whole = os.sched_getaffinity(0)
        for pid, given in list(self.given.items()):
            try:
                cpus = os.sched_getaffinity(pid)
            except ProcessLookupError:
                del self.given[pid]
            else:
                yield given if given and cpus == whole else cpus

    def count(self) -> int:
        """How many workers the pool wants now. 0 stands for the number that the launch planned for."""
        found = (getattr(frame.f_locals.get("self"), self.count_attribute, 0) for frame in self.pools_frames())
        return next(filter(None, found), 0)

    def pools_frames(self) -> Iterator[FrameType]:
        frame: FrameType | None = sys._getframe()
        while frame:
            if frame.f_globals.get("__name__", "").startswith(self.module):
                yield frame
            frame = frame.f_back


class _Delivery:
    """A share that the new Python takes as it unpickles its process, whatever its PYTHONPATH has become."""

    def __init__(self, share: dict[str, Any]) -> None:
        self.share = share

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_TAKE_IN_A_NEW_PYTHON, {"folder": os.path.dirname(__file__), "share": self.share})


def _set_policy(share: dict[str, Any]) -> None:
    if share["policy"]:
        _native(share["library"]).Numa().set_policy(*share["policy"])


def _native(folder: str) -> Any:
    sys.path.append(folder)
    try:
        return __import__("numalaunch_native")
    finally:
        sys.path.remove(folder)
