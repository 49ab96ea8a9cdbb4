"""Give each replica a cpuset, and the options with which the launcher inside it reaches the same plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..model.notes import Note, info, warning
from ..model.options import Given
from ..model.phrases import plural
from ..model.plan import Plan
from ..replicas.shares import as_words, overlap_of, plan_replicas, replica_name, warnings_of
from ..resolve.planning import Job, make_plan, refuse_if_strict
from ..resolve.subject import Subject
from .replicated import Replicated, pinned_job

# Under `planned` a launcher plans again inside each cpuset. Under `static` the plan that is made here is final.
Mode = Literal["planned", "static"]

# A replica's cpuset takes the place of these options.
_SPENT = ("replica", "cpus", "num-cpus", "pin")
_MEMORY_FLAG = "--mem-fraction-static"
_FORECAST = info(
    "forecast", "this is a forecast from the shell text; the engine is planned when it starts, from its real arguments"
)
_FINAL_FORECAST = info("forecast", "this is a forecast from the shell text, and no launcher will correct it")
_OWN_WEIGHTS = info(
    "own-weights", "the weights are read, not mapped, since replicas on different nodes would share one copy"
)
_NO_BIND_LIST = warning(
    "no-bind-list",
    "a bind list for the wrong number of ranks would crash the server, and a shell text only forecasts that number, "
    "so threads are held by the cpuset alone; state --ranks, or leave out --placement static",
)


@dataclass(frozen=True)
class Share:
    """One replica's cpuset, its launcher's options, and the plan that this launcher makes inside the cpuset."""

    name: str
    cpuset: CpuSet
    options: Sequence[str]
    # For the server, where it must know of its neighbours and the launcher inside cannot.
    arguments: Sequence[str]
    gpus: Sequence[str]
    # It was planned beside accelerators that the user must give it.
    needs_devices: bool
    plan: Plan
    notes: Sequence[Note]

    def __str__(self) -> str:
        ranks = self.plan.ranks
        nodes = CpuSet(node for rank in ranks for node in rank.nodes)
        threads = plural(ranks[0].threads, "thread")
        return f"{self.name}: cpuset {self.cpuset}, memory node {nodes}, {plural(len(ranks), 'rank')} of {threads}"


@dataclass(frozen=True)
class Division:
    """The replicas' shares, and the variables that they need to fit beside each other."""

    shares: Sequence[Share] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    notes: Sequence[Note] = ()

    @property
    def summary(self) -> list[str]:
        return [str(share) for share in self.shares]


def divide(replicated: Replicated, mode: Mode) -> Division:
    """Divide the host among the replicas, and plan each inside its cpuset."""
    subjects = replicated.subjects
    first = subjects[0]
    if "pin" in replicated.flags and first.options.pin == "never":
        given = replicated.flags["pin"]
        raise LaunchError(f"{given} leaves nothing to plan; remove it, or give compose --placement default")
    outers = plan_replicas(replicated.machine, subjects, lambda subject: _job_on_host(replicated, subject))
    # The caches have one size, since the replicas share their variables.
    cache_gib = min((plan.cache_gib for plan in outers if plan.cache_gib), default=0)
    shares = [
        _share(replicated, _job_inside(replicated, subject, cache_gib), outer, mode)
        for subject, outer in zip(subjects, outers, strict=True)
    ]
    if overlap := overlap_of(share.cpuset for share in shares):
        raise LaunchError(
            f"two replicas would share CPUs {overlap.brief()}; remove the bind list from --env or the command"
        )

    workload = pinned_job(first, replicated.devices).workload
    planned = {name for plan in outers for name in plan.env}
    unmapping = {name: value for name, value in workload.memory.unmapping.items() if name in planned}
    variables = dict(unmapping)
    notes = []
    if cache_gib:
        variables[workload.cache.variable] = str(cache_gib)
        setting = f"{workload.cache.variable}={cache_gib}"
        notes.append(warning("cache-size", f"set {setting}, since the ranks share memory; --env changes that"))
    notes += warnings_of(outers)
    for share in shares:
        notes += share.notes
    if outers[0].forecast:
        is_planned_again = mode == "planned" and first.options.hook != "never"
        notes.append(_FORECAST if is_planned_again else _FINAL_FORECAST)
    if unmapping:
        notes.append(_OWN_WEIGHTS)
    distinct = {note.message: note for note in notes}
    return Division(shares, variables, list(distinct.values()))


def _job_on_host(replicated: Replicated, subject: Subject) -> Job:
    """Make the job with a device for each rank of each replica."""
    devices = replicated.devices
    job = pinned_job(subject, devices)
    ranks = job.workload.ranks
    _, count = subject.options.replica
    if 0 < len(devices) < count * ranks:
        raise LaunchError(
            f"{subject.options.given['device']} finds {plural(len(devices), 'device')} for "
            f"{plural(count, 'replica')} of {plural(ranks, 'rank')}; run fewer"
        )
    return job._replace(devices=tuple(devices[: count * ranks]))


def _job_inside(replicated: Replicated, subject: Subject, cache_gib: int) -> Job:
    """Make the job that the launcher in a cpuset sees, which knows of no other replica."""
    alone = subject.options._replace(replica=(0, 1), cpus=None, num_cpus=None)
    job = pinned_job(subject._replace(options=alone), replicated.devices)
    if cache_gib:
        return job._replace(workload=job.workload.with_cache(cache_gib))
    return job


def _share(replicated: Replicated, job: Job, outer: Plan, mode: Mode) -> Share:
    """Make a share of `outer`, a replica's part of the host's plan. `job` is what its launcher will see."""
    index, count = outer.replica
    _require_pinned(outer, count)
    name = replica_name(index)
    # A sole replica's mask covers whole nodes, which is more than a budget allows.
    cpuset = _used_cores(outer) if "num-cpus" in replicated.flags else outer.affinity
    device_numbers = _device_numbers(replicated, outer)
    job = job._replace(devices=tuple(replicated.devices[number] for number in device_numbers))
    container = replicated.machine._replace(allowed=cpuset)
    added, inner = _plan_inside(container, job, outer)
    refuse_if_strict(inner.notes, job.options)

    notes = []
    has_bind_list = job.workload.binding.pins_threads or inner.enforced_by == "engine"
    ranks_are_uncertain = outer.forecast and not job.options.ranks
    if mode == "static" and has_bind_list and ranks_are_uncertain:
        inner = make_plan(container, job._replace(options=job.options._replace(pin="never")))
        notes.append(_NO_BIND_LIST)
        refuse_if_strict(notes, job.options)
    elif _layout(inner) != _layout(outer):
        message = f"inside its cpuset {name} uses other cores; see numalaunch plan --cpus {cpuset}"
        notes.append(warning("replanned", message))

    if isinstance(job.options.device, tuple):
        added["device"] = Given(",".join(device.name for device in job.devices), "--device")
    kept = {option: given for option, given in replicated.flags.items() if option not in _SPENT}
    gpus = [str(number) for number in device_numbers] if job.options.device == "cuda" else []
    return Share(
        name=name,
        cpuset=cpuset,
        options=as_words(kept | added),
        arguments=_memory_arguments(outer),
        gpus=gpus,
        needs_devices=bool(device_numbers) and not gpus,
        plan=inner,
        notes=notes,
    )


def _device_numbers(replicated: Replicated, outer: Plan) -> range:
    """Return which of the host's devices are this replica's: one for each rank, in order."""
    if not replicated.devices:
        return range(0)
    index, _ = outer.replica
    ranks = len(outer.ranks)
    return range(index * ranks, (index + 1) * ranks)


def _plan_inside(container: Machine, job: Job, outer: Plan) -> tuple[dict[str, Given], Plan]:
    """Return the options to add so that the plan inside the cpuset matches the host's, and that plan.

    A cpuset has its own mix of fast and slow cores, so the host's choice between them may need saying.
    """
    plain = make_plan(container, job)
    if _layout(plain) != _layout(outer):
        for core_type in ("all", "performance"):
            added = {"core-type": Given(core_type, "compose")}
            inner = make_plan(container, job._replace(options=job.options.overridden_by(added)))
            if _layout(inner) == _layout(outer):
                return added, inner
    return {}, plain


def _memory_arguments(outer: Plan) -> Sequence[str]:
    """Return SGLang's memory fraction and its value, if the host's plan added them."""
    added = outer.command[len(outer.typed_command) :]
    if _MEMORY_FLAG not in added:
        return ()
    start = added.index(_MEMORY_FLAG)
    return added[start : start + 2]


def _require_pinned(plan: Plan, count: int) -> None:
    if not plan.pinned:
        reasons = [note.message for note in plan.notes if note.logged]
        remedy = "run fewer replicas" if plan.ranks else "set --engine and --ranks"
        raise LaunchError(f"cannot give {plural(count, 'replica')} a cpuset each; {remedy}: {'; '.join(reasons)}")


def _used_cores(plan: Plan) -> CpuSet:
    """Return the CPUs of each core that a rank uses."""
    used = {cpu for rank in plan.ranks for cpu in rank.cpus | rank.reserved | rank.store}
    cores = [core for core in plan.cores if used.intersection(core.cpus)]
    return CpuSet(cpu for core in cores for cpu in core.cpus)


def _layout(plan: Plan) -> list[tuple[CpuSet, int, CpuSet]]:
    """Return what two plans must agree on. Which core is the reserve may differ, where a cpuset cuts an L3 group."""
    return [(rank.cpus | rank.reserved | rank.store, len(rank.cpus), rank.nodes) for rank in plan.ranks]
