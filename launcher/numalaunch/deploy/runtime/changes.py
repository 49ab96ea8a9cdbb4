"""The changes that put the launcher before a container's command."""

import os
from pathlib import PurePath

from ...launch.process import STANDALONE
from ...model.errors import LaunchError
from .spec import ENTRY_FLAG, Spec

_MOUNT_POINTS = ("/numalaunch", "/.numalaunch")
_MEMORY_CALLS = ["get_mempolicy", "set_mempolicy", "mbind"]


def mount_launcher(spec: Spec) -> None:
    """Mount the standalone folder read-only, at the first of its two places that is free."""
    for path in (STANDALONE, f"{STANDALONE}/numalaunch"):
        if not os.stat(path).st_mode & 0o001:
            raise LaunchError(f"not every user may run {STANDALONE}/numalaunch; run chmod -R a+rX on its folder")
    free = [place for place in _MOUNT_POINTS if _is_free(place, spec)]
    if not free:
        raise LaunchError(f"neither {' nor '.join(_MOUNT_POINTS)} is free for a mount")
    mount = {"destination": free[0], "type": "bind", "source": STANDALONE, "options": ["bind", "ro", "nosuid", "nodev"]}
    spec.put("mounts", value=[*spec.mounts, mount])


def start_with_launcher(spec: Spec) -> None:
    """Put the mounted launcher before the image's program. The engine's init stays first."""
    place = next(mount["destination"] for mount in reversed(spec.mounts) if mount.get("source") == STANDALONE)
    index = spec.program_index
    spec.command[index:index] = [f"{place}/numalaunch", ENTRY_FLAG]


def allow_memory_policy(spec: Spec) -> None:
    """Allow the calls of a memory policy in the seccomp profile, if the operator has asked for that."""
    profile = spec.get("linux", "seccomp")
    if not profile or not os.path.exists(f"{STANDALONE}/etc/allow-mempolicy"):
        return
    # The calls leave every other rule, since one that denies them would contradict ours.
    rules = profile.get("syscalls") or []
    for rule in rules:
        rule["names"] = [name for name in rule["names"] if name not in _MEMORY_CALLS]
    profile["syscalls"] = [rule for rule in rules if rule["names"]]
    if profile["defaultAction"] != "SCMP_ACT_ALLOW":  # some runtimes refuse a rule that repeats the default
        profile["syscalls"].append({"names": _MEMORY_CALLS, "action": "SCMP_ACT_ALLOW"})


def _is_free(place: str, spec: Spec) -> bool:
    """Return whether a mount there would work and hide nothing."""
    for mount in spec.mounts:
        other = PurePath("/", mount["destination"])
        covers_the_root = not other.name
        if covers_the_root or other.is_relative_to(place):
            return False
    path = spec.root / place.lstrip("/")
    if path.is_symlink():
        return False
    if not path.exists():
        return os.access(spec.root, os.W_OK)
    return path.is_dir() and not any(path.iterdir())  # a container that is restarted has our empty folder
