"""Give each replica a cpuset, and the options with which the launcher inside it reaches the same plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.options import Given, Options
from ..model.phrases import plural
from ..model.plan import Note, Plan, info, warning
from ..replicas.shares import as_words, overlap_of, plan_replicas, replica_name, warnings_of
from ..resolve.planning import Job, make_plan, refuse_if_strict
from ..resolve.resolution import Subject
from .host import Host

# The cpuset stands for these.
_SPENT = ("replica", "cpus", "num-cpus", "pin")
_MEMORY_FLAG = "--mem-fraction-static"
_STATIC_FORECAST = info("forecast", "this is a forecast from the shell text, and no launcher will correct it")
_NO_BIND_LIST = warning(
    "no-bind-list",
    "a bind list for the wrong number of ranks would crash the server, and a shell text only forecasts that number, "
    "so threads are held by the cpuset alone; state --ranks, or leave out --placement static",
)


@dataclass(frozen=True)
class Share:
    """`outer` is the replica's part of the host's plan, and `inner` what the launcher plans inside the cpuset."""

    name: str
    cpuset: CpuSet
    options: Sequence[str]
    # For the server, where it must know of its neighbours and the launcher inside cannot.
    arguments: Sequence[str]
    gpus: Sequence[str]
    # It was planned beside accelerators that the user must give it.
    needs_devices: bool
    outer: Plan
    inner: Plan
    notes: Sequence[Note]

    def __str__(self) -> str:
        ranks = self.inner.ranks
        nodes = CpuSet(node for rank in ranks for node in rank.nodes)
        threads = plural(ranks[0].threads, "thread")
        return f"{self.name}: cpuset {self.cpuset}, memory node {nodes}, {plural(len(ranks), 'rank')} of {threads}"


@dataclass(frozen=True)
class Division:
    """Without `variables` the replicas would not fit beside each other."""

    shares: Sequence[Share] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[Note] = ()


def divide(flags: Mapping[str, Given], subjects: Sequence[Subject], host: Host, static: bool = False) -> Division:
    """`static` is for replicas without a launcher, which get their inner plan as it is made here."""
    if "pin" in flags and subjects[0].options.pin == "never":
        raise LaunchError(f"{flags['pin']} leaves nothing to plan; remove it, or give compose --placement default")
    divider = _Divider(flags, subjects[0], host)
    outers = plan_replicas(divider.machine, subjects, divider.job_on_host)
    # One size for all, since they share their variables.
    divider.cache_gib = min((plan.cache_gib for plan in outers if plan.cache_gib), default=0)
    shares = [divider.share(subject, outer, static) for subject, outer in zip(subjects, outers, strict=True)]
    if overlap := overlap_of(share.cpuset for share in shares):
        raise LaunchError(
            f"two replicas would share CPUs {overlap.brief()}; remove the bind list from --env or the command"
        )
    workload = host.job(subjects[0], subjects[0].options).workload
    needed = {
        name: value for name, value in workload.memory.unmapping.items() if any(name in plan.env for plan in outers)
    }
    notes = []
    if divider.cache_gib:
        needed[workload.cache.variable] = str(divider.cache_gib)
        setting = f"{workload.cache.variable}={divider.cache_gib}"
        notes.append(warning("cache-size", f"set {setting}, since the ranks share memory; --env changes that"))
    notes += [*warnings_of(outers), *(note for share in shares for note in share.notes)]
    for note in outers[0].notes:
        if note.code in ("forecast", "own-weights"):
            notes.append(_STATIC_FORECAST if static and note.code == "forecast" else note)
    return Division(shares, needed, list({note.message: note for note in notes}.values()))


class _Divider:
    def __init__(self, flags: Mapping[str, Given], first: Subject, host: Host) -> None:
        self.flags, self.options, self.host = flags, first.options, host
        self.machine, self.devices = host.machine, host.devices
        self.cache_gib = 0

    def job_on_host(self, subject: Subject) -> Job:
        """With a device for each rank of each replica."""
        job = self._job(subject, subject.options)
        ranks, count = job.workload.ranks, self.options.replica[1]
        if 0 < len(self.devices) < count * ranks:
            raise LaunchError(
                f"{self.options.given['device']} finds {plural(len(self.devices), 'device')} for "
                f"{plural(count, 'replica')} of {plural(ranks, 'rank')}; run fewer"
            )
        return replace(job, devices=tuple(self.devices[: count * ranks]))

    def share(self, subject: Subject, outer: Plan, static: bool) -> Share:
        index, count = outer.replica
        _require_pinned(outer, count)
        cpuset = _cpuset(outer, limited="num-cpus" in self.flags)
        mine = range(index * len(outer.ranks), (index + 1) * len(outer.ranks)) if self.devices else range(0)
        devices = tuple(self.devices[each] for each in mine)
        job = self._job(subject, replace(subject.options, replica=(0, 1), cpus=None, num_cpus=None))
        job = replace(job, devices=devices)
        added, inner = self._plan_inside(job, cpuset, outer)
        refuse_if_strict(inner.notes, job.options)
        if isinstance(self.options.device, tuple):
            added["device"] = Given(",".join(device.name for device in devices), "--device")
        kept = {name: given for name, given in self.flags.items() if name not in _SPENT}
        gpus = [str(each) for each in mine] if self.options.device == "cuda" else []
        notes = []
        if _layout(inner) != _layout(outer):
            message = f"inside its cpuset {replica_name(index)} uses other cores; see numalaunch plan --cpus {cpuset}"
            notes.append(warning("replanned", message))
        if (
            static
            and (job.workload.binding.pins_threads or inner.enforced_by == "engine")
            and _ranks_are_forecast(subject)
        ):
            inner = make_plan(
                replace(self.machine, allowed=cpuset), replace(job, options=replace(job.options, pin="never"))
            )
            notes = [_NO_BIND_LIST]
            refuse_if_strict(notes, job.options)
        options = as_words(kept | added)
        return Share(
            replica_name(index),
            cpuset,
            options,
            _memory_arguments(outer),
            gpus,
            bool(mine and not gpus),
            outer,
            inner,
            notes,
        )

    def _job(self, subject: Subject, options: Options) -> Job:
        job = self.host.job(subject, options)
        if self.cache_gib:
            job = replace(job, workload=job.workload.with_cache(self.cache_gib))
        return job

    def _plan_inside(self, job: Job, cpuset: CpuSet, outer: Plan) -> tuple[dict[str, Given], Plan]:
        """A cpuset has its own mix of fast and slow cores, so the host's choice between them may need saying."""
        container = replace(self.machine, allowed=cpuset)
        plain = make_plan(container, job)
        if _layout(plain) != _layout(outer):
            for core_type in ("all", "performance"):
                firm = {"core-type": Given(core_type, "compose")}
                inner = make_plan(container, replace(job, options=job.options.overridden_by(firm)))
                if _layout(inner) == _layout(outer):
                    return firm, inner
        return {}, plain


def _memory_arguments(outer: Plan) -> Sequence[str]:
    added = outer.command[len(outer.typed_command) :]
    return added[added.index(_MEMORY_FLAG) :][:2] if _MEMORY_FLAG in added else ()


def _ranks_are_forecast(subject: Subject) -> bool:
    return not subject.options.ranks and any(note.code == "forecast" for note in subject.notes)


def _require_pinned(plan: Plan, count: int) -> None:
    if not plan.pinned:
        reasons = [note.message for note in plan.notes if note.code != "shared-cpus"]
        remedy = "run fewer replicas" if plan.ranks else "set --engine and --ranks"
        raise LaunchError(f"cannot give {plural(count, 'replica')} a cpuset each; {remedy}: {'; '.join(reasons)}")


def _cpuset(plan: Plan, limited: bool) -> CpuSet:
    """Whole cores. A sole replica's mask covers its nodes, which is more than a budget allows."""
    if not limited:
        return plan.affinity
    used = {cpu for rank in plan.ranks for cpu in rank.cpus | rank.reserved | rank.store}
    return CpuSet(cpu for core in plan.cores if used.intersection(core.cpus) for cpu in core.cpus)


def _layout(plan: Plan) -> list[tuple[CpuSet, int, CpuSet]]:
    """Which of a rank's cores is the reserve may differ, where a cpuset cuts an L3 group."""
    return [(rank.cpus | rank.reserved | rank.store, len(rank.cpus), rank.nodes) for rank in plan.ranks]
