"""What the local arms of a run share: the command, the machine and the tools. `bench` and `autotune` build on it."""

from __future__ import annotations

import resource
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..engines.base import Engine
from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..model.options import OPTIONS, Given
from ..replicas.secrets import secrets_in, server_key
from ..replicas.shares import fill, replica_name, require_command
from .local_arm import LocalArm, find_nginx, require_program
from .samples import Load
from .supervisor import Supervisor

_MOST_WORDS_IN_A_ROUND = 1 << 24
_SPARE_FILES = 256


@dataclass(frozen=True)
class Request:
    """What `bench` and `autotune` are both told."""

    command: Sequence[str]
    flags: Mapping[str, Given]
    env: Mapping[str, str]
    load: Load
    nginx: str | None
    health_path: str | None
    start_timeout: float
    api_key: str | None

    @property
    def server_env(self) -> dict[str, str]:
        """The settings are handed on as flags, since their file may be a pipe."""
        return {name: value for name, value in self.env.items() if name != OPTIONS["settings"].variable}

    def check_command(self) -> None:
        require_command(self.command)
        if not any("{port}" in word for word in self.command):
            raise LaunchError("the command has no {port}; put it where each replica's port goes, as in --port {port}")
        require_program(self.command[0], "the command")
        find_nginx(self.nginx)

    def check_load(self) -> None:
        load = self.load
        if load.requests * load.prompt_words > _MOST_WORDS_IN_A_ROUND:
            raise LaunchError(
                f"{load.requests} from --requests and {load.prompt_words} from --prompt-words make over "
                f"{_MOST_WORDS_IN_A_ROUND:,} words in a round; lower one of them, and raise --rounds"
            )
        _allow_connections(*((load.requests, "--requests") if load.rate else (load.concurrency, "--concurrency")))

    def key_for(self, command: Sequence[str], env: Mapping[str, str]) -> str | None:
        key = self.api_key or server_key(command, env)
        if key and not (key.isascii() and key.isprintable()):
            raise LaunchError(
                "the API key holds a line break or a character outside ASCII; give a plain one in --api-key"
            )
        return key

    def secrets(self, commands: Sequence[Sequence[str]], env: Mapping[str, str]) -> list[str]:
        return secrets_in([*commands, ["--api-key", self.api_key] if self.api_key else []], env)


@dataclass(frozen=True)
class Stage:
    """`confined` holds every arm, if it has any CPU."""

    request: Request
    engine: Engine
    machine: Machine
    confined: CpuSet
    logs: Path

    def arm(
        self, name: str, prefixes: Sequence[Sequence[str]], command: Sequence[str], ports: Sequence[int]
    ) -> LocalArm:
        """A replica behind each prefix. The first port is nginx's."""
        request, env = self.request, self.request.server_env
        port, *replica_ports = ports
        words = {replica_name(i): fill([*prefix, *command], i, replica_ports[i]) for i, prefix in enumerate(prefixes)}
        return LocalArm(
            name,
            loopback(port),
            Supervisor(name, self.logs, env, request.secrets(list(words.values()), env), self.confined),
            words,
            health_paths=[request.health_path] if request.health_path else [self.engine.health_path, "/v1/models"],
            start_timeout=request.start_timeout,
            cores=self.machine.cores,
            nginx_path=find_nginx(request.nginx),
            keeps_connections=self.engine.keeps_connections,
            port=port,
            replica_ports=dict(zip(words, replica_ports, strict=True)),
        )


def loopback(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def _allow_connections(count: int, source: str) -> None:
    """Else the client's own lack of descriptors would count as the server's failures."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _SPARE_FILES
    if 0 <= hard < needed:
        raise LaunchError(f"{count} from {source} needs {needed} open files, and ulimit -n allows {hard}; lower it")
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
