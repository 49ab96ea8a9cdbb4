"""What the sitecustomize does for a program that may be an engine. It runs in that program's Python, from 3.8."""

from __future__ import annotations

import os
import sys


def start(name: str, suspect: bool, pool: str) -> None:
    """Replace this Python with the launcher, which plans and starts it again, or join a pool that is planned."""
    command = _launcher()
    if os.environ.pop("_NUMALAUNCH_HOOK_ASKED", "") == str(os.getpid()):
        return  # the launcher has looked, and it is no engine
    if pool and __import__("_numalaunch_workers").join(name, pool, command):
        return
    # A script may have changed to a user who cannot read the zipapp.
    if suspect and command and sys.executable and (command[-2] == "-c" or os.access(command[-1], os.R_OK)):
        env = dict(entry.split(b"=", 1) for entry in _entries("environ") if entry.find(b"=") > 0)
        os.execve(command[0], [*command, "--from-hook", "python", *_own_command()], env)


def _launcher() -> list[str]:
    """The one that left the hook, or else the zipapp that holds this file."""
    if words := os.environ.get("_NUMALAUNCH_HOOK_COMMAND"):
        return os.fsdecode(bytes.fromhex(words)).split("\0")
    zipapp = __file__.rsplit("/", 4)[0]
    return [sys.executable, "-I", zipapp] if sys.version_info >= (3, 10) and os.path.isfile(zipapp) else []


def _own_command() -> list[str]:
    """A script that was run by its name is run so again, which keeps the name that ps and pkill see."""
    with open("/proc/self/comm", "rb") as file:
        by_name = file.read()[:-1] == os.fsencode(os.path.basename(sys.argv[0]))[:15]
    if by_name and os.access(sys.argv[0], os.X_OK):
        return [sys.argv[0] if "/" in sys.argv[0] else "./" + sys.argv[0], *sys.argv[1:]]
    return [sys.executable, *map(os.fsdecode, _entries("cmdline")[1:])]


def _entries(name: str) -> list[bytes]:
    """As the process was started: Python adds to its own environment, and drops its own flags."""
    with open("/proc/self/" + name, "rb") as file:
        return file.read().split(b"\0")[:-1]
