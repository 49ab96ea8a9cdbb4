"""Arms that are the containers of a `compose` folder: as it is written, and with its placement taken out."""

import asyncio
import contextlib
import copy
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

import psutil
import yaml

from ...deploy.compose_file import COMPOSE, MARK, SCHEMA, Document, dump
from ...live.views import cgroups_of
from ...model.errors import LaunchError
from ...model.phrases import quoted
from ...replicas import nginx
from ...replicas.secrets import scrub
from ...system.probe import probe
from ...system.reader import LiveReader
from ..request import BenchRequest
from ..results.stored import DEFAULT, PLANNED, Output
from ..tasks import run_all
from .base import NGINX, Arm, Testbed, loopback
from .resources import ports_for_arms, require_free

_DOCKER_SECONDS = 60


@dataclass(frozen=True)
class Project:
    """A folder that `compose` wrote. `command` and `env` are a replica's, and `compose` is how to run Compose here."""

    folder: Path
    document: Document
    health_path: str
    command: list[str]
    env: dict[str, str]
    compose: list[str]


def compose_arms(request: BenchRequest, folder: Path, output: Output) -> list[Arm]:
    project = _read_project(folder, request.env)
    bed = Testbed(request, output, request.key_for(project.command, project.env), probe(LiveReader()))
    (first,), (second,) = ports_for_arms(request, arms=2, each=1)
    return [ComposeArm(bed, DEFAULT, project, first), ComposeArm(bed, PLANNED, project, second)]


class ComposeArm(Arm):
    """An arm of containers. Each runs attached, so it has a log and an exit status like a local replica."""

    why_no_pids = "the containers' processes are not visible from here; run numalaunch check in each"

    def __init__(self, bed: Testbed, name: str, project: Project, port: int) -> None:
        self.project = project
        self.port = port
        self.document = _for_arm(project.document, name, port)
        self.containers: dict[str, str] = {}
        super().__init__(bed, name, loopback(port), _commands_of(self.document), project.env)
        # The containers' own variables may hold secrets, but are not for the docker commands.
        self.supervisor.env = bed.request.env
        self.health_paths = [bed.request.health_path or project.health_path]

    async def start(self) -> None:
        require_free(self.port)
        with self.bed.progress.step(f"creating the containers of the {self.name} arm"):
            await self._create()
        for name, container in self.containers.items():
            if name != NGINX:
                self.supervisor.start(name, ["docker", "start", "--attach", container])
        await run_all(self.wait_until(name, partial(self._healthy, name)) for name in self.commands)
        self.supervisor.start(NGINX, ["docker", "start", "--attach", self.containers[NGINX]])
        await self.wait_until(NGINX, partial(self.healthy, self.url))
        found = {name: int(await self._inspect(name, "{{.State.Pid}}")) for name in self.commands}
        pids_are_ours = all(self.containers[name] in cgroups_of(LiveReader(), pid) for name, pid in found.items())
        if pids_are_ours:  # a remote engine, or one in a virtual machine, gives the PIDs of another kernel
            self.pids = {name: _under_init(pid) for name, pid in found.items()}
            self.proxies = [int(await self._inspect(NGINX, "{{.State.Pid}}"))]

    async def _create(self) -> None:
        """Create the containers as a project of their own, so that a stack from the same folder is left alone."""
        name = f"numalaunch-bench-{os.urandom(4).hex()}"
        path = self.supervisor.write_scratch(COMPOSE, dump(self.document))
        compose = [*self.project.compose, "--project-name", name]
        self.supervisor.start(name, (), cleanup=[*compose, "down", "--timeout", "10"])
        compose += ["--project-directory", str(self.project.folder), "--file", str(path)]
        await self._run([*compose, "create"], self.bed.request.start_timeout)
        for service in self.document["services"]:
            listed = await self._run([*compose, "ps", "--all", "--quiet", service], _DOCKER_SECONDS)
            if found := listed.split():
                self.containers[service] = found[0]

    async def _healthy(self, name: str) -> bool:
        return await self._inspect(name, "{{if .State.Health}}{{.State.Health.Status}}{{end}}") == "healthy"

    async def _inspect(self, name: str, template: str) -> str:
        command = ["docker", "inspect", "--format", template, self.containers[name]]
        return (await self._run(command, _DOCKER_SECONDS)).strip()

    async def _run(self, command: list[str], seconds: float) -> str:
        """Run a short-lived program, which must succeed in time, and return its output."""
        process = await asyncio.create_subprocess_exec(
            *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
        )
        try:
            output, errors = await asyncio.wait_for(process.communicate(), seconds)
        except asyncio.TimeoutError:
            raise LaunchError(f"{shlex.join(command)} failed:\n    no answer in {seconds:g} s") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if process.returncode:
            lines = scrub(errors.decode(errors="replace"), self.supervisor.secrets).splitlines()
            raise LaunchError("\n    ".join([f"{shlex.join(command)} failed:", *lines[-20:]]))
        return output.decode(errors="replace")


def _read_project(given: Path, env: Mapping[str, str]) -> Project:
    path = given if given.is_file() else given / COMPOSE
    origin = f"{quoted(str(path))} from --compose"
    try:
        document = yaml.safe_load(path.read_bytes())
        mark = document[MARK]
        services = document["services"]
        if mark["schema"] > SCHEMA:
            raise LaunchError(f"{origin} has schema {mark['schema']}, which is too new; upgrade numalaunch")
        if mark["placement"] == DEFAULT:
            raise LaunchError(f"{origin} has no placement to compare; name a planned folder, which gives both arms")
        replica, command = next(iter(_commands_of(document).items()))
        own = {name: _unescaped(value) for name, value in services[replica]["environment"].items() if value}
        services[NGINX]["ports"] = []
        health_path = _unescaped(mark["health-path"])
    except OSError as error:
        raise LaunchError(f"cannot read {origin}: {error.strerror}; make it with numalaunch compose") from None
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError, StopIteration):
        raise LaunchError(f"{origin} is not as numalaunch compose writes it; generate it again") from None
    return Project(path.parent.resolve(), document, health_path, command, {**env, **own}, _find_compose())


def _for_arm(document: Document, arm: str, port: int) -> Document:
    """Return the arm's Compose file. It has a port of its own, and no restarts, which would hide a crash."""
    document = copy.deepcopy(document)
    for name, service in document["services"].items():
        for key in ("restart", "container_name"):
            service.pop(key, None)
        if name == NGINX:
            service["ports"] = [f"127.0.0.1:{port}:{nginx.CONTAINER_PORT}"]
        elif arm == DEFAULT and MARK in service:
            service.pop("cpuset", None)
            service["entrypoint"] = []
            for variable in service[MARK].get("planned-variables", ()):
                service["environment"].pop(variable, None)
    return document


def _commands_of(document: Document) -> dict[str, list[str]]:
    return {
        name: [_unescaped(word) for word in service["entrypoint"] + service["command"]]
        for name, service in document["services"].items()
        if MARK in service
    }


def _under_init(pid: int) -> int:
    """Return the server's PID, which is that of a child where a container starts with Docker's or Podman's init."""
    try:
        first = psutil.Process(pid)
        if not first.name().endswith("init"):
            return pid
        return min(first.children(), key=psutil.Process.create_time).pid
    except (psutil.Error, ValueError):
        return pid


def _unescaped(value: Any) -> str:
    return str(value).replace("$$", "$")


def _answers_with_a_version(command: list[str]) -> bool:
    if not shutil.which(command[0]):
        return False
    return subprocess.run([*command, "version"], capture_output=True).returncode == 0


def _find_compose() -> list[str]:
    if shutil.which("docker"):
        for command in (["docker", "compose"], ["docker-compose"]):
            if _answers_with_a_version(command):
                return command
    raise LaunchError("--compose needs docker and Docker Compose on PATH; install them, or use --replicas N -- COMMAND")
