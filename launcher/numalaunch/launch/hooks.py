"""Leave two hooks in a command's environment, which bring an engine's start back to the launcher.

One is a sitecustomize at the front of PYTHONPATH, and the other a folder of shims at the front of PATH. Each is left
out where it cannot be made, or where the script shows that it would change what the script does.
"""

from __future__ import annotations

import os
import stat
import sys

from ..engines.registry import engines_mentioned
from ..model.options import ENGINES
from ..resolve.hook_variables import COMMAND, EMPTY, FILTER, FOLDER_PREFIX, FOLDERS, RECORD, UNSET
from ..system.files import write_whole
from ..system.launch_record import encoded
from .process import self_command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from ..engines.base import Engine
    from ..system.launch_record import LaunchRecord

_HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")
_HOOK_FILES = ("sitecustomize.py", "_numalaunch_hook.py", "_numalaunch_workers.py")
_STEMS = tuple(dict.fromkeys(filter(None, ENGINES.values())))
_LONGEST_RECORD = 1 << 15  # the kernel takes 128 KiB for one variable
_LONGEST_SHEBANG = 127
_LOOK_UPS = ("which ", "which(", "command -v ", "type -p ", "type -P ")
_SHIM = """#!{python} -IS
import os, sys
with open("/proc/self/environ", "rb") as file:
    env = dict(entry.split(b"=", 1) for entry in file.read().split(b"\\0") if entry.find(b"=") > 0)
os.execve({python!a}, {command!a} + sys.argv, env)
"""


def with_hooks(env: Mapping[str, str], engine: Engine, record: LaunchRecord) -> dict[str, str]:
    """`record` lets the inner launch undo this one, and carries its options."""
    hooked = dict(env)
    if sys.platform != "linux" or not sys.executable:
        return hooked
    command, script, pool = self_command(), engine.script_and_arguments(), engine.pool_of(record.plan)
    was = FOLDERS if env.get("PYTHONPATH") or "PYTHONPATH:+" in script else EMPTY if "PYTHONPATH" in env else UNSET
    if (env.get("PYTHONPATH") or not _tests_pythonpath(script)) and ":" not in (folder := _hook_folder(env)):
        hooked["PYTHONPATH"] = ":".join(filter(None, (folder, env.get("PYTHONPATH"))))
    programs = {name: path for name, path in _engine_programs(env) if not _is_looked_up(name, script)}
    if pool:  # its own start is planned already
        programs = {name: path for name, path in programs.items() if name not in engine.programs}
    if shims := _shim_folder(programs, command, env):
        hooked["PATH"] = f"{shims}:{env['PATH']}"
    state = encoded(record)
    hooked[FILTER] = f"{','.join(_STEMS)}:{was}:{pool}"
    hooked[COMMAND] = os.fsencode("\0".join(command)).hex()
    hooked[RECORD] = state.hex() if len(state) <= _LONGEST_RECORD else ""
    return hooked


def _tests_pythonpath(script: str) -> bool:
    """Whether the script has a default for an empty PYTHONPATH, which the hook would displace."""
    script = script.replace("${PYTHONPATH:-}", "$PYTHONPATH").replace('"', "").replace("${", "$")
    tests = ("$PYTHONPATH:-", "$PYTHONPATH-", "$PYTHONPATH:=", "$PYTHONPATH=", "-z $PYTHONPATH", "-n $PYTHONPATH")
    return any(test in script for test in tests)


def _is_looked_up(name: str, script: str) -> bool:
    """Whether the script keeps the program's path, as in $(dirname $(which vllm)), and so would get the shim's."""
    unquoted = script.replace('"', "").replace("'", "")
    return any(f"{start}{look_up}{name}" in unquoted for start in "(`." for look_up in _LOOK_UPS)


def _hook_folder(env: Mapping[str, str]) -> str:
    """Reading a zipapp's index would cost every Python program milliseconds, so its hook is copied out if it can be."""
    if os.path.isdir(_HOOK_FOLDER):
        return _HOOK_FOLDER
    files = {name: __spec__.loader.get_data(f"{_HOOK_FOLDER}/{name}") for name in _HOOK_FILES}  # type: ignore[union-attr]
    return _shared_folder(files, ("/dev/shm", env.get("TMPDIR", ""), "/tmp"), 0o755) or _HOOK_FOLDER


def _engine_programs(env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Those on PATH, the first of each name last. A shim for any other would make `command -v` lie."""
    for folder in reversed(dict.fromkeys(env.get("PATH", "").split(":"))):
        try:
            names = [name for name in os.listdir(folder) if name.startswith(_STEMS)] if os.path.isabs(folder) else []
        except OSError:
            continue
        for name in names:
            path = f"{folder}/{name}"
            known = any(name in engine.programs for engine in engines_mentioned(name))
            if known and os.path.isfile(path) and os.access(path, os.X_OK):
                yield name, path


def _shim_folder(programs: Mapping[str, str], command: Sequence[str], env: Mapping[str, str]) -> str | None:
    python = command[0]
    if not programs or len(os.fsencode(python)) > _LONGEST_SHEBANG - 8 or python.split() != [python]:
        return None
    files = {
        name: os.fsencode(_SHIM.format(python=python, command=[*command, "--from-hook", "shim", path]))
        for name, path in programs.items()
    }
    # A script may change to a user who could not run this launcher. That user's PATH search passes over the folder.
    public = all(map(_is_public, (python, os.path.realpath(python), _HOOK_FOLDER)))
    parents = [folder for folder in (env.get("TMPDIR", ""), "/tmp", "/dev/shm") if _allows_programs(folder)]
    return _shared_folder(files, parents, 0o755 if public else 0o700)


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


def _shared_folder(files: Mapping[str, bytes], parents: Sequence[str], mode: int) -> str | None:
    """A folder of these files in the first parent that takes it. Its name follows from them, so launches share it."""
    digest = int.from_bytes(repr((mode, sorted(files.items()))).encode(), "big") % ((1 << 64) - 59)
    for parent in parents:
        folder = f"{parent}/{FOLDER_PREFIX}{os.geteuid()}-{digest:x}"
        try:
            if os.path.isabs(parent) and ":" not in folder and _is_or_becomes_ours(folder, mode):
                for name in files.keys() - os.listdir(folder):
                    write_whole(f"{folder}/{name}", files[name], mode)
                    os.chmod(f"{folder}/{name}", mode)
                return folder
        except OSError:
            continue
    return None


def _is_or_becomes_ours(folder: str, mode: int) -> bool:
    """Anyone can write beside it, so one that another user made or may change is passed over."""
    try:
        os.mkdir(folder, mode)
        os.chmod(folder, mode)
    except FileExistsError:
        pass
    found = os.lstat(folder)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022
