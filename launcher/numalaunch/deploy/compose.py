"""Write a folder that `docker compose up` runs: replicas on disjoint cpusets, behind nginx."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..engines.base import Engine
from ..engines.registry import all_engines
from ..model.errors import LaunchError
from ..model.plan import Note, info, warning
from ..model.redact import Redactor
from ..replicas import nginx
from ..replicas.shares import fill, replica_name
from ..system.reader import Reader
from . import address, compose_file
from .bundle import ZIPAPP, build_zipapp
from .compose_file import CACHE_PATH, COMPOSE, PlacementMode, Replica, Stack
from .cpusets import Division, Share, divide
from .replicated import Container, Generated, Request, replicate, require_utf8


@dataclass(frozen=True)
class ComposeRequest(Request):
    image: str
    placement: PlacementMode
    volume: Sequence[str]
    cache: str | None
    shm_size: str
    nginx_image: str


def compose_stack(request: ComposeRequest, own_env: Mapping[str, str], reader: Reader) -> Generated:
    """The files of the stack. Nothing is written yet."""
    require_utf8([*request.volume, request.cache or ""])
    replicated = replicate(request, own_env, reader, _container(request))
    engine = replicated.engine
    server_port = request.server_port or address.port_of(engine)
    added, engine_env, notes = _reachable(engine, server_port)
    division = Division()
    if request.placement != "default":
        division = divide(replicated.flags, replicated.subjects, replicated.host, request.placement == "static")
    shares, replicas = division.shares, []
    for index in range(len(replicated.subjects)):
        if not shares:
            replicas.append(Replica(replica_name(index), fill([*replicated.command, *added], index, server_port)))
            continue
        share = shares[index]
        words = share.inner.command if request.placement == "static" else replicated.command
        command = fill([*words, *added, *share.arguments], index, server_port)
        replicas.append(_replica(request.placement, share, command))
    stack = Stack(
        placement=request.placement,
        image=request.image,
        nginx_image=request.nginx_image,
        publish=request.publish,
        server_port=server_port,
        health_path=replicated.health_path,
        shm_size=request.shm_size,
        cache=request.cache,
        volumes=request.volume,
        env={
            "HF_TOKEN": None,
            **_cache_variables(engine.cache_folders),
            **replicated.env,
            **engine_env,
            **division.variables,
        },
    )
    notes += [*replicated.notes, *division.notes, *_caveats(request, shares)]
    return Generated(_files(stack, replicas, engine), [COMPOSE], shares, notes)


def _container(request: ComposeRequest) -> Container:
    """A replica's variables and mounts, so that the plan finds weights and config files where the replicas will."""
    volumes = [volume.split(":")[:2] for volume in (f"{request.cache or ''}:{CACHE_PATH}", *request.volume)]
    folders = {name: folder for engine in all_engines() for name, folder in engine.cache_folders.items()}
    return Container(
        {"HF_HOME": CACHE_PATH, **_cache_variables(folders)},
        {target: source for source, target in volumes if source.startswith("/")},
    )


def _cache_variables(folders: Mapping[str, str]) -> dict[str, str]:
    return {name: f"{CACHE_PATH}/{folder}" for name, folder in folders.items()}


def _reachable(engine: Engine, port: int) -> tuple[list[str], dict[str, str], list[Note]]:
    """The arguments and variables that let nginx reach a server which would listen on loopback."""
    host = address.given_host(engine)
    if host and address.is_loopback(host):
        raise LaunchError(
            f"{host} hides a replica from nginx, which is in another container; "
            "write 0.0.0.0. Only nginx's port is published"
        )
    if host or not engine.listens_on_loopback:
        return [], {}, []
    words, env = address.listening_on(engine, "0.0.0.0", port, set_port=False)
    if words:
        return words, env, [info("added-host", f"added {' '.join(words)}, so that nginx reaches {engine.name}")]
    if env:
        return words, env, []
    return [], {}, [warning("unreachable", f"{engine.name} listens on loopback; make sure it listens on 0.0.0.0")]


def _replica(placement: PlacementMode, share: Share, command: Sequence[str]) -> Replica:
    inner = share.inner
    if placement == "planned":
        return Replica(share.name, command, share.cpuset, share.options, gpus=share.gpus)
    if inner.files:
        raise LaunchError("this plan needs a file that the launcher writes at start; leave out --placement static")
    variables = {name: value for name, value in inner.env.items() if value is not None}
    return Replica(share.name, command, share.cpuset, variables=variables, gpus=share.gpus)


def _caveats(request: ComposeRequest, shares: Sequence[Share]) -> list[Note]:
    notes, redactor = [], Redactor()
    redactor.command([*request.env, "--", *request.command])
    if redactor.secrets:
        message = f"{COMPOSE} holds a secret; --env NAME passes one on without storing it"
        notes.append(warning("stored-secret", message))
    if any(share.needs_devices for share in shares):
        notes.append(warning("grant-devices", "only NVIDIA GPUs are granted; add each replica's own under `devices:`"))
    if request.placement == "static" and any(share.inner.memory.policy != "none" for share in shares):
        notes.append(info("no-memory-policy", "without the launcher no memory policy is set"))
    return notes


def _files(stack: Stack, replicas: Sequence[Replica], engine: Engine) -> dict[str, bytes]:
    addresses = {replica.name: f"{replica.name}:{stack.server_port}" for replica in replicas}
    heading = "# Written by `numalaunch compose`. Start it with `docker compose up`.\n"
    return {
        COMPOSE: (heading + compose_file.dump(compose_file.build(stack, replicas))).encode(),
        **nginx.watched(addresses, engine.keeps_connections, str(nginx.CONTAINER_PORT)),
        **({ZIPAPP: build_zipapp()} if stack.placement == "planned" else {}),
    }
