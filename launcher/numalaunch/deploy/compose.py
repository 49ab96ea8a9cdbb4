"""Write a folder that `docker compose up` runs: replicas on disjoint cpusets, behind nginx."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from ..engines.base import Engine
from ..engines.registry import all_engines
from ..model.errors import LaunchError
from ..model.notes import Harm, Note, info, warning
from ..replicas import nginx
from ..replicas.secrets import holds_secret
from ..replicas.shares import fill, replica_name
from ..system.reader import Reader
from . import address
from .bundle import ZIPAPP, build_zipapp
from .compose_file import COMPOSE, MARK, SCHEMA, Document, dump, escaped, read_only_mount
from .cpusets import Division, Share, divide
from .replicated import Generated, Replicated, Request, replicate, require_utf8

PlacementMode = Literal["planned", "static", "default"]
PLACEMENTS = get_args(PlacementMode)
_HEADING = "# Written by `numalaunch compose`. Start it with `docker compose up`.\n"
_CACHE_PATH = "/root/.cache/huggingface"
_ZIPAPP_PATH = f"/opt/numalaunch/{ZIPAPP}"
_STANDALONE_PATH = "/numalaunch"
_SETS_A_POLICY = re.compile(r"\bnumactl\b|--numa[-_](bind|node)")
# The official images of llama.cpp, Ollama, Text Embeddings Inference, OpenVINO Model Server and LocalAI, but for the
# tags that have Python.
_WITHOUT_PYTHON = re.compile(
    r"(.*/)?(llama\.cpp|ollama|text-embeddings-inference|model_server|local-?ai)(?!:.*(full|ipex|hpu|-py))([:@][^/]*)?"
)
_ASK_HEALTH = (
    "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', int(sys.argv[1])); "
    "c.request('GET', sys.argv[2]); sys.exit(c.getresponse().status != 200)"
)


@dataclass(frozen=True)
class ComposeRequest(Request):
    image: str
    placement: PlacementMode
    volume: Sequence[str]
    cache: str | None
    shm_size: str
    nginx_image: str
    standalone: str | None = None

    @property
    def uses_zipapp(self) -> bool:
        return self.placement == "planned" and not self.standalone


class _Listening(NamedTuple):
    """What is added to a replica so that nginx reaches it."""

    arguments: Sequence[str] = ()
    variables: Mapping[str, str] = {}
    notes: Sequence[Note] = ()


class _Start(NamedTuple):
    """How a replica is brought onto its share: by the launcher, by the plan's variables, or not at all."""

    entrypoint: Sequence[str] = ()
    variables: Mapping[str, str] = {}


def compose_stack(request: ComposeRequest, own_env: Mapping[str, str], reader: Reader) -> Generated:
    """Make the files of the stack. Nothing is written yet."""
    require_utf8([*request.volume, request.cache or "", request.standalone or ""])
    container_env = {"HF_HOME": _CACHE_PATH, **_cache_variables(*all_engines())}
    replicated = replicate(request, own_env, reader, container_env, _host_paths(request))
    engine = replicated.engine
    port = request.server_port or address.port_of(engine)
    listening = _listening(engine, port)
    division = _division(request, replicated)

    env = {
        "HF_TOKEN": None,  # a variable without a value comes from Compose's own environment
        **_cache_variables(type(engine)),
        **replicated.env,
        **listening.variables,
        **division.variables,
    }
    health_test = _health_test(request, port, replicated.health_path)
    services = {}
    for index in range(len(replicated.subjects)):
        share = division.shares[index] if division.shares else None
        command = fill(_command(request, replicated, share, listening), index, port)
        service = _replica(request, share, command, env, health_test)
        if _may_set_memory_policy(request, replicated, share):
            service["cap_add"] = ["SYS_NICE"]
        services[replica_name(index)] = service

    document = _document(request, services, replicated.health_path)
    addresses = {name: f"{name}:{port}" for name in services}
    files = {COMPOSE: (_HEADING + dump(document)).encode()}
    files |= nginx.watched(addresses, engine, str(nginx.CONTAINER_PORT))
    if request.uses_zipapp:
        files[ZIPAPP] = build_zipapp()
    notes = [*listening.notes, *replicated.notes, *division.notes, *_caveats(request, division.shares)]
    return Generated(files, private=[COMPOSE], summary=division.summary, notes=notes)


def _host_paths(request: ComposeRequest) -> dict[str, str]:
    """Return the host's folder for each that is mounted, so that the plan finds the files that the replicas will."""
    paths = {}
    for volume in _volumes(request):
        source, target, *_ = volume.split(":")
        if source.startswith("/"):
            paths[target] = source
    return paths


def _division(request: ComposeRequest, replicated: Replicated) -> Division:
    if request.placement == "default":
        return Division()
    return divide(replicated, request.placement)


def _command(request: ComposeRequest, replicated: Replicated, share: Share | None, listening: _Listening) -> list[str]:
    if not share:
        return [*replicated.command, *listening.arguments]
    # With no launcher to edit the command, it is written as the launcher would have started it.
    words = share.plan.command if request.placement == "static" else replicated.command
    return [*words, *listening.arguments, *share.arguments]


def _volumes(request: ComposeRequest) -> list[str]:
    return [f"{request.cache or 'models'}:{_CACHE_PATH}", *request.volume]


def _cache_variables(*engines: type[Engine]) -> dict[str, str]:
    """Return the variables that put these engines' downloads into the shared cache."""
    variables = {}
    for engine in engines:
        for name, folder in engine.serving.cache_folders.items():
            variables[name] = f"{_CACHE_PATH}/{folder}"
    return variables


def _listening(engine: Engine, port: int) -> _Listening:
    """Return what lets nginx reach the server, which might otherwise listen on loopback or on another port."""
    host = address.given_host(engine)
    if host and address.is_loopback(host.text):
        raise LaunchError(
            f"{host} hides a replica from nginx, which is in another container; "
            "write 0.0.0.0. Only nginx's port is published"
        )
    if host or not engine.serving.listens_on_loopback:
        # An image may set another PORT, as Text Embeddings Inference's does.
        if engine.serving.port_variable == "PORT" and not engine.is_set("PORT"):
            return _Listening(variables={"PORT": str(port)})
        return _Listening()

    arguments, variables = address.listening_on(engine, "0.0.0.0", port, set_port=False)
    notes = []
    if arguments:
        notes.append(info("added-host", f"added {' '.join(arguments)}, so that nginx reaches {engine.name}"))
    elif not variables:
        notes.append(warning("unreachable", f"{engine.name} listens on loopback; make sure it listens on 0.0.0.0"))
    return _Listening(arguments, variables, notes)


def _may_set_memory_policy(request: ComposeRequest, replicated: Replicated, share: Share | None) -> bool:
    """Return whether the launcher in the container may set a memory policy, or the command sets one itself."""
    if share and request.placement == "planned":
        has_a_choice = len(replicated.machine.nodes) > 1 and replicated.subjects[0].options.mem_policy == "auto"
        if has_a_choice or share.plan.memory.policy != "none":
            return True
    return any(_SETS_A_POLICY.search(word) for word in request.command)


def _caveats(request: ComposeRequest, shares: Sequence[Share]) -> Iterator[Note]:
    yield from _missing_python(request)
    if holds_secret([*request.env, "--", *request.command]):
        yield warning("stored-secret", f"{COMPOSE} holds a secret; --env NAME passes one on without storing it")
    if any(share.needs_devices for share in shares):
        yield warning("grant-devices", "only NVIDIA GPUs are granted; add each replica's own under `devices:`")
    if request.placement == "static":
        if any(share.plan.memory.policy != "none" for share in shares):
            yield info("no-memory-policy", "without the launcher no memory policy is set")
        yield from (note for note in shares[0].plan.notes if note.harm is Harm.SAME_ALLOCATOR)


def _missing_python(request: ComposeRequest) -> Iterator[Note]:
    image = _WITHOUT_PYTHON.fullmatch(request.image)
    if request.standalone or not image:
        return
    lacks = f"the official {request.image} has no Python"
    remedy = "run scripts/build-standalone DIR, and add --standalone DIR"
    if request.placement == "planned":
        yield warning("no-python", f"{lacks} to run the launcher; {remedy}")
    elif image[2] == "ollama":
        yield warning("no-python", f"{lacks}, curl or wget for the health check; {remedy}")


def _document(request: ComposeRequest, replicas: Document, health_path: str) -> Document:
    document = {
        MARK: {"schema": SCHEMA, "placement": request.placement, "health-path": escaped(health_path)},
        "services": {**replicas, "nginx": _nginx(request, health_path)},
    }
    sources = [volume.partition(":")[0] for volume in request.volume]
    volumes: Document = {source: {} for source in sources if not source.startswith("/")}
    if not request.cache:
        volumes["models"] = {"name": "numalaunch-models"}
    if volumes:
        document["volumes"] = volumes
    return document


def _replica(
    request: ComposeRequest, share: Share | None, command: list[str], env: Mapping[str, str | None], test: list[str]
) -> Document:
    """Make a replica's service."""
    start = _start(request, share)
    mark: Document = {"role": "replica"}
    if start.variables:
        mark["planned-variables"] = list(start.variables)
    service: Document = {MARK: mark, "image": escaped(request.image)}
    if share:
        service["cpuset"] = str(share.cpuset)
    variables = {**env, **start.variables}
    service |= {
        "entrypoint": [*map(escaped, start.entrypoint)],
        "command": [*map(escaped, command)],
        "environment": {name: value and escaped(value) for name, value in variables.items()},
        "volumes": [*_launcher_mounts(request), *map(escaped, _volumes(request))],
        "shm_size": request.shm_size,
        "healthcheck": {
            "test": [*map(escaped, test)],
            "interval": "5s",
            "timeout": "30s",
            "retries": 6,
            "start_period": "1h",
        },
        # PID 1 loses a SIGTERM that it has no handler for. Not every image's env can hold one back.
        "init": True,
        "restart": "unless-stopped",
        "stop_grace_period": "30s",
    }
    if share and share.gpus:
        devices = [{"driver": "nvidia", "device_ids": list(share.gpus), "capabilities": ["gpu"]}]
        service["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    return service


def _start(request: ComposeRequest, share: Share | None) -> _Start:
    if not share:
        return _Start()
    if request.uses_zipapp:
        return _Start(entrypoint=["python3", "-I", _ZIPAPP_PATH, *share.options, "--"])
    if request.placement == "planned":
        return _Start(entrypoint=[f"{_STANDALONE_PATH}/numalaunch", *share.options, "--"])
    if share.plan.files:
        raise LaunchError("this plan needs a file that the launcher writes at start; leave out --placement static")
    return _Start(variables={name: value for name, value in share.plan.env.items() if value is not None})


def _launcher_mounts(request: ComposeRequest) -> list[Document]:
    """Return the launcher's mount. The standalone one is there under every placement, since it also checks health."""
    if request.standalone:
        return [read_only_mount(escaped(request.standalone), _STANDALONE_PATH)]
    if request.uses_zipapp:
        return [read_only_mount(ZIPAPP, _ZIPAPP_PATH)]
    return []


def _health_test(request: ComposeRequest, port: int, path: str) -> list[str]:
    """Return the command that asks a replica's health. Each way goes past any proxy that the image's variables name."""
    url = f"http://127.0.0.1:{port}{path}"
    if request.standalone:
        return ["CMD", f"{_STANDALONE_PATH}/numalaunch", "--from-hook", "health", url]
    if request.uses_zipapp:
        return ["CMD", "python3", "-I", "-S", "-c", _ASK_HEALTH, str(port), path]
    attempts = [
        f"curl -fsS {shlex.quote(url)}",
        f"wget -qO- {shlex.quote(url)}",
        f'python3 -I -S -c "{_ASK_HEALTH}" {port} {shlex.quote(path)}',
    ]
    return ["CMD-SHELL", f"export no_proxy=127.0.0.1; {' || '.join(attempts)}"]


def _nginx(request: ComposeRequest, health_path: str) -> Document:
    """Make nginx's service. It depends on no replica, or one that cannot start would keep the others from serving."""
    config = f"/etc/numalaunch/{nginx.CONFIG}"
    script = f"/etc/numalaunch/{nginx.SCRIPT}"
    scratch = "/tmp/numalaunch"
    return {
        "image": escaped(request.nginx_image),
        "entrypoint": ["sh", script],
        "command": [config, scratch, escaped(health_path)],
        "volumes": [read_only_mount(nginx.CONFIG, config), read_only_mount(nginx.SCRIPT, script)],
        "ports": [f"{request.publish}:{nginx.CONTAINER_PORT}"],
        # Healthy once it has a replica, so that `up --wait` returns only when requests are served.
        "healthcheck": {
            "test": ["CMD", "grep", "-q", "max_fails", f"{scratch}/live.conf"],
            "interval": "5s",
            "start_period": "1h",
        },
        "restart": "unless-stopped",
    }
