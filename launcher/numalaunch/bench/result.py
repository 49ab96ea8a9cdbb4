"""The stored result of a bench run. Times are seconds, and rates are output tokens a second."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypedDict, cast

from ..model.errors import LaunchError
from ..model.phrases import quoted

SCHEMA = 1
KIND = "numalaunch-bench"
DEFAULT, PLANNED = "default", "planned"


class Percentiles(TypedDict):
    p50: float
    p99: float


class RoundFigures(TypedDict):
    tokens_per_second: float
    tokens: int
    seconds: float
    failures: int


class _Served(TypedDict):
    tokens_per_second: float
    tokens: int
    requests: int
    failures: int
    time_to_first_token: Percentiles | None
    time_between_tokens: Percentiles | None


class ReplicaFigures(_Served):
    name: str
    slow: bool


class Figures(_Served):
    prompt_tokens: int
    errors: dict[str, int]
    spread: float | None
    replicas: list[ReplicaFigures]
    rounds: list[RoundFigures]


class StoredFinding(TypedDict):
    code: str
    level: str
    message: str
    remedy: str
    replicas: list[str]


class Inspection(TypedDict):
    """`findings` is None when `check` did not look, and `not_checked` then says why."""

    findings: list[StoredFinding] | None
    not_checked: str | None
    plans: dict[str, Any]


class ReplicaCpus(TypedDict):
    """Where any thread may run, and the CPUs of the threads that are held to one core."""

    allowed: str
    pinned: str


class ArmResult(Figures, Inspection):
    """A result of the first release lacks `cpus` and `load_cpus`, and its host `topology`."""

    cpus: dict[str, ReplicaCpus]
    load_cpus: str
    name: str
    model: str | None
    commands: dict[str, list[str]]


class Comparison(TypedDict):
    arm: str
    baseline: str
    ratio: float
    interval: list[float] | None
    within_noise: bool | None


class HostFacts(TypedDict):
    cpu: str
    cpus: str
    cores: int
    nodes: int
    quota: float | None
    kernel: str
    topology: list[dict[str, Any]]


class Result(TypedDict):
    schema: int
    kind: str
    version: str
    started: str
    status: str
    error: str | None
    ratio: float | None
    mode: str
    target: str
    host: HostFacts | None
    load: dict[str, Any]
    comparisons: list[Comparison]
    arms: list[ArmResult]


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def dumps(result: Mapping[str, object]) -> str:
    return json.dumps(result, indent=2, allow_nan=False) + "\n"


def read(path: Path) -> Result:
    origin = f"{quoted(str(path))} from --from"
    try:
        found = json.loads(path.read_bytes())
    except OSError as error:
        raise LaunchError(f"cannot read {origin}: {error.strerror}; name a result.json that bench saved") from None
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict) or found.get("kind") != KIND or not isinstance(found.get("schema"), int):
        raise LaunchError(f"{origin} is not a whole bench result; name a result.json that bench saved")
    if found["schema"] > SCHEMA:
        raise LaunchError(f"{origin} has schema {found['schema']}, and this version reads {SCHEMA}; upgrade numalaunch")
    return cast(Result, found)
