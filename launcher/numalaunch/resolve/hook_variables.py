"""How a launch's hooks stand in the environment, and how an inner launcher takes them out again."""

from __future__ import annotations

from collections.abc import Mapping

# launch/hook/ reads these too. Each value is hex or plain words, so that no script can trip over one.
PREFIX = "_NUMALAUNCH_HOOK"
FILTER, COMMAND, RECORD, ASKED = (f"{PREFIX}{suffix}" for suffix in ("", "_COMMAND", "_RECORD", "_ASKED"))
FOLDER_PREFIX = "numalaunch-hooks-"
# What the hook's folder stands for in PYTHONPATH: nothing, or the empty entry that an empty or unset one would give.
NOTHING, EMPTY, UNSET = "nothing", "empty", "unset"


def without_hooks(env: Mapping[str, str]) -> Mapping[str, str]:
    """The environment as it would be had no hook been left."""
    if FILTER not in env and "numalaunch" not in env.get("PATH", "") + env.get("PYTHONPATH", ""):
        return env
    clean = {name: value for name, value in env.items() if not name.startswith(PREFIX)}
    if "PATH" in env:
        clean["PATH"] = ":".join(folder for folder in env["PATH"].split(":") if not _is_ours(folder))
    folders = env.get("PYTHONPATH", "").split(":")
    if any(map(_is_ours, folders)):
        was = [*env.get(FILTER, "").split(":"), ""][1]
        kept = [
            "" if _is_ours(folder) else folder for folder in folders if was in (EMPTY, UNSET) or not _is_ours(folder)
        ]
        clean["PYTHONPATH"] = ":".join(kept)
        if (len(folders) == 1 and was != EMPTY) or (not was and not any(kept)):
            del clean["PYTHONPATH"]
    return clean


def _is_ours(folder: str) -> bool:
    return folder.endswith("/numalaunch/launch/hook") or folder.rpartition("/")[2].startswith(FOLDER_PREFIX)
