"""What numalaunch-runc does to a container's config. It runs as root on the host, and reads no file of the image."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from ..launch.process import STANDALONE, say
from ..model.errors import REFUSED, LaunchError
from ..model.parsers import is_true
from ..system.files import write_whole

_VALUED = "root log log-format log-level criu rootless cgroup-manager bundle b console-socket pid-file preserve-fds"
_SANDBOX_MARKS = ("io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType")
_INITS = ("/sbin/docker-init", "/dev/init", "/run/podman-init")
_MEMORY_CALLS = ["get_mempolicy", "set_mempolicy", "mbind"]
_LEAST_MEMORY = 32 << 20


def prepare_container(arguments: Sequence[str]) -> int:
    """Wrap the container that runc's arguments create, if any. Return REFUSED where it must not start."""
    flags, operands = _parse(arguments)
    if operands[:1] not in (["create"], ["run"]):
        return 0
    path, env = Path(flags.get("bundle") or flags.get("b", ""), "config.json"), {}
    try:
        config = json.loads(path.read_bytes())
        env = dict(entry.partition("=")[::2] for entry in config["process"].get("env") or [])
        if not (is_true(env.get("NUMALAUNCH_DISABLE", "")) or _is_left_alone(config)):
            _wrap(config, path.parent / config["root"]["path"])
            write_whole(str(path), json.dumps(config).encode(), path.stat().st_mode & 0o777, owner=path.stat().st_uid)
        return 0
    except (LaunchError, OSError) as error:
        reason = str(error)
    except Exception:
        reason = f"{path} is not an OCI config with a command"
    if not is_true(env.get("NUMALAUNCH_STRICT", "")):
        say(f"numalaunch: warning: the container starts without a plan: {reason} [not-planned]")
        return 0
    say(message := f"numalaunch: the container cannot be wrapped, and NUMALAUNCH_STRICT is set: {reason}")
    with suppress(OSError), open(flags.get("log", ""), "a") as log:  # where containerd and Docker look for the reason
        print(json.dumps({"level": "error", "msg": message}), file=log)
    return REFUSED


def _parse(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    flags, operands, words = {}, [], iter(arguments)
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        if word.startswith("-"):
            flags[name] = next(words, "") if name in _VALUED.split() and not equals else value
        else:
            operands.append(word)
    return flags, operands


def _is_left_alone(config: dict[str, Any]) -> bool:
    """Whether it is a pod's pause container, or a bundle that we have wrapped before."""
    command, marks = config["process"]["args"], map((config.get("annotations") or {}).get, _SANDBOX_MARKS)
    return "sandbox" in marks or command in (["/pause"], ["/catatonit", "-P"]) or "--from-runtime" in command[1:4]


def _wrap(config: dict[str, Any], root: Path) -> None:
    command, mounts, linux = config["process"]["args"], config.get("mounts") or [], config.get("linux") or {}
    if 0 < (((linux.get("resources") or {}).get("memory") or {}).get("limit") or 0) < _LEAST_MEMORY:
        raise LaunchError(f"its memory limit is below the launcher's {_LEAST_MEMORY >> 20} MiB")
    if not all(os.stat(path).st_mode & 0o001 for path in (STANDALONE, f"{STANDALONE}/numalaunch")):
        raise LaunchError(f"not every user may run {STANDALONE}/numalaunch; run chmod -R a+rX on its folder")
    place = next((name for name in ("/numalaunch", "/.numalaunch") if _is_free(name, root, mounts)), None)
    if not place:
        raise LaunchError("neither /numalaunch nor /.numalaunch is free for a mount")
    options = ["bind", "ro", "nosuid", "nodev"]
    config["mounts"] = [*mounts, {"destination": place, "type": "bind", "source": STANDALONE, "options": options}]
    start = 2 if command[0] in _INITS and command[1:2] == ["--"] else 0
    command[start:start] = [f"{place}/numalaunch", "--from-runtime"]
    if (profile := linux.get("seccomp")) and os.path.exists(f"{STANDALONE}/etc/allow-mempolicy"):
        _allow_memory_calls(profile)


def _is_free(place: str, root: Path, mounts: Sequence[dict[str, Any]]) -> bool:
    """Whether a mount there would work and hide nothing. A container that is restarted has our empty folder."""
    mounted, path = (PurePath("/", mount["destination"]) for mount in mounts), root / place[1:]
    if path.is_symlink() or any(other.is_relative_to(place) or not other.name for other in mounted):
        return False
    return path.is_dir() and not any(os.scandir(path)) if path.exists() else os.access(root, os.W_OK)


def _allow_memory_calls(profile: dict[str, Any]) -> None:
    """The calls leave every other rule, since one that denies them would contradict ours."""
    rules = profile.get("syscalls") or []
    for rule in rules:
        rule["names"] = [name for name in rule["names"] if name not in _MEMORY_CALLS]
    profile["syscalls"] = [rule for rule in rules if rule["names"]]
    if profile["defaultAction"] != "SCMP_ACT_ALLOW":  # some runtimes refuse a rule that repeats the default
        profile["syscalls"].append({"names": _MEMORY_CALLS, "action": "SCMP_ACT_ALLOW"})
