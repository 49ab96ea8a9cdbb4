"""An arm is one way to run the replicas. This base starts nothing: it is an endpoint that already runs."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

import aiohttp

from ...model.errors import LaunchError
from ...model.machine import Core
from ...model.phrases import quoted
from ...model.redact import redact_text
from ...system.files import write_whole
from ..load.client import get
from ..results.terminal import Progress
from ..results.wording import printable
from .supervisor import KeptProcess, Supervisor

NGINX = "nginx"


@dataclass
class Arm:
    name: str
    url: str
    supervisor: Supervisor
    # Each replica's command, by name.
    commands: dict[str, list[str]] = field(default_factory=dict)
    # The first of these that exists tells whether a replica is ready.
    health_paths: Sequence[str] = ()
    start_timeout: float = 0
    # The cores that bench itself may use.
    cores: Sequence[Core] = ()

    async def start(self, session: aiohttp.ClientSession, progress: Progress) -> None:
        status, text = await get(session, f"{self.url}/v1/models", seconds=30)
        if status is None:
            why = printable(text)[:240]
            raise LaunchError(f"{redact_text(self.url)} from --url does not answer: {why}; start the server first")

    async def pids(self) -> dict[str, int] | str:
        """Each replica's PID on this machine, or why there are none."""
        return "bench did not start this endpoint; run numalaunch check where it runs"

    async def proxy_pids(self) -> list[int]:
        """nginx's PIDs. Asked only where the replicas' PIDs are known."""
        return []

    async def healthy(self, session: aiohttp.ClientSession, url: str) -> bool:
        for path in self.health_paths:
            status, _ = await get(session, url + path)
            if status != 404:
                return status == 200
        return False

    async def wait_until(self, ready: Callable[[], Awaitable[bool]], process: KeptProcess, progress: Progress) -> None:
        deadline = time.monotonic() + self.start_timeout
        pause = 0.02
        with progress.step(f"starting {process.label}") as step:
            while not await ready():
                if time.monotonic() > deadline:
                    raise LaunchError(
                        f"{process.label} was not healthy after {self.start_timeout:g} s; raise --start-timeout, or "
                        f"check its port and health path. {process.log_ending()}"
                    )
                step.detail("".join(process.tail(1)))
                pause = min(1, pause * 1.2)
                await asyncio.sleep(pause)

    def log_endings(self, replica: str | None) -> str:
        """The log of the replica at fault, or of all that could be."""
        processes = self.supervisor.processes
        names = [replica] if replica in processes else [*self.commands, NGINX]
        return "".join(f"\n{processes[name].log_ending()}" for name in names if name in processes)


def loopback(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def write_scratch(path: Path, text: str) -> None:
    try:
        write_whole(str(path), text.encode(), 0o600)
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}; set TMPDIR to another folder") from None


def base_url(text: str) -> str:
    """The server's root, from its root, its /v1 or its completions route."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
    except ValueError:
        valid = False
    if not valid:
        raise LaunchError(f"{quoted(redact_text(text))} from --url is not valid: write one like http://127.0.0.1:8080")
    if parts.username is not None:
        raise LaunchError("the URL from --url holds a user name; leave it out, and pass the key with --api-key")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return urlunsplit((parts.scheme, parts.netloc, path, "", ""))
