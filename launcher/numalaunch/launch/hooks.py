"""Leave two hooks in a command's environment, which bring an engine's start back to the launcher.

One is a sitecustomize at the front of PYTHONPATH, and the other a folder of shims at the front of PATH. Each is left
out where it cannot be made, or where the script shows that it would change what the script does.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ..engines.base import Engine
from ..engines.registry import engines_mentioned
from ..model.options import ENGINES
from ..resolve.hook_variables import COMMAND, EMPTY, FILTER, NOTHING, RECORD, UNSET
from ..system.launch_record import LaunchRecord, encoded
from .hook_folder import shared_folder
from .process import self_command
from .shims import shim_folder

_HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")
_HOOK_FILES = ("sitecustomize.py", "_numalaunch_hook.py", "_numalaunch_workers.py")
_STEMS = tuple(dict.fromkeys(filter(None, ENGINES.values())))
_PYTHONS = ("python", "python3")
_LONGEST_RECORD = 1 << 15  # the kernel takes 128 KiB for one variable


def with_hooks(env: Mapping[str, str], engine: Engine, record: LaunchRecord) -> dict[str, str]:
    """`record` lets the inner launch undo this one, and carries its options."""
    hooked = dict(env)
    pool = engine.pool_of(record.plan)
    # A pool that needs no hook must not meet one, which would hand it over again.
    if sys.platform != "linux" or not sys.executable or (engine.recognises(engine.program) and not pool):
        return hooked
    command, scripts = self_command(), engine.scripts_in_sight()
    was = NOTHING
    if not env.get("PYTHONPATH") and ("PYTHONPATH" in env or scripts.extends_pythonpath()):
        was = EMPTY if "PYTHONPATH" in env else UNSET
    has_default = not env.get("PYTHONPATH") and scripts.defaults_pythonpath()
    if not has_default and ":" not in (folder := _hook_folder(env)):
        hooked["PYTHONPATH"] = ":".join(filter(None, (folder, env.get("PYTHONPATH"))))
    # Where the sitecustomize is lost, only a shim for Python itself can find `python -m ENGINE`.
    pythons = _PYTHONS if engine.phrases_shown() and (has_default or scripts.replaces_pythonpath()) else ()
    programs = {
        name: path
        for name, path in _programs_on_path(env, pythons)
        if not scripts.looks_up(name) and not (pool and name in engine.programs)  # a pool's start is planned
    }
    if programs and (shims := shim_folder(programs, command, env)):
        hooked["PATH"] = f"{shims}:{env['PATH']}"
    state = encoded(record)
    hooked[FILTER] = f"{','.join(_STEMS)}:{was}:{pool}"
    hooked[COMMAND] = os.fsencode("\0".join(command)).hex()
    hooked[RECORD] = state.hex() if len(state) <= _LONGEST_RECORD else ""
    return hooked


def _hook_folder(env: Mapping[str, str]) -> str:
    """Reading a zipapp's index would cost every Python program milliseconds, so its hook is copied out if it can be."""
    if os.path.isdir(_HOOK_FOLDER):
        return _HOOK_FOLDER
    archive: Any = __spec__.loader
    files = {name: archive.get_data(f"numalaunch/launch/hook/{name}") for name in _HOOK_FILES}
    return shared_folder(files, ("/dev/shm", env.get("TMPDIR", ""), "/tmp"), 0o755) or _HOOK_FOLDER


def _programs_on_path(env: Mapping[str, str], others: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """The engines' programs and `others`, the first of each name last. A shim for an absent one would lie."""
    stems = _STEMS + others
    for folder in reversed(dict.fromkeys(env.get("PATH", "").split(":"))):
        try:
            names = [name for name in os.listdir(folder) if name.startswith(stems)] if os.path.isabs(folder) else []
        except OSError:
            continue
        for name in names:
            path = f"{folder}/{name}"
            known = name in others or any(name in engine.programs for engine in engines_mentioned(name))
            if known and os.path.isfile(path) and os.access(path, os.X_OK):
                yield name, path
