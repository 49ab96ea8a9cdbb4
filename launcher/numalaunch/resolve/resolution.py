"""Read a command, its options and the machine, each once, and plan for them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..command.installation import Installation
from ..command.wrappers import find_engine, see_through
from ..config.settings import read_options
from ..engines.base import Engine
from ..engines.registry import engine_for, engine_named, is_engine
from ..model.machine import Machine
from ..model.options import OPTIONS, RANKS, RUNTIME_ANSWER, Given, Options
from ..model.plan import Note, Plan, info
from ..system.accelerators import find_devices
from ..system.probe import probe, with_load
from ..system.reader import Reader
from .nesting import Before, find_outer_launch, options_under, with_inner_flags
from .planning import Job, fitted_to, job_for, make_plan, refuse_if_strict, runs_on_cpu

if TYPE_CHECKING:
    from .own_cores import Take

_FORECAST = "this is a forecast from the shell text; the engine is planned when it starts, from its real arguments"
_UNHOOKED_FORECAST = "this is a forecast from the shell text; under --hook never the launch will not follow it"


class Subject(NamedTuple):
    """What is to be placed, before any machine is known."""

    engine: Engine
    options: Options
    before: Before
    notes: tuple[Note, ...]


class Resolution(NamedTuple):
    plan: Plan
    job: Job
    machine: Machine
    before: Before


def read_subject(
    flags: Mapping[str, Given],
    command: Sequence[str],
    env: Mapping[str, str],
    *,
    live: bool,
    forecast: bool = True,
    handed_over: bool = False,
    mounts: Mapping[str, str] | None = None,
) -> Subject:
    """See through the command, read the options, choose the engine, and let it read its flags and config.

    With `live` off, nothing counts as installed or as launched before. A command that is `handed_over` is an engine's
    real start, which a hook has brought back. `mounts` gives the host's path for each that a container will mount.
    """
    before = find_outer_launch(env) if live else Before(env)
    program, flags = with_inner_flags(see_through(command, before.env, is_engine, forecast=forecast), flags, before.env)
    # The outer launch has read the file, from another folder or from a pipe, and its record holds the result.
    is_read = before.outer and "settings" in before.outer.options
    env = {**program.env, OPTIONS["settings"].variable: ""} if is_read else program.env
    options, notes = read_options(flags, env)
    options, before = options_under(before, options, flags)
    if (options.settings or is_read) and options.ranks and any(RANKS in word for word in command):
        filled = [word.replace(RANKS, str(options.ranks)) for word in command]
        program, _ = with_inner_flags(see_through(filled, before.env, is_engine, forecast=forecast), flags, before.env)
    if options.engine and engine_named(options.engine).programs:
        if handed_over and not engine_named(options.engine).recognises(program):
            options = options._replace(engine=None, ranks=None)
        program = find_engine(program, is_engine)
    engine = engine_for(program, Installation(program, live, mounts), options.engine)
    if known := {name: value for name, value in options.switches.items() if value in engine.switches.get(name, ())}:
        program = program._replace(env={**known, **program.env})
        engine = engine_for(program, Installation(program, live, mounts), options.engine)
    if len(known) < len(options.switches) and not engine.wants_hooks(options):
        message = f"{options.given['switches'].source} names a switch or value that {engine.name} does not have"
        notes.append(info("unknown-switch", f"{message}, which is ignored"))
    if handed_over and not engine.count_is_hidden():
        options = options._replace(ranks=None)  # it described a script, and now the engine's own flags are known
    if program.forecast:
        notes.append(info("forecast", _FORECAST if options.hook != "never" else _UNHOOKED_FORECAST))
    return Subject(engine, options, before, tuple(notes))


def read_job(subject: Subject, reader: Reader) -> Job:
    """With the devices that the command can see on this machine."""
    engine, options = subject.engine, subject.options
    wanted = isinstance(options.device, tuple) or not runs_on_cpu(engine, options)
    return job_for(engine, options, find_devices(reader, options, engine.env) if wanted else [])


def read_machine(options: Options, before: Before, reader: Reader) -> Machine:
    """The machine as it was before any outer launch, with its load where a node is to be chosen."""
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
    job = fitted_to(machine, job)
    plan = make_plan(machine, job)
    plan = plan._replace(env={**subject.before.undone, **plan.env}, notes=(*subject.notes, *plan.notes))
    refuse_if_strict(plan.notes, job.options)
    return Resolution(plan, job, machine, subject.before)
