"""What `compose` and `systemd-units` share: a command, its variables and its options become replicas of a host."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..engines.base import Engine
from ..model.errors import LaunchError
from ..model.machine import Device, Machine
from ..model.notes import Note
from ..model.options import Given, Options
from ..model.phrases import quoted
from ..model.redact import redact_command
from ..replicas.count import Count, automatic_count, read_flags_and_replicas
from ..replicas.shares import read_replicas, require_command, with_ranks
from ..resolve.planning import Job, job_for
from ..resolve.subject import Subject
from ..system.accelerators import find_devices
from ..system.probe import probe
from ..system.reader import Reader


@dataclass(frozen=True)
class Request:
    """The options that both commands take. `env` holds the values of --env."""

    command: Sequence[str]
    flags: Mapping[str, Given]
    replicas: Count | None
    env: Sequence[str]
    publish: str
    server_port: int | None
    health_path: str | None


@dataclass(frozen=True)
class Replicated:
    """A request after reading, with a subject for each replica. A variable without a value is to be passed on."""

    command: Sequence[str]
    flags: Mapping[str, Given]
    env: Mapping[str, str | None]
    subjects: Sequence[Subject]
    # The machine whose cores are given out, and the devices that can be granted.
    machine: Machine
    devices: Sequence[Device]
    health_path: str
    notes: Sequence[Note]

    @property
    def engine(self) -> Engine:
        return self.subjects[0].engine


@dataclass(frozen=True)
class Generated:
    """The files of a folder. Those that hold the user's values are `private`."""

    files: Mapping[str, bytes]
    private: Sequence[str]
    # A line about each replica's share.
    summary: Sequence[str]
    notes: Sequence[Note]


def replicate(
    request: Request,
    own_env: Mapping[str, str],
    reader: Reader,
    container_env: Mapping[str, str] | None = None,
    mounts: Mapping[str, str] | None = None,
) -> Replicated:
    """Read the replicas and their host. Of `own_env` only the launch options count: replicas do not inherit it.

    A container starts with `container_env`, and `mounts` has the host's path for each that is mounted in it.
    """
    require_command(request.command)
    require_utf8(request.command)
    require_utf8(request.env)
    flags, count = read_flags_and_replicas(request.flags, own_env, request.replicas)
    command = with_ranks(request.command, flags)
    env = _parse_env(request.env)
    replicas_env = dict(container_env or {})
    for name, value in env.items():
        replicas_env[name] = own_env.get(name, "") if value is None else value
    # An image brings its own engine, so none that is installed here counts.
    runs_here = reader.live and container_env is None

    def read(replicas: int) -> list[Subject]:
        return read_replicas(flags, command, replicas_env, replicas, runs_here, mounts)

    subjects = read(1 if count == "auto" else count)
    first = subjects[0]
    machine = _host(reader, first.options)
    devices = _devices_to_grant(reader, first.options)
    notes = []
    if count == "auto":
        count, reason = automatic_count(machine, pinned_job(first, devices), len(devices))
        subjects = read(count)
        notes.append(reason)
    health_path = request.health_path or first.engine.serving.health_path
    return Replicated(command, flags, env, subjects, machine, devices, health_path, notes)


def pinned_job(subject: Subject, devices: Sequence[Device]) -> Job:
    """Make a replica's job, pinned whatever the engine's variables say, since a cpuset is a replica's own."""
    options = subject.options
    device = "cpu" if options.device == "auto" else options.device
    job = job_for(subject._replace(options=options._replace(device=device)), devices)
    return job._replace(options=job.options._replace(pin="always", num_cpus=options.num_cpus))


def _host(reader: Reader, options: Options) -> Machine:
    """Return the machine without the limits on this process, which are not the replicas'."""
    return probe(reader, only=options.cpus)._replace(
        quota=None,
        core_count=None,
        memory_limit=None,
        visible_memory_limit=None,
        in_shared_pool=False,
    )


def _devices_to_grant(reader: Reader, options: Options) -> Sequence[Device]:
    """Return the accelerators that were asked for, in PCI order, which is how Docker numbers them."""
    if options.device in ("auto", "cpu"):
        return []
    return find_devices(reader, options, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})


def require_utf8(words: Sequence[str]) -> None:
    """Refuse words that the written files cannot hold."""
    for index, word in enumerate(words):
        if not all(map(_is_text, word)):
            shown = " ".join(redact_command(words)[max(0, index - 1) : index + 1])
            raise LaunchError(f"the end of {shown!r} is not UTF-8 text, as the written files must be; recode it")


def _is_text(character: str) -> bool:
    """Return whether a file may hold it. A stray byte arrives as a surrogate, and systemd refuses a noncharacter."""
    code = ord(character)
    is_surrogate = 0xD800 <= code < 0xE000
    is_noncharacter = 0xFDD0 <= code < 0xFDF0 or code & 0xFFFE == 0xFFFE
    return not is_surrogate and not is_noncharacter


def _parse_env(assignments: Sequence[str]) -> dict[str, str | None]:
    env: dict[str, str | None] = {}
    for number, assignment in enumerate(assignments, 1):
        name, equals, value = assignment.partition("=")
        if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
            start = re.sub(r"(?s)(\w{0,24}.?).*", r"\1", name, count=1)  # the rest may be a value
            raise LaunchError(
                f"{quoted(start)} from --env number {number} starts no variable's name; "
                "write NAME=VALUE, or NAME to pass it on"
            )
        if name.startswith("NUMALAUNCH_"):
            raise LaunchError(f"{name} from --env would change the plan behind its back; give it as an option")
        env[name] = value if equals else None
    return env
