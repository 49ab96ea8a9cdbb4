"""The text of the systemd units: one service for each replica, one for nginx, and a target that holds them all."""

import re
from collections.abc import Mapping, Sequence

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
# What root needs to read another user's files, and to run workers as another user.
_ROOTS_CAPABILITIES = " CAP_CHOWN CAP_DAC_OVERRIDE CAP_FOWNER CAP_KILL CAP_SETGID CAP_SETUID"
# Each of these also disarms set-uid programs.
_SANDBOX = """\
NoNewPrivileges=yes
LockPersonality=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
RestrictNamespaces=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM"""
# No PrivateTmp, which would hide an --out in /tmp.
_PROXY_SANDBOX = """\
MemoryDenyWriteExecute=yes
PrivateDevices=yes
ProtectControlGroups=yes
ProtectHome=read-only
ProtectSystem=strict
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX
RestrictRealtime=yes
SystemCallFilter=@system-service"""


def unit_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][\w.-]{0,63}", text, re.ASCII):
        raise ValueError("write up to 64 letters, digits, dots and dashes")
    return text


def target(name: str, services: Sequence[str]) -> str:
    return _HEADING + _TARGET.format(name=name, services=" ".join(services))


def service(name: str, part: str, user: str, command: Sequence[str], settings: Sequence[str]) -> str:
    words = " ".join(map(_word, command))
    return _HEADING + _SERVICE.format(name=name, part=part, user=user, command=words, settings="\n".join(settings))


def replica_settings(cpuset: CpuSet, folder: str, variables_path: str) -> list[str]:
    return [
        f"AllowedCPUs={cpuset}",
        f"WorkingDirectory={folder.replace('%', '%%')}",
        # Every user can ask systemd for a unit's Environment=, but not for this file.
        f"EnvironmentFile={variables_path.replace('%', '%%')}",
        "TasksMax=infinity",
        # The server stops its own workers.
        "KillMode=mixed",
        "TimeoutStopSec=30",
    ]


def replica_sandbox(is_root: bool, has_devices: bool) -> list[str]:
    """Return a sandbox in which an engine can still compile code, write caches and open devices."""
    settings = ["ProtectControlGroups=yes", "ProtectSystem=full", "ReadWritePaths=-/usr/local -/usr/share/ollama"]
    capabilities = "CAP_IPC_LOCK CAP_NET_BIND_SERVICE CAP_SYS_NICE"
    if has_devices:  # NVIDIA's driver may need a set-uid program, which runs as root, to make its devices
        return [*settings, _capabilities(f"{capabilities} CAP_MKNOD CAP_SYS_MODULE", is_root=True)]
    calls = "SystemCallFilter=~@clock @cpu-emulation @module @mount @obsolete @raw-io @reboot @swap"
    return [*settings, _SANDBOX, calls, _capabilities(capabilities, is_root)]


def _capabilities(names: str, is_root: bool) -> str:
    if is_root:
        names += _ROOTS_CAPABILITIES
    return f"CapabilityBoundingSet={names}"


def proxy_settings(runtime_folder: str, port: int, is_root: bool) -> list[str]:
    capabilities = _capabilities("CAP_NET_BIND_SERVICE", is_root)
    settings = [f"RuntimeDirectory={runtime_folder}", _SANDBOX, _PROXY_SANDBOX, capabilities]
    if port < _FIRST_UNPRIVILEGED_PORT:
        settings.append("AmbientCapabilities=CAP_NET_BIND_SERVICE")
    return settings


def variables_file(env: Mapping[str, str]) -> str:
    """Return the text of an EnvironmentFile. In double quotes systemd keeps all but these four, even a line break."""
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
    if character.isprintable():
        return character
    return "".join(f"\\x{byte:02x}" for byte in character.encode())
