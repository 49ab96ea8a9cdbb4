"""Ask the launcher a question, and hand an engine's start over to it."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

# Bound now, before gevent can replace them with functions that run its event loop.
from os import close, posix_spawn, read, waitpid
from select import POLLIN, poll

_WAIT_MS = 30_000
_SIGKILL = 9


def hand_over(name: str) -> None:
    """Replace this program with the launcher if it is an engine. The launcher plans it and starts it again."""
    launcher = _launcher()
    if not (launcher and sys.executable):
        return
    command = _own_command()
    answer = _ask_unnoticed("is-engine", *command)
    if answer == "yes":
        os.execve(launcher[0], [*launcher, "--from-hook", "start", *command], _original_environment())
    if answer != "no":
        say(f"warning: {name} starts without a plan: the launcher does not answer [not-planned]")


def ask(*question: str) -> str:
    """Return the launcher's answer, or "" if it is gone, broken or too slow."""
    command = [*_launcher(), "--from-hook", *question]
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    reading, writing = os.pipe()
    streams = [(os.POSIX_SPAWN_DUP2, writing, 1), (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    try:
        try:
            pid = posix_spawn(command[0], command, env, file_actions=streams)
        finally:
            close(writing)
        return _output_of(pid, reading).decode().strip()
    except OSError:
        return ""
    finally:
        close(reading)


def say(line: str) -> None:
    """Write a line of the launcher's log, if stderr takes it."""
    with suppress(OSError):
        os.write(2, os.fsencode(f"numalaunch: {line}\n"))


def _ask_unnoticed(*question: str) -> str:
    """Ask, and take back the answering child's SIGCHLD, which would stay pending in a program that blocks it."""
    import signal

    was_pending = signal.SIGCHLD in signal.sigpending()
    answer = ask(*question)
    if not was_pending and signal.SIGCHLD in signal.sigpending():
        signal.sigwait([signal.SIGCHLD])
    return answer


def _output_of(pid: int, pipe: int) -> bytes:
    """Return all that a child writes, or nothing if it falls silent and has to be killed."""
    output = b""
    waiting = poll()
    waiting.register(pipe, POLLIN)
    while True:
        if not waiting.poll(_WAIT_MS):
            os.kill(pid, _SIGKILL)
            output = b""
            break
        if not (more := read(pipe, 1 << 16)):
            break
        output += more
    with suppress(ChildProcessError):  # a pool's master reaps every child
        waitpid(pid, 0)
    return output


def _launcher() -> list[str]:
    """Return the words that run the launcher which left the hook, or else the zipapp that holds this file."""
    if words := os.environ.get("_NUMALAUNCH_HOOK_LAUNCHER"):
        return words.split(":")
    zipapp = __file__.rsplit("/", 4)[0]
    can_run_the_zipapp = sys.version_info >= (3, 10) and os.path.isfile(zipapp)
    return [sys.executable, "-I", zipapp] if can_run_the_zipapp else []


def _original_environment() -> dict[bytes, bytes]:
    """Return the environment as the process got it. launch/process.py says why GLIBC_TUNABLES needs mending."""
    env = dict(entry.split(b"=", 1) for entry in _entries("environ") if entry.find(b"=") > 0)
    if tunables := os.environb.get(b"GLIBC_TUNABLES"):
        env = {name: value for name, value in env.items() if not name.startswith(b"glibc.")}
        env[b"GLIBC_TUNABLES"] = tunables
    return env


def _own_command() -> list[str]:
    """Return the command of this process. A script that was run by its name is run so again, for ps and pkill."""
    with open("/proc/self/comm", "rb") as file:
        by_name = file.read()[:-1] == os.fsencode(os.path.basename(sys.argv[0]))[:15]
    if by_name and os.access(sys.argv[0], os.X_OK):
        return [sys.argv[0] if "/" in sys.argv[0] else "./" + sys.argv[0], *sys.argv[1:]]
    return [sys.executable, *map(os.fsdecode, _entries("cmdline")[1:])]


def _entries(name: str) -> list[bytes]:
    """Return the environment or the arguments from /proc, since Python adds to the one and drops its own flags."""
    with open("/proc/self/" + name, "rb") as file:
        return file.read().split(b"\0")[:-1]
