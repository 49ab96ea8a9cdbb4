"""Give each worker of a pool its share. It runs in the pool's Python, from 3.8, and asks the launcher for the share.

No pool tells a worker its index, or others of a new worker. So a worker is known by how it was started.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_MASTER = "_NUMALAUNCH_HOOK_MASTER"


def join(name: str, pool: str, launcher: list[str]) -> bool:
    """Whether this Python is the pool's master or one of its workers.

    `pool` is the engine's name, then the module and the part of a function's name that fork a worker.
    """
    engine, module, function = pool.split(",")
    member = _Member(launcher, engine, module, function)
    started_by_master = os.environ.get(_MASTER) == str(os.getppid())
    if _MASTER not in os.environ and name.startswith(engine):
        os.environ[_MASTER] = str(os.getpid())
        os.register_at_fork(after_in_child=member.after_fork)
        sys.meta_path.insert(0, member)
    elif started_by_master and "--multiprocessing-fork" in sys.argv:
        member.become_worker(0)
    elif started_by_master and any("multiprocessing.forkserver" in word for word in getattr(sys, "orig_argv", ())):
        member.module, member.function = "multiprocessing.forkserver", "main"
        os.register_at_fork(after_in_child=member.after_fork)
    else:
        return False
    return True


class _Member:
    def __init__(self, launcher: list[str], engine: str, module: str, function: str) -> None:
        self.launcher, self.engine, self.module, self.function = launcher, engine, module, function
        self.is_worker = self.is_counted = False

    def after_fork(self) -> None:
        """The master also forks to become a daemon, and a worker forks for its app."""
        if not self.is_worker and (frame := self._pools_frame(self.function)):
            self.become_worker(_count_in(frame))

    def find_spec(self, *_: object) -> None:
        """Finds nothing. An import by a master that has read its config is a preloaded app, which needs the counts."""
        if not (self.is_counted or self.is_worker) and (frame := self._pools_frame("setup")) and _preloads(frame):
            self.is_counted = True
            self._ask("counts", _count_in(frame))

    def invalidate_caches(self) -> None:
        pass

    def become_worker(self, count: int) -> None:
        """A count of 0 is the one that the launch planned for."""
        self.is_worker = True
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._ask("worker", count)

    def _pools_frame(self, function: str) -> FrameType | None:
        frame: FrameType | None = sys._getframe()
        while frame and not (
            frame.f_globals.get("__name__", "").startswith(self.module) and function in frame.f_code.co_name
        ):
            frame = frame.f_back
        return frame

    def _ask(self, question: str, count: int) -> None:
        """The launcher sets a worker's mask itself. Variables and a memory policy can only be set from inside."""
        try:
            answer = _run([*self.launcher, "--from-hook", question, self.engine, str(count)])
            os.environ.update(answer["env"])
            if answer["policy"]:
                _set_policy(answer["library"], *answer["policy"])
        except Exception as error:
            message = (
                f"numalaunch: warning: process {os.getpid()} did not get all of its share ({error}) [binding-bypassed]"
            )
            print(message, file=sys.stderr)


def _count_in(frame: FrameType) -> int:
    """gunicorn's count, which its config file and signals can set. The other pools' are known from their commands."""
    return int(getattr(frame.f_locals.get("self"), "num_workers", 0) or 0)


def _preloads(frame: FrameType) -> bool:
    return bool(_count_in(frame) and frame.f_locals["self"].cfg.preload_app)


def _run(command: list[str]) -> Any:
    import json
    import signal
    import subprocess

    # A master's handler would take the launcher for a worker that has died.
    handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        return json.loads(subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False).stdout)
    finally:
        signal.signal(signal.SIGCHLD, handler)


def _set_policy(library: str, mode: str, nodes: list[int]) -> None:
    sys.path.append(library)
    try:
        __import__("numalaunch_native").Numa().set_policy(mode, nodes)
    finally:
        sys.path.remove(library)
