"""Write a folder that `docker compose up` runs: replicas on disjoint cpusets, behind nginx."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..engines.base import Engine
from ..model.errors import LaunchError
from ..model.options import Given
from ..model.phrases import quoted
from ..model.plan import Note, info, warning
from ..model.redact import redact_command
from ..replicas import nginx
from ..replicas.count import read_flags_and_replicas
from ..replicas.folder import require_absent, write_files
from ..replicas.secrets import flag_value
from ..replicas.shares import fill, read_replicas, replica_name, require_command, warnings_of
from ..replicas.values import port
from ..system.reader import Reader
from . import compose_file
from .bundle import build_zipapp
from .compose_file import CACHE_PATH, COMPOSE, NGINX_CONFIG, NGINX_SCRIPT, ZIPAPP, Replica, Stack
from .cpusets import Host, Share, divide

PLACEMENTS = ("planned", "static", "default")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[?::1\]?")


@dataclass(frozen=True)
class ComposeRequest:
    command: Sequence[str]
    flags: Mapping[str, Given]
    replicas: int | str | None
    image: str
    placement: str
    publish: str
    server_port: int | None
    health_path: str
    env: Sequence[str]
    volume: Sequence[str]
    cache: str | None
    shm_size: str
    nginx_image: str


@dataclass(frozen=True)
class Composed:
    files: Mapping[str, bytes]
    shares: Sequence[Share]
    notes: Sequence[Note]
    has_secret: bool

    def write(self, folder: Path, force: bool) -> None:
        if not force:
            require_absent(folder, self.files)
        write_files(folder, self.files, private=[COMPOSE] if self.has_secret else [])


def compose(request: ComposeRequest, own_env: Mapping[str, str], reader: Reader) -> Composed:
    """Of `own_env` only the launch options count: the containers will have none of its other variables."""
    require_command(request.command)
    _require_utf8([*request.command, *request.env, *request.volume, request.cache or ""])
    flags, count = read_flags_and_replicas(request.flags, own_env, request.replicas)
    env = _parse_env(request.env)
    seen = {name: own_env.get(name, "") if value is None else value for name, value in env.items()}
    # The image brings its own engine, so none that is installed here counts.
    subjects = read_replicas(flags, request.command, seen, 1 if isinstance(count, str) else count, live=False)
    host, counted = Host.read(reader, subjects[0].options), []
    if isinstance(count, str):
        count, reason = host.automatic_count(subjects[0])
        subjects, counted = read_replicas(flags, request.command, seen, count, live=False), [reason]
    engine = subjects[0].engine
    server_port = request.server_port or _port_of(request.command, seen, engine)
    added, engine_env, notes = _reachable(request.command, seen, engine)
    engine_env |= {name: f"{CACHE_PATH}/{folder}" for name, folder in engine.cache_folders.items()}
    shares, needed = ([], {}) if request.placement == "default" else divide(flags, subjects, host)
    for name, value in needed.items():
        notes.append(warning("cache-size", f"set {name}={value}, since the ranks share memory; --env changes that"))
    replicas = []
    for index in range(count):
        words = shares[index].inner.command if request.placement == "static" else request.command
        command = fill([*words, *added], index, server_port)
        replicas.append(
            _replica(request.placement, shares[index], command) if shares else Replica(replica_name(index), command)
        )
    stack = _stack(request, server_port, {"HF_TOKEN": None, **engine_env, **env, **needed})
    has_secret = any(redact_command(words) != list(words) for words in (request.command, request.env))
    notes += [*counted, *warnings_of(share.outer for share in shares), *_caveats(request, shares, has_secret)]
    return Composed(_files(stack, replicas, engine), shares, notes, has_secret)


def _require_utf8(words: Sequence[str]) -> None:
    for shown, word in zip(redact_command(words), words, strict=True):
        try:
            word.encode()
        except UnicodeEncodeError:
            raise LaunchError(
                f"the argument {quoted(shown)} is not UTF-8, as a Compose file must be; recode it"
            ) from None


def _parse_env(assignments: Sequence[str]) -> dict[str, str | None]:
    env: dict[str, str | None] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
            raise LaunchError(
                f"{quoted(name)} from --env is no variable's name; write NAME=VALUE, or NAME to pass it on"
            )
        if name.startswith("NUMALAUNCH_"):
            raise LaunchError(f"{name} from --env would change the plan behind its back; give the option to compose")
        env[name] = value if equals else None
    return env


def _words_of(command: Sequence[str]) -> list[str]:
    """The command's words, with those of a `sh -c` script among them."""
    if len(command) > 2 and re.fullmatch(r"(.*/)?(ba|da|z|a)?sh", command[0]) and command[1].endswith("c"):
        try:
            return shlex.split(command[2])
        except ValueError:
            pass
    return list(command)


def _setting(command: Sequence[str], flag: str, env: Mapping[str, str], variable: str) -> Given | None:
    if (text := flag_value(_words_of(command), flag)) is not None:
        return Given(text, f"the command's {flag}") if text else None
    return Given(env[variable], variable) if env.get(variable) else None


def _port_of(command: Sequence[str], env: Mapping[str, str], engine: Engine) -> int:
    given = _setting(command, "--port", env, engine.port_variable)
    if given is None or given.text == "{port}":
        return engine.port
    try:
        return port(given.text)
    except ValueError:
        raise LaunchError(f"{given} is no port; name the server's port with --server-port") from None


def _reachable(
    command: Sequence[str], env: Mapping[str, str], engine: Engine
) -> tuple[list[str], dict[str, str], list[Note]]:
    """The arguments and variables that let nginx reach a server which would listen on loopback."""
    host = _setting(command, "--host", env, engine.host_variable)
    if host and _LOOPBACK.fullmatch(host.text):
        raise LaunchError(
            f"{host} hides a replica from nginx, which is in another container; "
            "write 0.0.0.0. Only nginx's port is published"
        )
    if host or not engine.listens_on_loopback:
        return [], {}, []
    if engine.host_variable:
        return [], {engine.host_variable: "0.0.0.0"}, []
    if _words_of(command) != list(command):
        return [], {}, [warning("unreachable", f"{engine.name} listens on loopback; make sure it gets --host 0.0.0.0")]
    return ["--host", "0.0.0.0"], {}, [info("added-host", f"added --host 0.0.0.0, so that nginx reaches {engine.name}")]


def _replica(placement: str, share: Share, command: Sequence[str]) -> Replica:
    inner = share.inner
    if placement == "planned":
        return Replica(share.name, command, share.cpuset, share.options, gpus=share.gpus)
    if inner.files:
        raise LaunchError("this plan needs a file that the launcher writes at start; leave out --placement static")
    variables = {name: value for name, value in inner.env.items() if value is not None}
    return Replica(share.name, command, share.cpuset, variables=variables, gpus=share.gpus)


def _stack(request: ComposeRequest, server_port: int, env: Mapping[str, str | None]) -> Stack:
    return Stack(
        placement=request.placement,
        image=request.image,
        nginx_image=request.nginx_image,
        publish=request.publish,
        server_port=server_port,
        health_path=request.health_path,
        shm_size=request.shm_size,
        cache=request.cache,
        volumes=request.volume,
        env=env,
    )


def _caveats(request: ComposeRequest, shares: Sequence[Share], has_secret: bool) -> list[Note]:
    notes = list({note.message: note for share in shares for note in share.notes}.values())
    if has_secret:
        message = f"{COMPOSE} holds a secret, so only you may read it; --env NAME passes one on without storing it"
        notes.append(warning("stored-secret", message))
    if request.placement == "static" and any(share.inner.memory.policy != "none" for share in shares):
        notes.append(info("no-memory-policy", "without the launcher no memory policy is set"))
    return notes


def _files(stack: Stack, replicas: Sequence[Replica], engine: Engine) -> dict[str, bytes]:
    addresses = {replica.name: f"{replica.name}:{stack.server_port}" for replica in replicas}
    heading = "# Written by `numalaunch compose`. Start it with `docker compose up`.\n"
    return {
        COMPOSE: (heading + compose_file.dump(compose_file.build(stack, replicas))).encode(),
        NGINX_CONFIG: nginx.for_containers(addresses, engine.keeps_connections).encode(),
        NGINX_SCRIPT: nginx.START_SCRIPT.encode(),
        **({ZIPAPP: build_zipapp()} if stack.placement == "planned" else {}),
    }
