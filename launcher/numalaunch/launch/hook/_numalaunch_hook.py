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
    """If this program is an engine, replace it with the launcher, which plans and starts it again."""
    launcher = _launcher()
    if not (launcher and sys.executable):
        return
    command = _own_command()
    answer = ask("is-engine", *command)
    if answer == "yes":
        env = dict(entry.split(b"=", 1) for entry in _entries("environ") if entry.find(b"=") > 0)
        if tunables := os.environb.get(b"GLIBC_TUNABLES"):  # as in launch/process.py
            env = {name: value for name, value in env.items() if not name.startswith(b"glibc.")}
            env[b"GLIBC_TUNABLES"] = tunables
        os.execve(launcher[0], [*launcher, "--from-hook", "start", *command], env)
    if answer != "no":
        say(f"warning: {name} starts without a plan: the launcher does not answer [not-planned]")


def ask(*question: str) -> str:
    """The launcher's answer, or "" if it is gone, broken or too slow."""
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
    with suppress(OSError):
        os.write(2, os.fsencode(f"numalaunch: {line}\n"))


def _output_of(pid: int, pipe: int) -> bytes:
    waiting, output = poll(), b""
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
    """The words that run the launcher which left the hook, or else the zipapp that holds this file."""
    if words := os.environ.get("_NUMALAUNCH_HOOK_LAUNCHER"):
        return words.split(":")
    if words := os.environ.get("_NUMALAUNCH_HOOK_COMMAND"):  # left by a release 0.1 that was upgraded in place
        return os.fsdecode(bytes.fromhex(words)).split("\0")
    zipapp = __file__.rsplit("/", 4)[0]
    return [sys.executable, "-I", zipapp] if sys.version_info >= (3, 10) and os.path.isfile(zipapp) else []


def _own_command() -> list[str]:
    """The command of this process. A script that was run by its name is run so again, for ps and pkill."""
    with open("/proc/self/comm", "rb") as file:
        by_name = file.read()[:-1] == os.fsencode(os.path.basename(sys.argv[0]))[:15]
    if by_name and os.access(sys.argv[0], os.X_OK):
        return [sys.argv[0] if "/" in sys.argv[0] else "./" + sys.argv[0], *sys.argv[1:]]
    return [sys.executable, *map(os.fsdecode, _entries("cmdline")[1:])]


def _entries(name: str) -> list[bytes]:
    """The environment or arguments as the process got them. Python adds to the one, and drops its flags."""
    with open("/proc/self/" + name, "rb") as file:
        return file.read().split(b"\0")[:-1]
