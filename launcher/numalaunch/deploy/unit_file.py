"""The text of the systemd units: one service for each replica, one for nginx, and a target that holds them all."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..model.cpuset import CpuSet

_HEADING = "# Written by `numalaunch systemd-units`.\n"
_TARGET = """\
[Unit]
Description=Inference replicas behind nginx ({name})
Wants={services}

[Install]
WantedBy=multi-user.target
"""
_SERVICE = """\
[Unit]
Description={part} of {name}
PartOf={name}.target
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
Type=exec
User={user}
ExecStart={command}
{settings}
Restart=always
RestartSec=2
LimitNOFILE=65536
SyslogIdentifier={name}-{part}
"""
_FIRST_UNPRIVILEGED_PORT = 1024


@dataclass(frozen=True)
class Units:
    """What the units share. Each one's name begins with `name`."""

    name: str
    user: str

    def file_of(self, part: str) -> str:
        return f"{self.name}-{part}.service"

    def target(self, services: Sequence[str]) -> str:
        return _HEADING + _TARGET.format(name=self.name, services=" ".join(services))

    def replica(self, part: str, command: Sequence[str], cpuset: CpuSet, folder: str, variables_file: str) -> str:
        settings = [
            f"AllowedCPUs={cpuset}",
            f"WorkingDirectory={_path(folder)}",
            # Every user can ask systemd for a unit's Environment=, but not for this file.
            f"EnvironmentFile={_path(variables_file)}",
            "TasksMax=infinity",
            # The server stops its own workers.
            "KillMode=mixed",
            "TimeoutStopSec=30",
        ]
        return self._service(part, command, settings)

    def proxy(self, script: str, config: str, health_path: str, program: str, port: int) -> str:
        runtime = f"{self.name}-nginx"
        settings = [f"RuntimeDirectory={runtime}"]
        if port < _FIRST_UNPRIVILEGED_PORT:
            settings.append("AmbientCapabilities=CAP_NET_BIND_SERVICE")
        return self._service("nginx", ["/bin/sh", script, config, f"/run/{runtime}", health_path, program], settings)

    def _service(self, part: str, command: Sequence[str], settings: Sequence[str]) -> str:
        return _HEADING + _SERVICE.format(
            name=self.name,
            part=part,
            user=self.user,
            command=" ".join(map(_word, command)),
            settings="\n".join(settings),
        )


def variables_file(env: Mapping[str, str]) -> str:
    """The text of an EnvironmentFile. In double quotes systemd keeps all but these four, even a line break."""
    escaped = {name: re.sub(r'["\\`$]', r"\\\g<0>", value) for name, value in env.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items())


def _word(word: str) -> str:
    """Quote a word of ExecStart. systemd expands % when it loads a unit and $ when it starts it, also inside quotes."""
    if re.fullmatch(r"[\w./=,:+-]+", word, re.ASCII):
        return word
    return '"' + "".join(map(_character, word)) + '"'


def _character(character: str) -> str:
    if character in "%$":
        return character * 2
    if character in '"\\':
        return "\\" + character
    return character if character.isprintable() else "".join(f"\\x{byte:02x}" for byte in character.encode())


def _path(path: str) -> str:
    return path.replace("%", "%%")
