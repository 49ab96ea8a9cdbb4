"""Check what `bench` was asked for, and build its arms. Nothing is started or written here."""

from __future__ import annotations

import json
import platform
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config.settings import read_flags
from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.options import OPTIONS, Given
from ..model.phrases import quoted
from ..model.redact import redact_command, redact_text
from ..replicas.ports import choose_ports
from ..replicas.secrets import secrets_in, server_key
from ..replicas.shares import fill, plan_replicas, read_replicas, replica_name, require_command, warnings_of
from ..replicas.supervisor import Supervisor
from ..resolve.resolution import read_job
from ..system.probe import probe
from ..system.reader import LiveReader
from . import compose_arm, local_arm
from .arm import Arm, base_url
from .output import Output
from .progress import Progress
from .result import HostFacts
from .runner import Bench
from .samples import Load


@dataclass(frozen=True)
class BenchRequest:
    command: Sequence[str]
    flags: Mapping[str, Given]
    env: Mapping[str, str]
    load: Load
    replicas: int | None
    compose: str | None
    url: str | None
    own_arms: Sequence[str]
    interleave: bool
    port: int | None
    nginx: str | None
    health_path: str | None
    start_timeout: float
    api_key: str | None


def prepare(request: BenchRequest, output: Output, progress: Progress) -> Bench:
    _require_one_target(request)
    command, env = request.command, request.env
    if request.url is not None:
        mode, target, host = "url", base_url(request.url), None
        arms: Sequence[Arm] = [Arm("endpoint", target, _supervisor("endpoint", request, output, (), env))]
    elif request.compose is not None:
        project = compose_arm.Project.read(Path(request.compose), env)
        mode, target, host = "compose", request.compose, _host(None)
        command, env = project.command, project.env
        arms = _compose_arms(project, request, output)
    else:
        arms, cpus = _local_arms(request, output, progress)
        mode, target, host = "local", shlex.join(redact_command(command)), _host(cpus)
    key = request.api_key or (server_key(command, env) if mode != "url" else None)
    if key and not (key.isascii() and key.isprintable()):
        raise LaunchError("the API key holds a line break or a character outside ASCII; give a plain one in --api-key")
    return Bench(arms, mode, redact_text(target), host, request.load, request.interleave, key, output, progress)


def parse_extra_body(text: str | None) -> dict[str, object]:
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        shown = quoted(redact_text(text or ""))
        raise LaunchError(f"""{shown} from --extra-body is not a JSON object; write one like '{{"top_p": 0.9}}'""")
    return fields


def _require_one_target(request: BenchRequest) -> None:
    for_local = {"a command": request.command, "--replicas": request.replicas, "--arm": request.own_arms}
    for_local |= {"--nginx": request.nginx, **{f"--{name}": given.text for name, given in request.flags.items()}}
    for_local.pop("--quiet", None)
    for_started = {"--compose": request.compose, "--port": request.port, "--interleave": request.interleave}
    if request.url is not None:
        chosen, others = "--url", {**for_local, **for_started}
    elif request.compose is not None:
        chosen, others = "--compose", for_local
    elif request.replicas:
        require_command(request.command)
        return
    else:
        raise LaunchError("say what to measure: --replicas N -- COMMAND, --compose DIR or --url URL")
    if extra := [name for name, value in others.items() if value]:
        raise LaunchError(f"{chosen} does not go with {' or '.join(extra)}; leave one of them out")


def _local_arms(request: BenchRequest, output: Output, progress: Progress) -> tuple[list[Arm], CpuSet]:
    """The arms, and the CPUs that confine them all, if any do."""
    command, count = request.command, request.replicas or 1
    if not any("{port}" in word for word in command):
        raise LaunchError("the command has no {port}; put it where each replica's port goes, as in --port {port}")
    local_arm.require_program(command[0], "the command")
    nginx_path = local_arm.find_nginx(request.nginx)
    flags = read_flags(request.flags, request.env)
    prefixes = local_arm.prefixes(
        {name: given for name, given in flags.items() if name != "replica"}, request.own_arms, count
    )
    ports = _ports(request, len(prefixes), 1 + count)
    env = {name: value for name, value in request.env.items() if name != OPTIONS["settings"].variable}
    subjects, reader = read_replicas(flags, command, env, count, live=True), LiveReader()
    machine = probe(reader, affinity=subjects[0].before.affinity)
    plans = plan_replicas(machine, subjects, lambda subject: read_job(subject, reader))
    for note in warnings_of(plans):
        progress.warn(f"{note.message} [{note.code}]")
    # --cpus narrows every arm, or the default would have more of the machine than the plan.
    confined = plans[0].allowed if "cpus" in flags else NO_CPUS
    arms: list[Arm] = []
    for (name, before), (port, *replica_ports) in zip(prefixes.items(), ports, strict=True):
        by_name = {replica_name(index): replica_port for index, replica_port in enumerate(replica_ports)}
        words = {replica_name(i): fill([*before[i], *command], i, replica_ports[i]) for i in range(count)}
        supervisor = _supervisor(name, request, output, list(words.values()), env, confined)
        shared = name, _loopback(port), supervisor, words, request.health_path, request.start_timeout
        arms.append(local_arm.LocalArm(*shared, nginx_path, subjects[0].engine.keeps_connections, port, by_name))
    return arms, confined


def _compose_arms(project: compose_arm.Project, request: BenchRequest, output: Output) -> list[Arm]:
    arms: list[Arm] = []
    for name, (port,) in zip(compose_arm.ARMS, _ports(request, len(compose_arm.ARMS), 1), strict=True):
        document = project.for_arm(name, port)
        commands = compose_arm.commands_of(document)
        supervisor = _supervisor(name, request, output, list(commands.values()), project.env)
        supervisor.env = request.env
        waiting = request.health_path or project.health_path, request.start_timeout
        arms.append(
            compose_arm.ComposeArm(name, _loopback(port), supervisor, commands, *waiting, project, document, port)
        )
    return arms


def _ports(request: BenchRequest, arms: int, each: int) -> list[list[int]]:
    """Arms that run one after another can share the ports that the user named."""
    if request.port and not request.interleave:
        return [choose_ports(each, request.port)] * arms
    ports = choose_ports(arms * each, request.port)
    return [ports[start : start + each] for start in range(0, len(ports), each)]


def _supervisor(
    arm: str,
    request: BenchRequest,
    output: Output,
    commands: Sequence[Sequence[str]],
    env: Mapping[str, str],
    cpus: CpuSet = NO_CPUS,
) -> Supervisor:
    key = ["--api-key", request.api_key] if request.api_key else []
    return Supervisor(arm, output.logs, env, secrets_in([*commands, key], env), cpus)


def _loopback(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def _host(cpus: CpuSet | None) -> HostFacts:
    reader = LiveReader()
    machine = probe(reader, only=cpus)
    return {
        "cpu": reader.fields("/proc/cpuinfo").get("model name") or platform.machine(),
        "cpus": str(machine.allowed & cpus if cpus else machine.allowed),
        "cores": len(machine.cores),
        "nodes": len(machine.nodes),
        "quota": machine.quota,
        "kernel": platform.release(),
    }
