"""Make a folder of programs that stand in for real ones on PATH, and bring their start to the launcher."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping, Sequence

from .hook_folder import shared_folder

_LONGEST_SHEBANG = 127
_SHIM = """#!{python} -IS
import os, sys
with open("/proc/self/environ", "rb") as file:
    env = dict(entry.split(b"=", 1) for entry in file.read().split(b"\\0") if entry.find(b"=") > 0)
os.execve({python!a}, {command!a} + sys.argv, env)
"""


def shim_folder(programs: Mapping[str, str], command: Sequence[str], env: Mapping[str, str]) -> str | None:
    """`programs` maps a name to its real path, and `command` runs the launcher. None where it cannot be made."""
    python = command[0]
    if len(os.fsencode(python)) > _LONGEST_SHEBANG - 8 or python.split() != [python]:
        return None
    files = {
        name: os.fsencode(_SHIM.format(python=python, command=[*command, "--from-hook", "shim", path]))
        for name, path in programs.items()
    }
    # A script may change to a user who could not run this launcher. That user's PATH search passes over the folder.
    public = all(map(_is_public, (python, os.path.realpath(python), os.path.abspath(__file__))))
    parents = [folder for folder in (env.get("TMPDIR", ""), "/tmp", "/dev/shm") if _allows_programs(folder)]
    return shared_folder(files, parents, 0o755 if public else 0o700)


def _is_public(path: str) -> bool:
    while path != "/":
        if os.path.exists(path) and not os.stat(path).st_mode & (stat.S_IXOTH if os.path.isdir(path) else stat.S_IROTH):
            return False
        path = os.path.dirname(path)
    return True


def _allows_programs(folder: str) -> bool:
    try:
        return not os.statvfs(folder).f_flag & os.ST_NOEXEC
    except OSError:
        return False
