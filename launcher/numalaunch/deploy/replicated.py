"""What `compose` and `systemd-units` share: a command, its variables and its options become replicas of a host."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..engines.base import Engine
from ..model.errors import LaunchError
from ..model.options import Given
from ..model.phrases import quoted
from ..model.plan import Note
from ..model.redact import redact_command
from ..replicas.count import read_flags_and_replicas
from ..replicas.folder import require_absent, write_files
from ..replicas.shares import read_replicas, require_command, with_ranks
from ..resolve.resolution import Subject
from ..system.reader import Reader
from .cpusets import Host, Share


@dataclass(frozen=True)
class Request:
    """The options that both commands take. `env` holds the values of --env."""

    command: Sequence[str]
    flags: Mapping[str, Given]
    replicas: int | str | None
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
    host: Host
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
    shares: Sequence[Share]
    notes: Sequence[Note]

    def write(self, folder: Path, force: bool) -> None:
        if not force:
            require_absent(folder, self.files)
        write_files(folder, self.files, self.private)


@dataclass(frozen=True)
class Container:
    """The variables that a container starts with, and the host's path for each that is mounted in it."""

    env: Mapping[str, str]
    mounts: Mapping[str, str]


def replicate(
    request: Request, own_env: Mapping[str, str], reader: Reader, container: Container | None = None
) -> Replicated:
    """Read the replicas and their host. Of `own_env` only the launch options count: replicas do not inherit it."""
    require_command(request.command)
    require_utf8(request.command)
    require_utf8(request.env)
    flags, count = read_flags_and_replicas(request.flags, own_env, request.replicas)
    command, env = with_ranks(request.command, flags), _parse_env(request.env)
    seen = {name: own_env.get(name, "") if value is None else value for name, value in env.items()}
    # An image brings its own engine, so none that is installed here counts.
    live, mounts = (False, container.mounts) if container else (reader.live, {})
    seen = {**(container.env if container else {}), **seen}
    subjects = read_replicas(flags, command, seen, 1 if isinstance(count, str) else count, live, mounts)
    host, notes = Host.read(reader, subjects[0].options), []
    if isinstance(count, str):
        count, reason = host.automatic_count(subjects[0])
        subjects, notes = read_replicas(flags, command, seen, count, live, mounts), [reason]
    return Replicated(command, flags, env, subjects, host, request.health_path or subjects[0].engine.health_path, notes)


def require_utf8(words: Sequence[str]) -> None:
    """Refuse words that the written files cannot hold."""
    for index, word in enumerate(words):
        if not all(map(_is_text, word)):
            shown = " ".join(redact_command(words)[max(0, index - 1) : index + 1])
            raise LaunchError(f"the end of {shown!r} is not UTF-8 text, as the written files must be; recode it")


def _is_text(character: str) -> bool:
    """A stray byte arrives as a surrogate. systemd also counts Unicode's noncharacters as invalid."""
    code = ord(character)
    return not (0xD800 <= code < 0xE000 or 0xFDD0 <= code < 0xFDF0 or code & 0xFFFE == 0xFFFE)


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
