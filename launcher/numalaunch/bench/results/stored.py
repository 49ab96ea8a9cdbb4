"""The stored result of a bench run, and its folder. Times are seconds, and tokens are output tokens."""

from __future__ import annotations

import itertools
import json
import os
import platform
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from ...model.codec import field
from ...model.cpuset import CpuSet
from ...model.errors import LaunchError
from ...model.machine import Machine, nodes_of
from ...model.phrases import quoted
from ...replicas.folder import require_absent, write_files
from ...system.files import remove
from ...system.reader import LiveReader
from ..tasks import Interrupted

SCHEMA = 1
KIND = "numalaunch-bench"

# The names of the two built-in arms.
DEFAULT = "default"
PLANNED = "planned"

# What a run's folder holds.
RESULT = "result.json"
REPORT = "report.html"
CHART = "chart.svg"
LOGS = "logs"

_PROBE = "probe"
_PROBE_BYTES = 256 << 10

Status = Literal["running", "complete", "interrupted", "failed"]
Mode = Literal["local", "compose", "url"]
# The field that arms are compared by.
Measure = Literal["tokens_per_second", "requests_per_second"]


class Percentiles(TypedDict):
    p50: float
    p99: float


class Rates(TypedDict):
    requests_per_second: float
    tokens_per_second: float


class RoundFigures(Rates):
    tokens: int
    seconds: float
    failures: int


class Totals(TypedDict):
    request_latency: Percentiles | None
    tokens: int
    requests: int
    failures: int
    time_to_first_token: Percentiles | None
    time_between_tokens: Percentiles | None


class ReplicaFigures(Rates, Totals):
    name: str
    slow: bool


class Figures(Rates, Totals):
    measure: Measure
    short_answers: int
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
    """What `check` found. `findings` is None when it did not look, and `not_checked` then says why."""

    findings: list[StoredFinding] | None
    not_checked: str | None
    plans: dict[str, Any]


class ReplicaCpus(TypedDict):
    """Where any thread may run, and the CPUs of the threads that are held to one core."""

    allowed: str
    pinned: str


class ArmResult(Figures, Inspection):
    """An arm's figures. Older results of schema 1 lack some fields, such as `cpus`, `measure` and `other_work`."""

    repeated_requests: int
    other_work: float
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
    status: Status
    error: str | None
    measure: Measure
    ratio: float | None
    mode: Mode
    target: str
    host: HostFacts | None
    load: dict[str, Any]
    comparisons: list[Comparison]
    arms: list[ArmResult]


def status_after(failure: LaunchError | None) -> Status:
    if isinstance(failure, Interrupted):
        return "interrupted"
    return "failed" if failure else "complete"


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def dumps(result: Mapping[str, object]) -> str:
    return json.dumps(result, indent=2, allow_nan=False) + "\n"


def read_result(path: Path) -> Result:
    origin = f"{quoted(str(path))} from --from"
    return cast(Result, read_stored(path, origin, KIND, SCHEMA, "name a result.json that bench saved"))


def read_stored(path: Path, origin: str, kind: str, newest_schema: int, remedy: str) -> dict[str, Any]:
    """Read the JSON that `bench` or `autotune` saved, if it is of this kind and not too new."""
    try:
        found: dict[str, Any] = json.loads(path.read_bytes())
        if field(found, "kind", str) != kind:
            raise ValueError("it is of another kind")
        schema = field(found, "schema", int)
    except OSError as error:
        raise LaunchError(f"cannot read {origin}: {error.strerror}; {remedy}") from None
    except (ValueError, RecursionError):
        raise LaunchError(f"{origin} is not a whole {kind.removeprefix('numalaunch-')} result; {remedy}") from None
    if schema > newest_schema:
        raise LaunchError(f"{origin} has schema {schema}, and this version reads {newest_schema}; upgrade numalaunch")
    return found


def host_facts(machine: Machine, confined: CpuSet) -> HostFacts:
    """Describe the machine. The counts are of the servers' CPUs, and the topology also has the spare cores."""
    cpus = confined or machine.allowed
    return {
        "cpu": LiveReader().fields("/proc/cpuinfo").get("model name") or platform.machine(),
        "cpus": str(cpus),
        "cores": sum(not cpus.isdisjoint(core.cpus) for core in machine.cores),
        "nodes": len(machine.nodes),
        "quota": machine.quota,
        "kernel": platform.release(),
        "topology": [
            {"node": node, "cores": [str(CpuSet(core.cpus)) for core in machine.cores if core.node == node]}
            for node in nodes_of(machine.cores)
        ],
    }


@dataclass(frozen=True)
class Output:
    """The folder that a run leaves: its result, its report and its logs."""

    folder: Path

    @classmethod
    def at(cls, given: str | None, force: bool) -> Output:
        """Return the folder that --out names, or a new name. An earlier result is overwritten only with `force`."""
        if given is None:
            stem = time.strftime("numalaunch-bench-%Y%m%d-%H%M%S")
            names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
            return cls(next(Path(name) for name in names if not Path(name).exists()))
        if not force:
            require_absent(Path(given), (RESULT, REPORT, CHART))
        return cls(Path(given))

    @property
    def logs(self) -> Path:
        return self.folder / LOGS

    def open(self) -> None:
        """Make the folder and try a write, so that a closed folder or a full disk fails before any round."""
        write_files(self.logs, {_PROBE: os.urandom(_PROBE_BYTES)})
        remove(str(self.logs / _PROBE))

    def write(self, texts: Mapping[str, str]) -> None:
        """Write the files for their owner only, since they hold the user's command."""
        write_files(self.folder, {name: text.encode(errors="replace") for name, text in texts.items()}, private=texts)
