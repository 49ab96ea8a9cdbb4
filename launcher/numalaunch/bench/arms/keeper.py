"""Runs one command for `bench`, and ends its whole process tree when bench lets go of it or dies.

Its stdin is a connection to bench. The job comes over it; the command's PID goes back, and its status if it ends.
"""

import contextlib
import ctypes
import io
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from subprocess import DEVNULL, PIPE, STDOUT
from typing import IO, Any

import psutil

from ...model.errors import CANNOT_RUN, NOT_FOUND
from ...replicas.secrets import scrub
from ...system.files import remove

# SIGKILL is repeated for a process that was forked while the others were being killed.
_SIGNALS_AND_WAITS = ((signal.SIGTERM, 10), (signal.SIGKILL, 5), (signal.SIGKILL, 5), (signal.SIGKILL, 5))
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    with contextlib.suppress(EOFError, ConnectionError):  # bench has gone
        _serve(Connection(sys.stdin.fileno()))


def _serve(bench: Connection) -> None:
    job = bench.recv()
    _adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        if job["command"]:
            with open(job["log"], "w", encoding="utf-8", buffering=1, opener=_open_private) as log:
                _keep(job, log, bench)
        else:
            bench.send(os.getpid())
            bench.poll(None)
    finally:
        if job["cleanup"]:
            subprocess.run(job["cleanup"], env=job["env"], stdin=DEVNULL, capture_output=True, check=False)


def _open_private(path: str, flags: int) -> int:
    """Make a new log for its owner only: it may repeat the command, and an earlier one may be open to others."""
    remove(path)
    return os.open(path, flags | os.O_EXCL, 0o600)


def _keep(job: dict[str, Any], log: IO[str], bench: Connection) -> None:
    """Run the job's command into its log until it ends or bench lets go, and then end all that it started."""
    command = job["command"]
    env = job["env"]
    secrets = job["secrets"]
    if job["cpus"]:
        os.sched_setaffinity(0, job["cpus"])
    try:
        child = subprocess.Popen(command, env=env, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True)
    except OSError as error:
        log.write(scrub(f"cannot run {command[0]!r}: {error.strerror}\n", secrets))
        bench.send(0)
        bench.send(NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN)
        return
    copier = threading.Thread(target=_copy, args=(child.stdout, log, secrets), daemon=True)
    copier.start()
    try:
        bench.send(child.pid)
        while child.poll() is None:
            if bench.poll(0.1):
                return
        bench.send(child.returncode)
    finally:
        _end_descendants()
        copier.join(5)


def _copy(output: IO[bytes], log: IO[str], secrets: Sequence[str]) -> None:
    for line in io.TextIOWrapper(output, encoding="utf-8", errors="replace"):
        # A full disk must not block the server on its pipe.
        with contextlib.suppress(OSError, ValueError):
            log.write(scrub(line, secrets))


def _adopt_orphans() -> None:
    """Become the subreaper, so that workers which outlive their server or leave its session stay below this process."""
    with contextlib.suppress(AttributeError, OSError):
        prctl = ctypes.CDLL(None).prctl
        prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _end_descendants() -> None:
    for number, patience in _SIGNALS_AND_WAITS:
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        psutil.wait_procs(descendants, patience)
