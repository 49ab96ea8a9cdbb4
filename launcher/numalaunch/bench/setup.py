"""Check what `bench` was asked for, and build its arms. Nothing is started or written here."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..model.cpuset import NO_CPUS
from ..model.errors import LaunchError
from ..model.phrases import plural
from ..model.redact import redact_command, redact_text
from ..replicas.count import read_flags_and_replicas
from ..replicas.shares import plan_host, warnings_of, with_ranks
from ..resolve.resolution import read_job
from ..system.probe import probe
from ..system.reader import LiveReader
from .arms.base import Arm, base_url, loopback
from .arms.compose import ComposeArm, Project, commands_of
from .arms.local import ArmBuilder, arm_prefixes
from .arms.ports import choose_ports
from .arms.resources import FreeMemory, MemoryNeed
from .arms.supervisor import Supervisor
from .request import Request
from .results.stats import Precision
from .results.stored import DEFAULT, PLANNED, HostFacts, Mode, host_facts
from .results.terminal import Progress

_TIME_BUDGET = 600
ONE_AT_A_TIME = "leave out --interleave and --precision, or give the servers a smaller cache"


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

    @property
    def wanted_precision(self) -> Precision | None:
        return Precision(self.precision, self.time_budget or _TIME_BUDGET) if self.precision else None


@dataclass(frozen=True)
class Target:
    """What is measured: the arms, and what is known of where they run."""

    mode: Mode
    description: str
    arms: Sequence[Arm]
    api_key: str | None
    host: HostFacts | None = None
    memory: FreeMemory | None = None


def build_target(request: BenchRequest, logs: Path, progress: Progress) -> Target:
    _require_one_target(request)
    if request.without_default and not request.own_arms:
        raise LaunchError("--without-default leaves the plan nothing to be compared with; add an --arm")
    request.check_load()
    if request.time_budget and not request.precision:
        raise LaunchError("--time-budget limits the rounds that --precision adds; give both, or set --rounds")
    if request.url is not None:
        url = base_url(request.url)
        arm = Arm("endpoint", url, Supervisor("endpoint", logs, {}, request.secrets((), request.env)))
        return Target("url", redact_text(url), [arm], request.key_for((), {}))
    if request.compose is not None:
        return _compose_target(request, request.compose, logs)
    return _local_target(request, logs, progress)


def _require_one_target(request: BenchRequest) -> None:
    for_local: dict[str, object] = {
        "a command": request.command,
        "--replicas": request.replicas,
        "--arm": request.own_arms,
        "--nginx": request.nginx,
        **{f"--{name}": given.text for name, given in request.flags.items() if name != "quiet"},
        "--without-default": request.without_default,
    }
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


def _local_target(request: BenchRequest, logs: Path, progress: Progress) -> Target:
    flags, wanted = read_flags_and_replicas(request.flags, request.env, request.replicas)
    flags.pop("replica", None)
    request.check_command()
    reader = LiveReader()
    host = plan_host(flags, request.command, request.env, wanted, reader)
    prefixes = arm_prefixes(flags, request.own_arms, len(host.plans))
    if request.without_default:
        del prefixes[DEFAULT]
    for note in (*host.notes, *warnings_of(host.plans)):
        tell = progress.warn if note.level == "warning" else progress.say
        tell(f"{note.message} [{note.code}]")
    memory = FreeMemory.on(host.machine)
    need = MemoryNeed.of(read_job(subject, reader) for subject in host.subjects)
    _require_memory(memory, need, len(host.plans), len(prefixes) if request.takes_turns else 1)
    # --cpus narrows every arm, or the default would have more of the machine than the plan.
    confined = host.plans[0].allowed if "cpus" in flags else NO_CPUS
    builder = ArmBuilder(request, host.subjects[0].engine, host.machine, confined, logs)
    ports = _ports(request, len(prefixes), 1 + len(host.plans))
    command = with_ranks(request.command, flags)
    arms = [builder.build(name, prefixes[name], command, own) for name, own in zip(prefixes, ports, strict=True)]
    key = request.key_for(request.command, request.env)
    description = shlex.join(redact_command(request.command))
    return Target("local", description, arms, key, host_facts(host.machine, confined), memory)


def _require_memory(memory: FreeMemory, need: MemoryNeed, replicas: int, arms: int) -> None:
    """Refuse arms that cannot fit. One arm whose replicas size their own caches is only warned, and may yet start."""
    if shortage := memory.shortage(MemoryNeed(need.private, need.mapped)):
        raise LaunchError(
            f"the memory is too small for {plural(replicas, 'replica')}: {shortage}; "
            "lower --replicas, or give the servers a smaller cache"
        )
    if arms > 1 and (shortage := memory.shortage(MemoryNeed.together([need] * arms))):
        raise LaunchError(f"the memory is too small for {arms} arms at once: {shortage}; {ONE_AT_A_TIME}")


def _compose_target(request: BenchRequest, folder: str, logs: Path) -> Target:
    project = Project.read(Path(folder), request.env)
    machine = probe(LiveReader())
    key = request.key_for(project.command, project.env)
    arms = []
    for name, (port,) in zip((DEFAULT, PLANNED), _ports(request, arms=2, each=1), strict=True):
        document = project.for_arm(name, port)
        commands = commands_of(document)
        arm = ComposeArm(
            name,
            loopback(port),
            Supervisor(name, logs, request.env, request.secrets(list(commands.values()), project.env)),
            commands,
            health_paths=[request.health_path or project.health_path],
            start_timeout=request.start_timeout,
            cores=machine.cores,
            project=project,
            document=document,
            port=port,
        )
        arms.append(arm)
    return Target("compose", folder, arms, key, host_facts(machine, NO_CPUS), FreeMemory.on(machine))


def _ports(request: BenchRequest, arms: int, each: int) -> list[list[int]]:
    """Choose `each` ports for every arm. Arms that run one after another share those that the user named."""
    if request.port and not request.takes_turns:
        return [choose_ports(each, request.port)] * arms
    ports = choose_ports(arms * each, request.port)
    return [ports[start : start + each] for start in range(0, len(ports), each)]
