"""Check what `autotune` was asked for, and lay out its search. Nothing is started or written here."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ... import __version__
from ...config.settings import read_flags
from ...model.cpuset import NO_CPUS
from ...model.errors import LaunchError
from ...model.parsers import whole
from ...model.redact import redact_command
from ...replicas.shares import as_words, read_replicas, warnings_of
from ...replicas.values import MOST_REPLICAS
from ...system.probe import probe
from ...system.reader import LiveReader
from ..host import host_facts
from ..memory import Need, Room
from ..progress import Progress
from ..result import now
from ..stage import Request, Stage
from .duels import Referee
from .judging import Goal
from .layouts import RANKS, Layout, Planner
from .local_host import LocalHost
from .result import KIND, SCHEMA, Document
from .search import Search
from .space import Space


@dataclass(frozen=True)
class TuneRequest(Request):
    replicas: int | None
    max_first_token: float | None
    max_between_tokens: float | None
    max_starts: int
    time_budget: float


@dataclass(frozen=True)
class Tuning:
    """`heading` is the part of the JSON that is known before the search."""

    search: Search
    host: LocalHost
    api_key: str | None
    heading: Document


def prepare(request: TuneRequest, logs: Path, progress: Progress) -> Tuning:
    request.check_command()
    request.check_load()
    planner, load = _planner(request), request.load
    plain, machine = planner.plain, planner.machine
    if shortage := planner.room.shortage(Need(plain.need.private, plain.need.mapped)):
        raise LaunchError(f"the memory is too small for {plain.name}: {shortage}; give the server a smaller cache")
    for note in warnings_of(plain.plans):
        progress.warn(f"the plain plan: {note.message} [{note.code}]")
    assert plain.job.engine
    confined = plain.plans[0].allowed if "cpus" in plain.flags else NO_CPUS
    host = LocalHost(Stage(request, plain.job.engine, machine, confined, logs), planner.room, progress)
    goal = Goal(request.max_first_token, request.max_between_tokens, bool(load.rate))
    space = Space(planner, fixed_replicas=request.replicas is not None)
    facts = host_facts(machine, confined)
    options = as_words({name: given for name, given in planner.flags.items() if name not in ("quiet", "verbose")})
    measured = {name: value for name, value in asdict(load).items() if name != "stall_timeout"}
    same_search = request.command, options, request.replicas, measured, goal, facts["cpus"], facts["topology"]
    heading = {
        "schema": SCHEMA,
        "kind": KIND,
        "version": __version__,
        "started": now(),
        "target": shlex.join(redact_command(request.command)),
        "fingerprint": _digest([*same_search, plain.threads, plain.job.workload.cache.size, list(space.lines)]),
        "host": facts,
        "load": load.stored(),
        "goal": asdict(goal),
    }
    search = Search(space, Referee(host, goal, load.rounds), request.max_starts, request.time_budget)
    return Tuning(search, host, request.key_for(request.command, request.env), heading)


def _planner(request: TuneRequest) -> Planner:
    flags = {name: given for name, given in read_flags(request.flags, request.env).items() if name != "replica"}
    env, load, reader = request.server_env, request.load, LiveReader()
    plain = Layout(request.replicas or 1, flags["ranks"].parse(whole(1)) if "ranks" in flags else 1)
    command = [word.replace(RANKS, str(plain.ranks)) for word in request.command]
    machine = probe(reader, affinity=read_replicas(flags, command, env, 1, live=True)[0].before.affinity)
    busy = min(MOST_REPLICAS, load.requests, load.requests if load.rate else load.concurrency)
    return Planner(machine, reader, Room.on(machine), flags, request.command, env, max(busy, plain.replicas), plain)


def _digest(parts: Sequence[object]) -> str:
    """Slow, since the command may hold a short secret and the result may be passed on."""
    return hashlib.pbkdf2_hmac("sha256", ascii(parts).encode(), KIND.encode(), 100_000).hex()[:16]
