"""Arms whose nginx and replicas are local processes."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from ..model.errors import NOT_FOUND, LaunchError
from ..model.options import Given
from ..model.phrases import plural, quoted
from ..replicas import nginx
from ..replicas.ports import require_free
from ..replicas.shares import as_words
from .arm import NGINX, Arm, write_scratch
from .interpreter import module_command
from .progress import Progress
from .result import DEFAULT, PLANNED
from .supervisor import slug
from .tasks import run_all


@dataclass
class LocalArm(Arm):
    nginx_path: str = NGINX
    keeps_connections: bool = True
    port: int = 0
    replica_ports: dict[str, int] = field(default_factory=dict)

    async def start(self, session: aiohttp.ClientSession, progress: Progress) -> None:
        for port in (self.port, *self.replica_ports.values()):
            require_free(port)
        # nginx goes first, so that a fault of its own shows before any model loads.
        proxy = self.supervisor.start(NGINX, self._nginx_command())
        waits = []
        for name, command in self.commands.items():
            ready = partial(self.healthy, session, f"http://127.0.0.1:{self.replica_ports[name]}")
            waits.append(partial(self.wait_until, ready, self.supervisor.start(name, command), progress))
        await run_all(wait() for wait in waits)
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
        write_scratch(folder / "nginx.conf", nginx.for_loopback(addresses, self.keeps_connections, self.port))
        return [self.nginx_path, "-e", "stderr", "-p", f"{folder}/", "-c", "nginx.conf", "-g", "daemon off;"]


def find_nginx(given: str | None) -> str:
    found = shutil.which(given) if given else nginx.installed()
    if not found:
        where = f"{quoted(given)} from --nginx is not a program" if given else "nginx is not installed"
        raise LaunchError(f"{where}; install it (apt install nginx-light, dnf install nginx), or name it with --nginx")
    return found


def require_program(word: str, source: str) -> None:
    if "{replica}" not in word and not shutil.which(word):
        raise LaunchError(
            f"{quoted(word)} from {source} is not a program on PATH; install it or fix the name", NOT_FOUND
        )


def prefixes(flags: Mapping[str, Given], own_arms: Sequence[str], replicas: int) -> dict[str, list[list[str]]]:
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
