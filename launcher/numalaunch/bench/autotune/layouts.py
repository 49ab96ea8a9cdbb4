"""A layout is one way to divide the host. Here it is planned, and dropped if it cannot work."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...model.errors import LaunchError
from ...model.machine import Machine
from ...model.options import Given
from ...model.phrases import plural
from ...model.plan import Plan
from ...replicas.shares import overlap_of, plan_replicas, read_replicas
from ...resolve.planning import Job
from ...resolve.resolution import read_job
from ...system.reader import Reader
from ..memory import Need, Room

RANKS = "{ranks}"
_NO_ROOM = "memory-does-not-fit"
_FATAL_NOTES = {"too-few-cores", "binding-bypassed"}
_TENSOR_RANKS = re.compile(r"-(tp|tensor)[\w-]*[ =]\{ranks\}")


@dataclass(frozen=True)
class Layout:
    """None leaves a choice to the plan. A `reserve` between 0 and 1 is that part of each rank's cores."""

    replicas: int = 1
    ranks: int = 1
    threads_per_core: int | None = None
    reserve: float | None = None
    span: str | None = None
    switches: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Candidate:
    """A layout that can be started. `flags` are all its launch options."""

    name: str
    layout: Layout
    flags: Mapping[str, Given]
    command: Sequence[str]
    job: Job
    plans: Sequence[Plan]
    need: Need

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def workers(self) -> int:
        return len(self.plans) * max(1, self.job.workload.ranks)

    @property
    def threads(self) -> int:
        """Of each rank."""
        return min((rank.threads for rank in self.plans[0].ranks), default=0)


@dataclass
class Planner:
    """Layouts that come to the same plans are one candidate. `dropped` has the first layout for each objection."""

    machine: Machine
    reader: Reader
    room: Room
    flags: Mapping[str, Given]
    command: Sequence[str]
    env: Mapping[str, str]
    most_replicas: int
    plain_layout: Layout
    dropped: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.varies_ranks = any(RANKS in word for word in self.command)
        self.plain = self._plan(self.plain_layout)
        self._by_layout: dict[Layout, Candidate | None] = {self.plain_layout: self.plain}
        self._by_effect = {_effect(self.plain): self.plain}

    def candidate(self, layout: Layout) -> Candidate | None:
        if layout not in self._by_layout:
            self._by_layout[layout] = self._candidate(layout)
        return self._by_layout[layout]

    def _candidate(self, layout: Layout) -> Candidate | None:
        reserve = layout.reserve
        if reserve and reserve < 1:
            whole = self.candidate(replace(layout, reserve=0))
            reserve = int(reserve * _cores_of_a_rank(whole)) if whole else 0
            if not reserve:
                return None
        counted = replace(layout, reserve=reserve)
        try:
            if layout.replicas > self.most_replicas:
                raise LaunchError(f"the load keeps at most {plural(self.most_replicas, 'replica')} busy")
            found = replace(self._plan(counted), layout=layout)
            self._require_workable(found)
        except LaunchError as error:
            if str(error) not in self.dropped.values():
                self.dropped[self._name(counted)] = str(error)
            return None
        return self._by_effect.setdefault(_effect(found), found)

    def _plan(self, layout: Layout) -> Candidate:
        command = [word.replace(RANKS, str(layout.ranks)) for word in self.command]
        chosen = {"threads-per-core": layout.threads_per_core, "reserve": layout.reserve, "span": layout.span}
        texts = {name: str(value) for name, value in chosen.items() if value is not None}
        if layout.switches:
            own = [self.flags["switches"].text] if "switches" in self.flags else []
            texts["switches"] = ",".join([*own, *map("=".join, layout.switches)])
        flags = {**self.flags, **{name: Given(text, f"--{name}") for name, text in texts.items()}}
        subjects = read_replicas(flags, command, self.env, layout.replicas, self.reader.live)
        # Beside a second size, as in -tp {ranks} -pp 2, the command counts more ranks than were filled in.
        if self.varies_ranks and read_job(subjects[0], self.reader).workload.ranks <= layout.ranks:
            flags.setdefault("ranks", Given(str(layout.ranks), "--ranks"))
            subjects = read_replicas(flags, command, self.env, layout.replicas, self.reader.live)
        plans = plan_replicas(self.machine, subjects, lambda subject: read_job(subject, self.reader))
        job = read_job(subjects[0], self.reader)
        need = Need.of(_with_cache_of(plan, job) for plan in plans)
        return Candidate(self._name(layout), layout, flags, command, job, plans, need)

    def _require_workable(self, found: Candidate) -> None:
        """What the plain plan is warned of too is the command's own trouble, and no mark against a layout."""
        fatal = _FATAL_NOTES - {note.code for note in self.plain.plans[0].notes if note.level == "warning"}
        if not found.need.mapped:  # the plan counts a copy of mapped weights for each replica
            fatal.add(_NO_ROOM)
        for note in (note for plan in found.plans for note in plan.notes if note.code in fatal):
            if note.level == "warning":
                raise LaunchError(note.message)
        heads = found.job.workload.heads
        if heads % found.layout.ranks and _TENSOR_RANKS.search(" ".join(self.command)):
            raise LaunchError(f"the model's {heads} attention heads do not divide by {found.layout.ranks}")
        if shortage := self.room.shortage(found.need):
            raise LaunchError(f"the memory is too small: {shortage}")
        if overlap := overlap_of(rank.cpus for plan in found.plans for rank in plan.ranks):
            raise LaunchError(f"several ranks would compute on CPUs {overlap.brief()}")

    def _name(self, layout: Layout) -> str:
        parts = [
            plural(layout.replicas, "replica") + (f" of {plural(layout.ranks, 'rank')}" if self.varies_ranks else ""),
            layout.threads_per_core and f"{plural(layout.threads_per_core, 'thread')} a core",
            layout.reserve is not None and f"reserve {layout.reserve}",
            layout.span and f"span {layout.span}",
            *map("=".join, layout.switches),
        ]
        return ", ".join(str(part) for part in parts if part)


def _with_cache_of(plan: Plan, job: Job) -> Job:
    sized = job.workload.with_cache(plan.cache_gib)
    return replace(job, workload=sized) if plan.cache_gib else job


def _cores_of_a_rank(candidate: Candidate) -> int:
    plan = candidate.plans[0]
    if plan.pinned and plan.ranks:
        return sum(not plan.ranks[0].cpus.isdisjoint(core.cpus) for core in plan.cores)
    return candidate.threads


def _effect(candidate: Candidate) -> str:
    """All that the servers would notice. The shares are equal, so the first and the last tell those between."""
    engine = candidate.job.engine
    defaults = {name: values[0] for name, values in engine.switches.items()} if engine else {}
    plans = [
        (plan.affinity, plan.memory, plan.command, sorted({**defaults, **plan.env}.items()), plan.ranks)
        for plan in (candidate.plans[0], candidate.plans[-1])
    ]
    return repr((len(candidate.plans), plans))
