"""Write a folder that `docker compose up` runs: replicas on disjoint cpusets, behind nginx."""

import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import yaml

from ..engines.base import Engine
from ..engines.registry import all_engines
from ..model.errors import LaunchError
from ..model.plan import Harm, Note, info, warning
from ..replicas import nginx
from ..replicas.secrets import holds_secret
from ..replicas.shares import fill, replica_name
from ..system.reader import Reader
from . import address
from .bundle import ZIPAPP, build_zipapp
from .cpusets import Division, Share, divide
from .replicated import Generated, Replicated, Request, replicate, require_utf8

SCHEMA = 1
MARK = "x-numalaunch"
COMPOSE = "compose.yaml"
Document = dict[str, Any]
PlacementMode = Literal["planned", "static", "default"]
PLACEMENTS = get_args(PlacementMode)
_HEADING = "# Written by `numalaunch compose`. Start it with `docker compose up`.\n"
_CACHE_PATH = "/root/.cache/huggingface"
_ZIPAPP_PATH = f"/opt/numalaunch/{ZIPAPP}"
_STANDALONE_PATH = "/numalaunch"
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


def compose_stack(request: ComposeRequest, own_env: Mapping[str, str], reader: Reader) -> Generated:
    """Make the files of the stack. Nothing is written yet."""
    require_utf8([*request.volume, request.cache or "", request.standalone or ""])
    # The plan must find weights and config files where the replicas will.
    volumes = [volume.split(":")[:2] for volume in _volumes(request)]
    mounts = {target: source for source, target in volumes if source.startswith("/")}
    container_env = {"HF_HOME": _CACHE_PATH, **_cache_variables(*all_engines())}
    replicated = replicate(request, own_env, reader, container_env, mounts)
    engine, health_path = replicated.engine, replicated.health_path
    port = request.server_port or address.port_of(engine)
    added, engine_env, notes = _reachable(engine, port)
    is_static = request.placement == "static"
    division = Division() if request.placement == "default" else divide(replicated, is_static)
    # A variable without a value comes from Compose's own environment.
    env = {"HF_TOKEN": None, **_cache_variables(type(engine)), **replicated.env, **engine_env, **division.variables}
    health_test = _health_test(request, port, health_path)
    services = {}
    for index in range(len(replicated.subjects)):
        share = division.shares[index] if division.shares else None
        words = share.plan.command if share and is_static else replicated.command
        command = fill([*words, *added, *(share.arguments if share else ())], index, port)
        services[replica_name(index)] = _replica(request, share, command, env, health_test)
        if _may_set_memory_policy(request, replicated, share):
            services[replica_name(index)]["cap_add"] = ["SYS_NICE"]
    addresses = {name: f"{name}:{port}" for name in services}
    files = {
        COMPOSE: (_HEADING + dump(_document(request, services, health_path))).encode(),
        **nginx.watched(addresses, engine, str(nginx.CONTAINER_PORT)),
    }
    if request.placement == "planned" and not request.standalone:
        files[ZIPAPP] = build_zipapp()
    notes += [*replicated.notes, *division.notes, *_caveats(request, division.shares)]
    return Generated(files, [COMPOSE], [*map(str, division.shares)], notes)


def _volumes(request: ComposeRequest) -> list[str]:
    return [f"{request.cache or 'models'}:{_CACHE_PATH}", *request.volume]


def _cache_variables(*engines: type[Engine]) -> dict[str, str]:
    return {
        name: f"{_CACHE_PATH}/{folder}" for engine in engines for name, folder in engine.serving.cache_folders.items()
    }


def _reachable(engine: Engine, port: int) -> tuple[list[str], dict[str, str], list[Note]]:
    """The arguments and variables that let nginx reach a server which would listen on loopback."""
    host = address.given_host(engine)
    if host and address.is_loopback(host.text):
        raise LaunchError(
            f"{host} hides a replica from nginx, which is in another container; "
            "write 0.0.0.0. Only nginx's port is published"
        )
    if (
        host or not engine.serving.listens_on_loopback
    ):  # an image may set another PORT, as Text Embeddings Inference's does
        return (
            [],
            {"PORT": str(port)} if engine.serving.port_variable == "PORT" and not engine.is_set("PORT") else {},
            [],
        )
    words, env = address.listening_on(engine, "0.0.0.0", port, set_port=False)
    if words:
        return words, env, [info("added-host", f"added {' '.join(words)}, so that nginx reaches {engine.name}")]
    if env:
        return words, env, []
    return [], {}, [warning("unreachable", f"{engine.name} listens on loopback; make sure it listens on 0.0.0.0")]


def _may_set_memory_policy(request: ComposeRequest, replicated: Replicated, share: Share | None) -> bool:
    """Whether the launcher may set one, when it plans again in the container, or the command asks for one itself."""
    if share and request.placement == "planned":
        has_a_choice = len(replicated.machine.nodes) > 1 and replicated.subjects[0].options.mem_policy == "auto"
        if has_a_choice or share.plan.memory.policy != "none":
            return True
    return any(re.search(r"\bnumactl\b|--numa[-_](bind|node)", word) for word in request.command)


def _caveats(request: ComposeRequest, shares: Sequence[Share]) -> Iterator[Note]:
    if not request.standalone and (image := _WITHOUT_PYTHON.fullmatch(request.image)):
        lacks, remedy = (
            f"the official {request.image} has no Python",
            "run scripts/build-standalone DIR, and add --standalone DIR",
        )
        if request.placement == "planned":
            yield warning("no-python", f"{lacks} to run the launcher; {remedy}")
        elif image[2] == "ollama":
            yield warning("no-python", f"{lacks}, curl or wget for the health check; {remedy}")
    if holds_secret([*request.env, "--", *request.command]):
        yield warning("stored-secret", f"{COMPOSE} holds a secret; --env NAME passes one on without storing it")
    if any(share.needs_devices for share in shares):
        yield warning("grant-devices", "only NVIDIA GPUs are granted; add each replica's own under `devices:`")
    if request.placement == "static" and any(share.plan.memory.policy != "none" for share in shares):
        yield info("no-memory-policy", "without the launcher no memory policy is set")
    if request.placement == "static":
        yield from (note for note in shares[0].plan.notes if note.harm is Harm.SAME_ALLOCATOR)


def _document(request: ComposeRequest, replicas: Document, health_path: str) -> Document:
    document = {
        MARK: {"schema": SCHEMA, "placement": request.placement, "health-path": _escaped(health_path)},
        "services": {**replicas, "nginx": _nginx(request, health_path)},
    }
    sources = [volume.partition(":")[0] for volume in request.volume]
    volumes: Document = {source: {} for source in sources if not source.startswith("/")}
    if not request.cache:
        volumes["models"] = {"name": "numalaunch-models"}
    return {**document, "volumes": volumes} if volumes else document


def _replica(
    request: ComposeRequest, share: Share | None, command: list[str], env: Mapping[str, str | None], test: list[str]
) -> Document:
    """Make a replica's service. It gets the launcher, or under `static` the variables that the launcher would set."""
    entrypoint, mounts, variables = [], [], {}
    if request.standalone:
        mounts = [_mount(_escaped(request.standalone), _STANDALONE_PATH)]
    if share and request.placement == "planned":
        launcher = [f"{_STANDALONE_PATH}/numalaunch"] if request.standalone else ["python3", "-I", _ZIPAPP_PATH]
        entrypoint, mounts = [*launcher, *share.options, "--"], mounts or [_mount(ZIPAPP, _ZIPAPP_PATH)]
    elif share:
        if share.plan.files:
            raise LaunchError("this plan needs a file that the launcher writes at start; leave out --placement static")
        variables = {name: value for name, value in share.plan.env.items() if value is not None}
    service: Document = {
        MARK: {"role": "replica", "planned-variables": list(variables)} if variables else {"role": "replica"},
        "image": _escaped(request.image),
        **({"cpuset": str(share.cpuset)} if share else {}),
        "entrypoint": [*map(_escaped, entrypoint)],
        "command": [*map(_escaped, command)],
        "environment": {name: value and _escaped(value) for name, value in {**env, **variables}.items()},
        "volumes": [*mounts, *map(_escaped, _volumes(request))],
        "shm_size": request.shm_size,
        "healthcheck": {
            "test": [*map(_escaped, test)],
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


def _health_test(request: ComposeRequest, port: int, path: str) -> list[str]:
    """The command that asks a replica's health. Each way goes past any proxy that the image's environment names."""
    python = ["python3", "-I", "-S", "-c", _ASK_HEALTH, str(port), path]
    url = f"http://127.0.0.1:{port}{path}"
    if request.standalone:
        return ["CMD", f"{_STANDALONE_PATH}/numalaunch", "--from-hook", "health", url]
    if request.placement == "planned":
        return ["CMD", *python]
    url = shlex.quote(url)
    python_line = f'python3 -I -S -c "{_ASK_HEALTH}" {shlex.join(python[-2:])}'
    return ["CMD-SHELL", f"export no_proxy=127.0.0.1; curl -fsS {url} || wget -qO- {url} || {python_line}"]


def _nginx(request: ComposeRequest, health_path: str) -> Document:
    """nginx's service. It depends on no replica, or one that cannot start would keep the others from serving."""
    config, script, scratch = f"/etc/numalaunch/{nginx.CONFIG}", f"/etc/numalaunch/{nginx.SCRIPT}", "/tmp/numalaunch"
    return {
        "image": _escaped(request.nginx_image),
        "entrypoint": ["sh", script],
        "command": [config, scratch, _escaped(health_path)],
        "volumes": [_mount(nginx.CONFIG, config), _mount(nginx.SCRIPT, script)],
        "ports": [f"{request.publish}:{nginx.CONTAINER_PORT}"],
        # Healthy once it has a replica, so that `up --wait` returns only when requests are served.
        "healthcheck": {
            "test": ["CMD", "grep", "-q", "max_fails", f"{scratch}/live.conf"],
            "interval": "5s",
            "start_period": "1h",
        },
        "restart": "unless-stopped",
    }


def _mount(source: str, target: str) -> Document:
    """A bind mount in the long form, since the short one makes a folder in place of a missing file."""
    return {"type": "bind", "source": os.path.join(".", source), "target": target, "read_only": True}


def _escaped(text: str) -> str:
    """Double each $, which Compose would expand."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Quotes every string value, since Compose and PyYAML disagree on which bare words are numbers."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        node = super().represent_sequence(tag, sequence)
        node.flow_style = all(isinstance(item, str) for item in sequence) and len(repr(sequence)) < 100
        for item in node.value:
            _quote(item)
        return node

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        node = super().represent_mapping(tag, mapping)
        for _, value in node.value:
            _quote(value)
        return node

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _quote(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and node.tag.endswith(":str"):
        node.style = '"'


def dump(document: Document) -> str:
    return str(yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=math.inf, default_flow_style=False))
