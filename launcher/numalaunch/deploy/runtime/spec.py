"""A container's OCI spec, which is the config.json in its bundle."""

import json
from pathlib import Path
from typing import Any, Literal

from ...model.parsers import is_true
from ...system.files import write_whole

_INITS = ("/sbin/docker-init", "/dev/init", "/run/podman-init")
ENTRY_FLAG = "--from-runtime"
_SANDBOX_MARKS = ("io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType")
_PAUSE_COMMANDS = (["/pause"], ["/catatonit", "-P"])
# CRI-O's mark of a container's type is no such sign, since Podman sets it too.
_POD_MARKS = ("io.kubernetes.cri.container-type", "io.kubernetes.pod.uid")


class Spec:
    """The spec as the engine wrote it. Whatever no change touches is written back as it was read."""

    def __init__(self, bundle: Path) -> None:
        self._path = bundle / "config.json"
        self._text = self._path.read_bytes()
        self._document: dict[str, Any] = json.loads(self._text)

    def write(self) -> None:
        """Replace the file, with its mode and owner, if anything has changed."""
        if self._document == json.loads(self._text):
            return
        found = self._path.stat()
        write_whole(str(self._path), json.dumps(self._document).encode(), found.st_mode & 0o777, owner=found.st_uid)

    def get(self, *keys: str) -> Any:
        """Return the value under these nested keys, or None if it is absent."""
        value: Any = self._document
        for key in keys:
            value = (value or {}).get(key)
        return value

    def put(self, *keys: str, value: object) -> None:
        """Set the value under these nested keys."""
        table = self._document
        for key in keys[:-1]:
            table[key] = table.get(key) or {}
            table = table[key]
        table[keys[-1]] = value

    @property
    def command(self) -> list[str]:
        """Return the container's whole command, which a change may edit in place."""
        command: list[str] = self._document["process"]["args"]
        return command

    @property
    def program_index(self) -> int:
        """Return where the image's own program stands in the command: after the engine's init, if it has one."""
        has_init = self.command[0] in _INITS and self.command[1:2] == ["--"]
        return 2 if has_init else 0

    @property
    def root(self) -> Path:
        """Return the container's root folder on the host."""
        return self._path.parent / str(self._document["root"]["path"])

    @property
    def mounts(self) -> list[dict[str, Any]]:
        return self.get("mounts") or []

    @property
    def env(self) -> dict[str, str]:
        """Return the container's variables. Of two with one name, runc keeps the last."""
        return dict(entry.partition("=")[::2] for entry in self.get("process", "env") or [])

    def set_variable(self, name: str, value: str | None) -> None:
        """Give the container a variable in place of any that it has, or with None, take it away."""
        entries = self.get("process", "env") or []
        changed = [entry for entry in entries if entry.partition("=")[0] != name]
        if value is not None:
            changed.append(f"{name}={value}")
        if changed != entries:
            self.put("process", "env", value=changed)

    def cpuset(self, kind: Literal["cpus", "mems"]) -> str:
        """Return the container's list of CPUs or of memory nodes, or "" if it has none."""
        return self.get("linux", "resources", "cpu", kind) or ""

    @property
    def has_opted_out(self) -> bool:
        return is_true(self.env.get("NUMALAUNCH_DISABLE", ""))

    @property
    def is_wrapped(self) -> bool:
        return ENTRY_FLAG in self.command[1:4]

    @property
    def is_pause_container(self) -> bool:
        is_marked = any(self.get("annotations", mark) == "sandbox" for mark in _SANDBOX_MARKS)
        return is_marked or self.command in _PAUSE_COMMANDS

    @property
    def is_in_a_pod(self) -> bool:
        is_marked = any(self.get("annotations", mark) for mark in _POD_MARKS)
        return is_marked or "kubepods" in (self.get("linux", "cgroupsPath") or "")
