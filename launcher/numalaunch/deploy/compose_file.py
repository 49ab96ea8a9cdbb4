"""The Compose file: one service for each replica, and nginx."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import yaml

from ..model.cpuset import CpuSet
from ..replicas import nginx
from .bundle import ZIPAPP

SCHEMA = 1
MARK = "x-numalaunch"
COMPOSE = "compose.yaml"
CACHE_PATH = "/root/.cache/huggingface"
_ZIPAPP_PATH = f"/opt/numalaunch/{ZIPAPP}"
_LAUNCHER = ("python3", "-I", _ZIPAPP_PATH)
_ASK_HEALTH = (
    "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', int(sys.argv[1])); "
    "c.request('GET', sys.argv[2]); sys.exit(c.getresponse().status != 200)"
)

Document = dict[str, Any]
PlacementMode = Literal["planned", "static", "default"]
PLACEMENTS = get_args(PlacementMode)


@dataclass(frozen=True)
class Stack:
    """What all the replicas share. A variable without a value comes from Compose's own environment."""

    placement: PlacementMode
    image: str
    nginx_image: str
    publish: str
    server_port: int
    health_path: str
    shm_size: str
    cache: str | None
    volumes: Sequence[str]
    env: Mapping[str, str | None]


@dataclass(frozen=True)
class Replica:
    """`options` are the launcher's, and `variables` stand in for it where the image has no Python."""

    name: str
    command: Sequence[str]
    cpuset: CpuSet | None = None
    options: Sequence[str] | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    gpus: Sequence[str] = ()


def build(stack: Stack, replicas: Sequence[Replica]) -> Document:
    services = {replica.name: _replica(stack, replica) for replica in replicas}
    document: Document = {
        MARK: {"schema": SCHEMA, "placement": stack.placement, "health-path": _literal(stack.health_path)},
        "services": {**services, "nginx": _nginx(stack)},
    }
    sources = [volume.partition(":")[0] for volume in stack.volumes]
    volumes: Document = {source: {} for source in sources if not source.startswith("/")}
    if not stack.cache:
        volumes["models"] = {"name": "numalaunch-models"}
    return {**document, "volumes": volumes} if volumes else document


def _replica(stack: Stack, replica: Replica) -> Document:
    launched = replica.options is not None
    env = {**stack.env, **replica.variables}
    mounts: list[object] = [_mount(ZIPAPP, _ZIPAPP_PATH)] if launched else []
    service: Document = {
        MARK: {"role": "replica"} | ({"planned-variables": list(replica.variables)} if replica.variables else {}),
        "image": _literal(stack.image),
        **({"cpuset": str(replica.cpuset)} if replica.cpuset else {}),
        "entrypoint": _literals([*_LAUNCHER, *(replica.options or ()), "--"] if launched else []),
        "command": _literals(replica.command),
        "environment": {name: value and _literal(value) for name, value in env.items()},
        "volumes": [*mounts, *_literals([f"{stack.cache or 'models'}:{CACHE_PATH}", *stack.volumes])],
        "shm_size": stack.shm_size,
        "cap_add": ["SYS_NICE"],
        "healthcheck": {
            "test": _literals(_health_test(stack, has_python=launched)),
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
    if replica.gpus:
        devices = [{"driver": "nvidia", "device_ids": list(replica.gpus), "capabilities": ["gpu"]}]
        service["deploy"] = {"resources": {"reservations": {"devices": devices}}}
    return service


def _health_test(stack: Stack, has_python: bool) -> list[str]:
    """The command that asks a replica's health. Each way goes past any proxy that the image's environment names."""
    python = ["python3", "-I", "-S", "-c", _ASK_HEALTH, str(stack.server_port), stack.health_path]
    if has_python:
        return ["CMD", *python]
    url = shlex.quote(f"http://127.0.0.1:{stack.server_port}{stack.health_path}")
    python_line = f'python3 -I -S -c "{_ASK_HEALTH}" {shlex.join(python[-2:])}'
    return ["CMD-SHELL", f"export no_proxy=127.0.0.1; curl -fsS {url} || wget -qO- {url} || {python_line}"]


def _nginx(stack: Stack) -> Document:
    """nginx's service. It depends on no replica, or one that cannot start would keep the others from serving."""
    config, script, scratch = f"/etc/numalaunch/{nginx.CONFIG}", f"/etc/numalaunch/{nginx.SCRIPT}", "/tmp/numalaunch"
    return {
        "image": _literal(stack.nginx_image),
        "entrypoint": ["sh", script],
        "command": [config, scratch, _literal(stack.health_path)],
        "volumes": [_mount(nginx.CONFIG, config), _mount(nginx.SCRIPT, script)],
        "ports": [f"{stack.publish}:{nginx.CONTAINER_PORT}"],
        # Healthy once it has a replica, so that `up --wait` returns only when requests are served.
        "healthcheck": {
            "test": ["CMD", "grep", "-q", "max_fails", f"{scratch}/live.conf"],
            "interval": "5s",
            "start_period": "1h",
        },
        "restart": "unless-stopped",
    }


def _mount(name: str, target: str) -> Document:
    """A bind mount in the long form, since the short one makes a folder in place of a missing file."""
    return {"type": "bind", "source": f"./{name}", "target": target, "read_only": True}


def _literal(text: str) -> str:
    """Double each $, which Compose would expand."""
    return text.replace("$", "$$")


def _literals(words: Sequence[str]) -> list[str]:
    return [_literal(word) for word in words]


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
