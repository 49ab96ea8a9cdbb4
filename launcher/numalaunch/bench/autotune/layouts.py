"""A layout is one way to divide the host. Here it is planned, and dropped if it cannot work."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...model.errors import LaunchError
from ...model.machine import Machine
from ...model.options import Given
from ...model.phrases import plural
from ...model.plan import Harm, Plan
from ...replicas.shares import overlap_of, plan_replicas, read_replicas
from ...resolve.planning import Job
from ...resolve.resolution import read_job
from ...system.reader import Reader
from ..arms.resources import FreeMemory, MemoryNeed

RANKS = "{ranks}"
_TENSOR_RANKS = re.compile(r"-(tp|tensor)[\w-]*[ =]\{ranks\}")


@dataclass(frozen=True)
class Layout:
    """One way to divide the host. None leaves a choice to the plan, and a `reserve` below 1 is a part of each rank."""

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
    need: MemoryNeed

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def workers(self) -> int:
        return len(self.plans) * max(1, self.job.workload.ranks)

    @property
    def threads(self) -> int:
        """The threads of each rank."""
        return min((rank.threads for rank in self.plans[0].ranks), default=0)


@dataclass
class LayoutPlanner:
    """Turns layouts into candidates, one for all with the same plans. `dropped` has each objection's first layout."""

    machine: Machine
    reader: Reader
    memory: FreeMemory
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
        need = MemoryNeed.of(_with_cache_of(plan, job) for plan in plans)
        return Candidate(self._name(layout), layout, flags, command, job, plans, need)

    def _require_workable(self, found: Candidate) -> None:
        """Raise the first objection to a layout, if there is one."""
        for plan in found.plans:
            for note in plan.notes:
                if note.level == "warning" and self._rules_out(note.harm, plan, found.need):
                    raise LaunchError(note.message)
        heads = found.job.workload.heads
        if heads % found.layout.ranks and _TENSOR_RANKS.search(" ".join(self.command)):
            raise LaunchError(f"the model's {heads} attention heads do not divide by {found.layout.ranks}")
        if shortage := self.memory.shortage(found.need):
            raise LaunchError(f"the memory is too small: {shortage}")
        if overlap := overlap_of(rank.cpus for plan in found.plans for rank in plan.ranks):
            raise LaunchError(f"several ranks would compute on CPUs {overlap.brief()}")

    def _rules_out(self, harm: Harm | None, plan: Plan, need: MemoryNeed) -> bool:
        if harm is Harm.OUT_OF_MEMORY:
            return not need.mapped  # the plan counts a copy of mapped weights for each replica
        if harm is Harm.RANKS_NOT_APART:
            # What the plain plan is warned of too is the command's own trouble, unless the layout also loses its pins.
            plain = self.plain.plans[0]
            has_it_too = any(note.harm is harm and note.level == "warning" for note in plain.notes)
            return not has_it_too or (plain.pinned and not plan.pinned)
        return False

    def _name(self, layout: Layout) -> str:
        parts = [plural(layout.replicas, "replica")]
        if self.varies_ranks:
            parts[0] += f" of {plural(layout.ranks, 'rank')}"
        if layout.threads_per_core:
            parts.append(f"{plural(layout.threads_per_core, 'thread')} a core")
        if layout.reserve is not None:
            parts.append(f"reserve {layout.reserve}")
        if layout.span:
            parts.append(f"span {layout.span}")
        return ", ".join([*parts, *map("=".join, layout.switches)])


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
