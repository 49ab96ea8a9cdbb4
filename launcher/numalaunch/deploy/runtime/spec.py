"""A container's OCI spec, which is the config.json in its bundle."""

import json
from pathlib import Path
from typing import Any

from ...system.files import write_whole

_INITS = ("/sbin/docker-init", "/dev/init", "/run/podman-init")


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
        """The container's whole command, which a change may edit in place."""
        command: list[str] = self._document["process"]["args"]
        return command

    @property
    def program_index(self) -> int:
        """Where the image's own program stands in the command: after the engine's init, if there is one."""
        has_init = self.command[0] in _INITS and self.command[1:2] == ["--"]
        return 2 if has_init else 0

    @property
    def root(self) -> Path:
        """The container's root folder on the host."""
        return self._path.parent / str(self._document["root"]["path"])

    @property
    def mounts(self) -> list[dict[str, Any]]:
        return self.get("mounts") or []

    @property
    def env(self) -> dict[str, str]:
        """The container's variables. Of two with one name, runc keeps the last."""
        return dict(entry.partition("=")[::2] for entry in self.get("process", "env") or [])
