"""The layouts that are worth trying: each is one way to divide the host, planned, and dropped if it cannot work."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ...model.errors import LaunchError
from ...model.machine import Machine, nodes_of
from ...model.notes import Harm
from ...model.options import RANKS, Given
from ...model.phrases import plural
from ...model.plan import Plan
from ...replicas.shares import overlap_of, plan_replicas, read_replicas
from ...resolve.planning import Job
from ...resolve.resolution import read_job
from ...system.reader import Reader
from ..arms.resources import FreeMemory, MemoryNeed

_USUAL_RANKS = (1, 2, 4, 8)
_ALLOCATORS = ("keep", "tcmalloc")
_PARTS_OF_A_SHARE = (0.25, 0.5)
_TENSOR_RANKS = re.compile(r"-(tp|tensor)[\w-]*[ =]\{ranks\}")


@dataclass(frozen=True)
class Layout:
    """One way to divide the host. None leaves a choice to the plan, and a `reserve` below 1 is a part of each rank."""

    replicas: int = 1
    ranks: int = 1
    threads_per_core: int | None = None
    reserve: float | None = None
    span: str | None = None
    allocator: str | None = None
    switches: tuple[tuple[str, str], ...] = ()

    def options(self) -> dict[str, str]:
        """Return the launch options for the choices that it makes, apart from the counts and the switches."""
        names = ("threads_per_core", "reserve", "span", "allocator")
        return {name.replace("_", "-"): str(getattr(self, name)) for name in names if getattr(self, name) is not None}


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
        """Return the threads of each rank."""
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
        """Return the candidate for a layout, or None if it cannot work."""
        if layout not in self._by_layout:
            self._by_layout[layout] = self._candidate(layout)
        return self._by_layout[layout]

    def _candidate(self, layout: Layout) -> Candidate | None:
        reserve = layout.reserve
        if reserve and reserve < 1:  # a part of each rank, which becomes a count of cores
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
        texts = layout.options()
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
                if note.harm is Harm.SAME_ALLOCATOR and found.layout.allocator:
                    raise LaunchError(note.message)
                if note.level == "warning" and self._rules_out(note.harm, plan, found.need):
                    raise LaunchError(note.message)
        if found.job.workload.independent and found.workers > max(self.most_replicas, self.plain.workers):
            raise LaunchError(f"the load keeps at most {plural(self.most_replicas, 'worker')} busy")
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
        parts += [f"{name} {text}" for name, text in layout.options().items() if name != "threads-per-core"]
        return ", ".join([*parts, *map("=".join, layout.switches)])


def _with_cache_of(plan: Plan, job: Job) -> Job:
    sized = job.workload.with_cache(plan.cache_gib)
    return job._replace(workload=sized) if plan.cache_gib else job


def _cores_of_a_rank(candidate: Candidate) -> int:
    plan = candidate.plans[0]
    if plan.pinned and plan.ranks:
        return sum(not plan.ranks[0].cpus.isdisjoint(core.cpus) for core in plan.cores)
    return candidate.threads


def _effect(candidate: Candidate) -> str:
    """Describe all that the servers would notice. The shares are equal, so the first and the last stand for all."""
    engine = candidate.job.engine
    defaults = {name: values[0] for name, values in engine.switches.items()} if engine else {}
    plans = [
        (plan.affinity, plan.memory, plan.command, sorted({**defaults, **plan.env}.items()), plan.ranks)
        for plan in (candidate.plans[0], candidate.plans[-1])
    ]
    return repr((len(candidate.plans), plans))


Line = Callable[[Layout], Iterable[Layout]]


class Space:
    """The lines of a search, the weightiest first. Each varies one choice, in order, unless the user has made it."""

    def __init__(self, planner: LayoutPlanner, fixed_replicas: bool) -> None:
        self.planner = planner
        self.plain = planner.plain
        self._fixed_replicas = fixed_replicas
        job = self.plain.job
        cores = self.plain.plans[0].cores
        given = job.options.filled_from(job.workload.implied).given
        self._nodes = len(nodes_of(cores)) if self.plain.plans[0].pinned else 1
        limit = job.options.num_cpus or planner.machine.quota or len(cores)
        self._cores = max(1, min(len(cores), int(limit)))
        self._siblings = max((len(core.cpus) for core in cores), default=1)
        self._ranks = [self.plain.layout.ranks]
        if planner.varies_ranks and "ranks" not in planner.flags:
            self._ranks = sorted({*_USUAL_RANKS, self._nodes})
        self.lines: dict[str, Line] = {}
        self._add_placement_lines(given)
        # What the command and the options leave open, as the fingerprints of stored searches hold it.
        self.open_choices = list(self.lines)
        is_pool_on_cpus = job.workload.independent and not job.workload.accelerated
        if "ranks" in self.lines and is_pool_on_cpus:
            # A pool's workers do what replicas would, and need no proxy.
            self._ranks = self._worker_counts()
            self._fixed_replicas = True
            self.lines.pop("replicas", None)
        if "allocator" not in given:
            self._add_allocator_lines()

    def _add_placement_lines(self, given: Container[str]) -> None:
        job = self.plain.job
        # Replicas of a server on accelerators would all use the same devices.
        if not self._fixed_replicas and not job.workload.accelerated:
            self.lines["replicas"] = self._sizes
        if len(self._ranks) > 1:
            self.lines["ranks"] = self._splits
        if self._siblings > 1 and "threads-per-core" not in given:
            self.lines["threads a core"] = self._widths
        if "reserve" not in given:
            self.lines["reserve"] = self._reserves
        if job.engine:
            for name, values in job.engine.switches.items():
                if not job.engine.is_set(name):
                    self.lines[name] = partial(_switched, name, values)
        if self._nodes > 1 and "span" not in given:
            self.lines["span"] = lambda layout: (replace(layout, span=span) for span in (None, "all"))

    def _add_allocator_lines(self) -> None:
        """Give each allocator that would change something a line of its own, since one may win where the other lost."""
        for allocator in _ALLOCATORS:
            candidate = self.planner.candidate(replace(self.plain.layout, allocator=allocator))
            if candidate not in (None, self.plain):
                self.lines[f"allocator {allocator}"] = partial(_with_allocator, allocator)

    def along(self, line: Line, origin: Candidate) -> list[Candidate]:
        """Return the distinct candidates of a line through `origin`, which is among them."""
        candidates = (self.planner.candidate(layout) for layout in line(origin.layout))
        found = list(dict.fromkeys(each for each in candidates if each))
        return found if origin in found else [origin, *found]

    def every(self) -> Iterator[Candidate]:
        """Yield all that the lines lead to, nearest to the plain plan first. A large host has thousands."""
        layouts = [self.plain.layout]
        found = {self.plain}
        yield self.plain
        for origin in layouts:
            for layout in (layout for line in self.lines.values() for layout in line(origin)):
                if layout not in layouts and (candidate := self.planner.candidate(layout)):
                    layouts.append(layout)
                    if candidate not in found:
                        found.add(candidate)
                        yield candidate

    def _sizes(self, layout: Layout) -> Iterator[Layout]:
        """Yield ever more workers on ever fewer cores each. Where replicas do not fit, fewer of more ranks may."""
        workers_of_a_rank = max(1, self.plain.workers // (self.plain.layout.replicas * self.plain.layout.ranks))
        for count in sorted({*self._worker_counts(), layout.replicas * layout.ranks * workers_of_a_rank}):
            total = count // workers_of_a_rank
            splits = (
                replace(layout, replicas=total // ranks, ranks=ranks)
                for ranks in self._ranks
                if layout.ranks <= ranks <= total
            )
            if fitting := next(filter(self.planner.candidate, splits), None):
                yield fitting

    def _worker_counts(self) -> list[int]:
        """Return well-spaced counts that divide the nodes evenly, or leave at most an eighth of each idle."""
        each = max(1, self._cores // self._nodes)
        even = [count for count in range(1, self._nodes) if self._nodes % count == 0]
        even += [self._nodes * count for count in range(1, each + 1) if 8 * (each % count) <= each]
        counts = [1]
        for count in even:
            is_far_from_the_last = count >= 2 * counts[-1]
            is_one_a_node_or_the_most = count in (self._nodes, even[-1])
            if is_far_from_the_last or is_one_a_node_or_the_most:
                counts.append(count)
        return counts

    def _splits(self, layout: Layout) -> Iterator[Layout]:
        """Yield the same workers, in fewer replicas of more ranks."""
        for ranks in self._ranks:
            replicas = layout.replicas if self._fixed_replicas else max(1, layout.replicas * layout.ranks // ranks)
            yield replace(layout, replicas=replicas, ranks=ranks)

    def _widths(self, layout: Layout) -> Iterator[Layout]:
        widths = [width for width in (1, 2, 4, 8) if width <= self._siblings]
        usual = 4 if self._siblings >= 4 else 1
        return (replace(layout, threads_per_core=None if width == usual else width) for width in widths)

    def _reserves(self, layout: Layout) -> list[Layout]:
        """Return ever fewer cores that compute, since a rank that waits for memory can be faster on half its share."""
        layouts = [replace(layout, reserve=reserve) for reserve in (None, 0, *_PARTS_OF_A_SHARE)]
        threads = {each: found.threads for each in layouts if (found := self.planner.candidate(each))}
        return sorted(threads, key=lambda each: -threads[each])


def _with_allocator(allocator: str, layout: Layout) -> list[Layout]:
    return [replace(layout, allocator=allocator)]


def _switched(name: str, values: Iterable[str], layout: Layout) -> Iterator[Layout]:
    others = tuple(pair for pair in layout.switches if pair[0] != name)
    yield replace(layout, switches=others)
    for value in values:
        yield replace(layout, switches=tuple(sorted((*others, (name, value)))))
