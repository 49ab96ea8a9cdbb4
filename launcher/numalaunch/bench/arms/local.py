"""Arms whose nginx and replicas are local processes."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp

from ...engines.base import Engine
from ...model.cpuset import CpuSet
from ...model.errors import LaunchError
from ...model.machine import Machine
from ...model.options import Given
from ...model.phrases import plural, quoted
from ...replicas import nginx
from ...replicas.shares import as_words, fill, replica_name
from ..request import Request, find_nginx, require_program
from ..results.stored import DEFAULT, PLANNED
from ..results.terminal import Progress
from ..tasks import run_all
from .base import NGINX, Arm, loopback, write_scratch
from .ports import require_free
from .supervisor import Supervisor, module_command, slug


@dataclass(kw_only=True)
class LocalArm(Arm):
    nginx_path: str
    keeps_connections: bool
    port: int
    replica_ports: dict[str, int]

    async def start(self, session: aiohttp.ClientSession, progress: Progress) -> None:
        for port in (self.port, *self.replica_ports.values()):
            require_free(port)
        # nginx goes first, so that a fault of its own shows before any model loads.
        proxy = self.supervisor.start(NGINX, self._nginx_command())
        started = {name: self.supervisor.start(name, command) for name, command in self.commands.items()}
        await run_all(
            self.wait_until(partial(self.healthy, session, loopback(port)), started[name], progress)
            for name, port in self.replica_ports.items()
        )
        await self.wait_until(partial(self.healthy, session, self.url), proxy, progress)

    async def pids(self) -> dict[str, int] | str:
        return {name: self.supervisor.processes[name].pid for name in self.commands}

    async def proxy_pids(self) -> list[int]:
        return [self.supervisor.processes[NGINX].pid]

    def _nginx_command(self) -> list[str]:
        folder = self.supervisor.scratch()
        # Started by root, nginx's workers run as nobody, and put large bodies here.
        folder.chmod(0o711)
        addresses = {name: f"127.0.0.1:{port}" for name, port in self.replica_ports.items()}
        config = nginx.config(addresses, self.keeps_connections, f"127.0.0.1:{self.port}", workers=1)
        write_scratch(folder / "nginx.conf", config)
        return [self.nginx_path, "-e", "stderr", "-p", f"{folder}/", "-c", "nginx.conf", "-g", "daemon off;"]


def arm_prefixes(flags: Mapping[str, Given], own_arms: Sequence[str], replicas: int) -> dict[str, list[list[str]]]:
    """For each arm, the words that go before each replica's command."""
    return {
        DEFAULT: [[] for _ in range(replicas)],
        PLANNED: launcher_prefixes(flags, replicas),
        **_own_prefixes(own_arms, replicas),
    }


def launcher_prefixes(flags: Mapping[str, Given], replicas: int) -> list[list[str]]:
    launcher = [*module_command("numalaunch"), "run", *as_words(flags)]
    return [[*launcher, "--replica", f"{index}/{replicas}", "--"] for index in range(replicas)]


def _own_prefixes(texts: Sequence[str], replicas: int) -> dict[str, list[list[str]]]:
    found: dict[str, list[list[str]]] = {}
    for text in texts:
        name, words = _parse_arm(text)
        if name not in found and slug(name) in map(slug, (DEFAULT, PLANNED, *found)):
            raise LaunchError(f"the name {quoted(name)} from --arm is taken; choose another")
        found.setdefault(name, []).append(words)
    for name, groups in found.items():
        if len(groups) not in (1, replicas):
            raise LaunchError(
                f"--arm names {quoted(name)} {len(groups)} times for {plural(replicas, 'replica')}; "
                "give it once, or once for each replica"
            )
    return {name: groups * (replicas // len(groups)) for name, groups in found.items()}


def _parse_arm(text: str) -> tuple[str, list[str]]:
    name, equals, prefix = (part.strip() for part in text.partition("="))
    if not (equals and slug(name) and name.isprintable() and len(name) <= 40):
        raise LaunchError(
            "--arm needs NAME=PREFIX with a name of up to 40 characters, as in 'by hand=taskset -c {replica}'"
        )
    try:
        words = shlex.split(prefix)
    except ValueError as error:
        raise LaunchError(f"the prefix of {quoted(name)} from --arm is not valid: {error}; quote as in sh") from None
    if words and "=" in words[0]:
        words.insert(0, "env")
    if words:
        require_program(words[0], "--arm")
    return name, words


@dataclass(frozen=True)
class ArmBuilder:
    """Builds the local arms of one command, for `bench` and `autotune`. `confined` holds them all, if it has a CPU."""

    request: Request
    engine: Engine
    machine: Machine
    confined: CpuSet
    logs: Path

    def build(
        self, name: str, prefixes: Sequence[Sequence[str]], command: Sequence[str], ports: Sequence[int]
    ) -> LocalArm:
        """Build an arm with a replica behind each prefix. The first port is nginx's."""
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
