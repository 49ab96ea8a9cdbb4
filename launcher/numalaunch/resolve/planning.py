"""The one way to a plan. A launch, `plan`, `compose`, `bench` and `repin` all come through `make_plans`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..command.allocator import choose_allocator
from ..command.clients import final_client
from ..command.program import Program
from ..engines.base import Engine
from ..model.errors import LaunchError
from ..model.machine import Device, Limit, Machine
from ..model.notes import Harm, Note, info, warning
from ..model.options import Options
from ..model.phrases import plural
from ..model.plan import Placement, Plan, Translation
from ..model.workload import Workload
from ..placement.evidence import is_bystander
from ..placement.planner import place
from .nesting import Before
from .subject import Subject


class Job(NamedTuple):
    """A subject with what follows from it beside some devices. A running server has only the first three fields."""

    workload: Workload
    options: Options
    # The devices to be near, in the order of the shares.
    devices: tuple[Device, ...] = ()
    engine: Engine | None = None
    before: Before = Before({})


def job_for(subject: Subject, devices: Sequence[Device]) -> Job:
    """Ask the subject's engine what it needs, where its command can see these devices."""
    engine = subject.engine
    options = subject.options
    has_or_names_devices = bool(devices) or options.device != "auto"
    accelerated = has_or_names_devices and not runs_on_cpu(engine, options)
    if accelerated and not devices:
        message = f"{options.given['device']} finds no device, so the server starts unchanged; grant it one"
        workload = Workload(ranks=0, notes=(warning("device-node-unknown", message),))
    else:
        workload = engine.workload(options, accelerated)._replace(accelerated=accelerated)
    own_devices = _devices_of_ranks(engine, workload, options, devices)
    return Job(workload, options.filled_from(workload.implied), own_devices, engine, subject.before)


def _devices_of_ranks(
    engine: Engine, workload: Workload, options: Options, devices: Sequence[Device]
) -> tuple[Device, ...]:
    """Return the device of each rank where the engine chooses those, and otherwise all the devices."""
    are_named_by_user = isinstance(options.device, tuple)
    if not devices or are_named_by_user or workload.binding.uses_all_devices:
        return tuple(devices)
    indices = engine.device_indices(workload, options)
    if indices is None:
        return tuple(devices)
    return tuple(devices[index % len(devices)] for index in indices[: workload.ranks])


def runs_on_cpu(engine: Engine, options: Options) -> bool:
    return options.device == "cpu" or engine.set_to_cpu()


def fitted_to(machine: Machine, job: Job) -> Job:
    """Return the job with what its program needs on this machine. Fitting it again changes nothing."""
    if job.engine is None:
        return job
    program = job.engine.program
    workload = job.workload
    if client := final_client(job.engine.scripts):
        return _untouched(job, [] if machine.is_wrapped else [_only_the_client(client)])
    if program.words and workload.ranks and is_bystander(machine, workload, job.options):
        warnings = [note for note in workload.notes if note.level == "warning"]
        return _untouched(job, [_no_evidence(program), *warnings])
    return job._replace(workload=job.engine.on_machine(workload, machine))


def _untouched(job: Job, notes: Sequence[Note]) -> Job:
    return job._replace(workload=Workload(ranks=0, kind="unknown", notes=tuple(notes)), devices=())


def _no_evidence(program: Program) -> Note:
    message = (
        f"{program.title} starts untouched, since it is no known engine and has no CPU limit; "
        "--engine generic gives it thread counts"
    )
    return info("untouched", message, logged=True)


def _only_the_client(client: str) -> Note:
    message = (
        f"a container inherits nothing from {client}, so nothing is placed; start it under the numalaunch runtime, "
        "or make numalaunch its entrypoint"
    )
    return warning("container-client", message)


def make_plans(machine: Machine, job: Job, replicas: Iterable[int]) -> list[Plan]:
    """Plan these replicas, out of as many as the options count. It reads nothing of the machine."""
    indices = list(replicas)
    job = fitted_to(machine, job)
    placements = place(machine, job.workload, job.options, job.devices, indices)
    plans = [_plan(placement, index, machine, job) for index, placement in zip(indices, placements, strict=True)]
    if machine.ignores_masks:
        note = info("masks-ignored", "gVisor ignores masks, so only the thread counts hold", logged=True)
        return [plan._replace(enforced_by="none").noted(note) for plan in plans]
    return plans


def make_plan(machine: Machine, job: Job) -> Plan:
    """Plan the replica that the options name."""
    return make_plans(machine, job, job.options.replica[:1])[0]


def refuse_if_strict(notes: Iterable[Note], options: Options) -> None:
    warnings = [f"\n  {note.message} [{note.code}]" for note in notes if note.level == "warning"]
    if options.strict and warnings:
        raise LaunchError(f"{options.given['strict'].source} refuses a launch with warnings:{''.join(warnings)}")


def _plan(placement: Placement, index: int, machine: Machine, job: Job) -> Plan:
    """Join one replica's placement and its engine's translation."""
    engine = job.engine
    workload = job.workload
    options = job.options
    plan = Plan(
        pinned=placement.pinned,
        allowed=placement.allowed,
        affinity=placement.affinity,
        ranks=placement.ranks,
        memory=placement.memory,
        enforced_by="mask" if placement.pinned else "none",
        replica=(index, options.replica[1]),
        limits=(*machine.limits, *_typed_limits(options)),
        cores=placement.cores,
        shares=placement.shares,
        cache_gib=placement.cache_gib,
        notes=(*workload.notes, *placement.notes),
    )
    if engine is None:
        return plan
    program = engine.program
    plan = plan._replace(
        engine=engine.name, command=program.typed, typed_command=program.typed, forecast=program.certainty == "forecast"
    )
    if not workload.ranks:
        return plan
    translation = engine.translate(placement, machine, workload, options)
    allocator = choose_allocator(options.allocator, engine.scripts, engine.installation.live)
    switched = {name: engine.env[name] for name in options.switches if name in engine.switches and name in engine.env}
    return plan._replace(
        enforced_by=translation.enforced_by if placement.pinned else "none",
        env={**switched, **translation.env, **allocator.env},
        command=program.typed if translation.args is None else program.with_arguments(translation.args),
        files=translation.files,
        notes=(*plan.notes, *translation.notes, *allocator.notes, *_caveats(placement, translation, options, program)),
    )


def _caveats(placement: Placement, translation: Translation, options: Options, program: Program) -> Iterator[Note]:
    """Say so wherever the server will get something other than what the plan shows, or loses a variable."""
    lost = [
        name
        for name, value in translation.env.items()
        if (program.clears_env or name in program.overrides) and program.env.get(name) != value
    ]
    if lost and program.inner_flags is None:
        yield warning(
            "variable-overridden",
            f"the command itself sets or clears {', '.join(lost)} after the launcher has gone; "
            "put numalaunch directly before the server",
            Harm.COUNT_OVERRIDDEN,
        )
    if options.store_cores and not translation.takes_store:
        has_cores = any(rank.store for rank in placement.ranks)
        reason = "only vLLM with UCM takes them" if has_cores else "no core could be set aside; allow more whole CPUs"
        yield warning("store-cores-not-bound", f"{options.given['store-cores']} binds no store thread: {reason}")
    only_masked = translation.enforced_by == "mask" and not translation.binds_workers
    if len(placement.ranks) > 1 and placement.pinned and only_masked:
        yield info("mask-only", "the process mask covers all ranks; nothing holds each rank to its own share")
    if removed := [name for name, value in translation.env.items() if value is None]:
        yield info("removed-variable", f"the plan replaces, and so removes, {', '.join(removed)}")


def _typed_limits(options: Options) -> Iterator[Limit]:
    """Yield the limits that the user's own options set."""
    if options.cpus and (given := options.given.get("cpus")):
        yield Limit("cpus", str(options.cpus), given.source)
    if options.num_cpus and (given := options.given.get("num-cpus")):
        yield Limit("num-cpus", plural(options.num_cpus, "CPU"), given.source)
