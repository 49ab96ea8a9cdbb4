"""Check what `bench` was asked for, and build its arms. Nothing is started or written here."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..model.cpuset import NO_CPUS
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..model.phrases import plural
from ..model.redact import redact_command, redact_text
from ..replicas.count import read_flags_and_replicas
from ..replicas.host import plan_host
from ..replicas.ports import choose_ports
from ..replicas.shares import warnings_of, with_ranks
from ..resolve.resolution import read_job
from ..system.probe import probe
from ..system.reader import LiveReader
from . import compose_arm, local_arm
from .arm import Arm, base_url
from .comparison import Precision
from .host import host_facts
from .memory import Need, Room
from .output import Output
from .progress import Progress
from .result import DEFAULT
from .runner import ONE_AT_A_TIME, Bench
from .stage import Request, Stage, loopback
from .supervisor import Supervisor

_TIME_BUDGET = 600


@dataclass(frozen=True)
class BenchRequest(Request):
    replicas: int | str | None
    compose: str | None
    url: str | None
    own_arms: Sequence[str]
    without_default: bool
    interleave: bool
    precision: float | None
    time_budget: float | None
    port: int | None

    @property
    def takes_turns(self) -> bool:
        return self.interleave or self.precision is not None


def prepare(request: BenchRequest, output: Output, progress: Progress) -> Bench:
    _require_one_target(request)
    if request.without_default and not request.own_arms:
        raise LaunchError("--without-default leaves the plan nothing to be compared with; add an --arm")
    request.check_load()
    if request.time_budget and not request.precision:
        raise LaunchError("--time-budget limits the rounds that --precision adds; give both, or set --rounds")
    precision = Precision(request.precision, request.time_budget or _TIME_BUDGET) if request.precision else None
    if request.url is not None:
        url, host, room, key = base_url(request.url), None, None, request.key_for((), {})
        mode, target = "url", redact_text(url)
        arms = [Arm("endpoint", url, Supervisor("endpoint", output.logs, {}, request.secrets((), request.env)))]
    elif request.compose is not None:
        project, machine = compose_arm.Project.read(Path(request.compose), request.env), probe(LiveReader())
        mode, target, key = "compose", request.compose, request.key_for(project.command, project.env)
        arms, host, room = (
            _compose_arms(project, machine, request, output),
            host_facts(machine, NO_CPUS),
            Room.on(machine),
        )
    else:
        arms, stage, room = _local_arms(request, output, progress)
        mode, target = "local", shlex.join(redact_command(request.command))
        host, key = host_facts(stage.machine, stage.confined), request.key_for(request.command, request.env)
    return Bench(arms, mode, target, host, room, request.load, request.takes_turns, precision, key, output, progress)


def _require_one_target(request: BenchRequest) -> None:
    for_local: dict[str, object] = {
        "a command": request.command,
        "--replicas": request.replicas,
        "--arm": request.own_arms,
    }
    for_local |= {"--nginx": request.nginx, **{f"--{name}": given.text for name, given in request.flags.items()}}
    for_local["--without-default"] = request.without_default
    for_local.pop("--quiet", None)
    for_started = {
        "--compose": request.compose,
        "--port": request.port,
        "--interleave": request.interleave,
        "--precision": request.precision,
    }
    if request.url is not None:
        chosen, others = "--url", {**for_local, **for_started}
    elif request.compose is not None:
        chosen, others = "--compose", for_local
    elif request.replicas or request.command:
        return
    else:
        raise LaunchError("say what to measure: --replicas N -- COMMAND, --compose DIR or --url URL")
    if extra := [name for name, value in others.items() if value]:
        raise LaunchError(f"{chosen} does not go with {' or '.join(extra)}; leave one of them out")


def _local_arms(request: BenchRequest, output: Output, progress: Progress) -> tuple[list[Arm], Stage, Room]:
    flags, wanted = read_flags_and_replicas(request.flags, request.env, request.replicas)
    flags.pop("replica", None)
    request.check_command()
    reader = LiveReader()
    host = plan_host(flags, request.command, request.env, wanted, reader)
    prefixes = local_arm.prefixes(flags, request.own_arms, len(host.plans))
    if request.without_default:
        del prefixes[DEFAULT]
    for note in (*host.notes, *warnings_of(host.plans)):
        (progress.warn if note.level == "warning" else progress.say)(f"{note.message} [{note.code}]")
    room = Room.on(host.machine)
    need = Need.of(read_job(subject, reader) for subject in host.subjects)
    _require_room(room, need, len(host.plans), len(prefixes) if request.takes_turns else 1)
    # --cpus narrows every arm, or the default would have more of the machine than the plan.
    confined = host.plans[0].allowed if "cpus" in flags else NO_CPUS
    stage = Stage(request, host.subjects[0].engine, host.machine, confined, output.logs)
    ports = _ports(request, len(prefixes), 1 + len(host.plans))
    command = with_ranks(request.command, flags)
    arms = [stage.arm(*arm, command, own) for arm, own in zip(prefixes.items(), ports, strict=True)]
    return list(arms), stage, room


def _require_room(room: Room, need: Need, replicas: int, arms: int) -> None:
    """Replicas of one arm that size their own caches have the plan's warning, and may yet start."""
    if shortage := room.shortage(Need(need.private, need.mapped)):
        raise LaunchError(
            f"the memory is too small for {plural(replicas, 'replica')}: {shortage}; "
            "lower --replicas, or give the servers a smaller cache"
        )
    if arms > 1 and (shortage := room.shortage(Need.together([need] * arms))):
        raise LaunchError(f"the memory is too small for {arms} arms at once: {shortage}; {ONE_AT_A_TIME}")


def _compose_arms(project: compose_arm.Project, machine: Machine, request: BenchRequest, output: Output) -> list[Arm]:
    arms: list[Arm] = []
    for name, (port,) in zip(compose_arm.ARMS, _ports(request, len(compose_arm.ARMS), 1), strict=True):
        document = project.for_arm(name, port)
        commands = compose_arm.commands_of(document)
        supervisor = Supervisor(name, output.logs, request.env, request.secrets(list(commands.values()), project.env))
        shared = commands, [request.health_path or project.health_path], request.start_timeout, machine.cores
        arms.append(compose_arm.ComposeArm(name, loopback(port), supervisor, *shared, project, document, port))
    return arms


def _ports(request: BenchRequest, arms: int, each: int) -> list[list[int]]:
    """Arms that run one after another can share the ports that the user named."""
    if request.port and not request.takes_turns:
        return [choose_ports(each, request.port)] * arms
    ports = choose_ports(arms * each, request.port)
    return [ports[start : start + each] for start in range(0, len(ports), each)]
