"""Our entry in Docker's daemon.json."""

import argparse
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...model.errors import LaunchError
from .config_file import ConfigFile, NotUnderstood
from .engine import NAME, ContainerEngine, Registration, find_program, next_runtime, output_of, require_our_entry

_USUAL_CONFIG = Path("/etc/docker/daemon.json")
_RUNC_SHIM = "io.containerd.runc.v2"


class Docker(ContainerEngine):
    name = "Docker"
    restart = "sudo systemctl reload docker    # unlike `systemctl restart docker`, this stops no container"
    test = f"docker run --rm --runtime {NAME} busybox /numalaunch/numalaunch --version"

    def usual_config(self) -> Path:
        in_use = [daemon.config_file for daemon in _running_daemons()]
        if in_use and _USUAL_CONFIG not in in_use:
            raise LaunchError(f"the running dockerd reads {in_use[0]}, not {_USUAL_CONFIG}; name one with --config")
        return _USUAL_CONFIG

    def add(self, config: ConfigFile, program: str) -> Registration:
        settings = _parse(config.text)
        runtimes = _runtimes(settings)
        default_name = _default_flag(config.path) or settings.get("default-runtime") or "runc"
        default = _default_entry(default_name, runtimes)
        leads_to = next_runtime(_program_of(default))

        earlier_program = ""
        if NAME in runtimes:
            earlier_program = _program_of(runtimes[NAME])
            require_our_entry(earlier_program)
        if earlier_program == program:
            return Registration(config.text, leads_to, earlier_program)
        settings["runtimes"] = {**runtimes, NAME: _with_program(runtimes.get(NAME, default), program)}
        return Registration(_dump(settings, like=config.text), leads_to, earlier_program)

    def remove(self, config: ConfigFile) -> str:
        settings = _parse(config.text)
        runtimes = _runtimes(settings)
        if NAME not in runtimes:
            return config.text
        require_our_entry(_program_of(runtimes.pop(NAME)))
        if NAME in (settings.get("default-runtime"), _default_flag(config.path)):
            raise NotUnderstood(f"{NAME} is its default-runtime, so Docker would not start; choose another first")
        if not runtimes:
            del settings["runtimes"]
        return _dump(settings, like=config.text)

    def check(self, config: ConfigFile, text: str) -> bool:
        dockerd = find_program("dockerd")
        if not dockerd or "--validate" not in output_of(dockerd, "--help"):  # it came with Docker 23
            return False
        with tempfile.TemporaryDirectory() as work:
            draft = Path(work, "daemon.json")
            draft.write_bytes(config.spelt(text).encode())
            output_of(dockerd, "--validate", "--config-file", draft)
        return True

    def lines_to_add(self, config: ConfigFile, program: str) -> str:
        return json.dumps({"runtimes": {NAME: {"path": program}}}, indent=2)


def _parse(text: str) -> dict[str, Any]:
    try:
        settings = json.loads(text if text.strip() else "{}", object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise NotUnderstood(f"it is not JSON ({error})") from None
    if not isinstance(settings, dict):
        raise NotUnderstood("it is not a JSON object")
    return settings


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, since writing the file again would drop one of its values."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise NotUnderstood(f"it has the key {key!r} twice")
        found[key] = value
    return found


def _dump(settings: dict[str, Any], like: str) -> str:
    """Return the settings as JSON, indented as the earlier text was."""
    indent = re.search(r'^[ \t]+(?=")', like, re.MULTILINE)
    return json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=like.isascii()) + "\n"


def _runtimes(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    runtimes = settings.get("runtimes")
    if runtimes is None:
        return {}
    if not isinstance(runtimes, dict) or not all(isinstance(entry, dict) for entry in runtimes.values()):
        raise NotUnderstood('its "runtimes" is not an object with an object for each runtime')
    return runtimes


def _default_entry(name: object, runtimes: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the default runtime's entry, which must be one that runs a program as runc is run."""
    if isinstance(name, str) and name in runtimes:
        entry = runtimes[name]
    elif name in ("runc", _RUNC_SHIM):
        entry = {"path": "runc"}
    else:
        raise NotUnderstood(f"its default runtime {name!r} has no entry to copy")
    shim = entry.get("runtimeType")
    if shim and shim != _RUNC_SHIM:
        raise NotUnderstood(f"its default runtime is the shim {shim!r}, which ours cannot lead on to")
    return entry


def _program_of(entry: dict[str, Any]) -> str:
    options = entry.get("options") or {}
    if not isinstance(options, dict):
        raise NotUnderstood('the "options" of one of its runtimes are not an object')
    return str(entry.get("path") or options.get("BinaryName") or "runc")


def _with_program(entry: dict[str, Any], program: str) -> dict[str, Any]:
    if entry.get("runtimeType"):
        return {**entry, "options": {**(entry.get("options") or {}), "BinaryName": program}}
    return {**entry, "path": program}


def _default_flag(config: Path) -> str | None:
    """Return the --default-runtime of the dockerd that reads this file, and refuse one that has --add-runtime."""
    for daemon in _running_daemons():
        if os.path.realpath(daemon.config_file) != os.path.realpath(config):
            continue
        if daemon.add_runtime:
            raise NotUnderstood(
                "dockerd runs with --add-runtime, and would not start with runtimes in the file too; "
                "move those runtimes from its command line to the file"
            )
        return daemon.default_runtime or None
    return None


def _running_daemons() -> Iterator[argparse.Namespace]:
    """Yield the flags of each dockerd that root or this user runs."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config-file", type=Path, default=_USUAL_CONFIG)
    parser.add_argument("--add-runtime")
    parser.add_argument("--default-runtime")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, argparse.ArgumentError):
            if (process / "comm").read_bytes() == b"dockerd\n" and process.stat().st_uid in (0, os.geteuid()):
                words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
                yield parser.parse_known_args(words[1:])[0]
