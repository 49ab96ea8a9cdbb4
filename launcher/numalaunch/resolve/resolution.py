"""Read the machine and its devices for a subject, and plan for them."""

from typing import TYPE_CHECKING, NamedTuple

from ..command.masks import cores_behind_wrappers
from ..engines.generic import Generic
from ..model.machine import Machine
from ..model.options import RUNTIME_ANSWER, Given, Options
from ..model.plan import Plan
from ..system.accelerators import find_devices
from ..system.probe import probe, with_load
from ..system.reader import Reader
from .hooking import gets_hooks, with_hook_notes
from .nesting import Before
from .planning import Job, fitted_to, job_for, make_plan, refuse_if_strict, runs_on_cpu
from .subject import Subject

if TYPE_CHECKING:
    from .own_cores import Take


class Resolution(NamedTuple):
    """A plan, with the job and the machine that it was made for, and whether its launch leaves hooks."""

    plan: Plan
    job: Job
    machine: Machine
    gets_hooks: bool


def read_job(subject: Subject, reader: Reader) -> Job:
    """Find the devices that the subject's command can see on this machine, and return its job beside them."""
    engine = subject.engine
    options = subject.options
    needs_devices = isinstance(options.device, tuple) or not runs_on_cpu(engine, options)
    return job_for(subject, find_devices(reader, options, engine.env) if needs_devices else [])


def read_machine(options: Options, before: Before, reader: Reader) -> Machine:
    """Read the machine as it was before any outer launch, with its load where a node is to be chosen."""
    machine = probe(reader, affinity=before.affinity, only=options.cpus)
    chooses_a_node = options.pin == "node" and options.replica[1] == 1 and len(machine.nodes) > 1
    return with_load(reader, machine) if chooses_a_node else machine


def involves_a_lease(subject: Subject) -> bool:
    """Return whether this launch, an outer one or its container has asked for cores of its own."""
    outer = subject.before.outer
    outer_asked = outer is not None and "cores" in outer.options
    return subject.options.cores is not None or outer_asked or RUNTIME_ANSWER in subject.before.env


def resolve(subject: Subject, reader: Reader, take: "Take | None" = None) -> Resolution:
    """Return the plan of one launch. Only `take` takes a lease; without it the plan shows one that is free."""
    job = read_job(subject, reader)
    machine = read_machine(job.options, subject.before, reader)
    if involves_a_lease(subject):
        from .own_cores import with_own_cores  # other launches do not pay for loading it

        machine, job = with_own_cores(machine, job, subject.before, reader, take)
    job = fitted_to(machine, _within_wrappers_mask(job, machine))
    plan = make_plan(machine, job)
    is_hooked = gets_hooks(subject.engine, job.options, plan)
    plan = with_hook_notes(plan, subject.engine, is_hooked)
    plan = plan._replace(env={**subject.before.undone, **plan.env}, notes=(*subject.notes, *plan.notes))
    refuse_if_strict(plan.notes, job.options)
    return Resolution(plan, job, machine, is_hooked)


def _within_wrappers_mask(job: Job, machine: Machine) -> Job:
    """Fit the counts of an engine that the user has named to a `taskset` or `numactl` before it, and pin nothing.

    A generic program's counts follow such a mask in its translation, which also reads its scripts.
    """
    if job.engine is None or isinstance(job.engine, Generic):
        return job
    cores = cores_behind_wrappers(job.engine.program, machine)
    limit = job.options.num_cpus or machine.quota
    if not cores or (limit and limit <= cores):
        return job
    given = Given(str(cores), "the command's own mask")
    return job._replace(options=job.options.overridden_by({"num-cpus": given}))
