"""From flags, a command and a machine to a Plan. `run` and every other command go through here."""

from __future__ import annotations

from ..command.installation import Host
from ..command.wrappers import find_engine, see_through
from ..config.settings import gather
from ..engines.registry import engine_for, recognise
from ..model.errors import LaunchError
from ..model.machine import Limit
from ..model.phrases import plural
from ..model.plan import Note, Plan, Translation, Workload, warning
from ..model.value import Value
from ..placement.planner import place
from ..system.devices.find import find_devices
from ..system.probe import probe
from .caveats import caveats
from .nesting import Before, Handover, merge_flags, undo_outer_launch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ..engines.base import Engine
    from ..model.machine import Device, Machine
    from ..model.options import Given, Options
    from ..system.reader import Reader


class Resolution(Value):
    plan: Plan
    options: Options
    machine: Machine
    workload: Workload
    before: Before
    handover: Handover | None = None


def resolve(
    flags: Mapping[str, Given],
    command: Sequence[str],
    env: Mapping[str, str],
    reader: Reader,
    *,
    thorough: bool = False,
) -> Resolution:
    """`thorough` also reads what only a person looking at the plan needs."""
    target, flags, handover = merge_flags(see_through(command, env, recognise), flags, command, env)
    options, notes = gather(flags, target.env)
    before = undo_outer_launch(options, env) if reader.live else Before(env)
    if before.outer_flags is not None:
        target, flags, _ = merge_flags(see_through(command, before.env, recognise), flags, command, before.env)
        options, notes = gather({**before.outer_flags, **flags}, target.env)

    if options.engine not in (None, "generic", "openmp"):
        target = find_engine(target, recognise)
    engine = engine_for(target, Host(target, reader.live), options.engine)
    workload, devices = _workload(engine, options, reader)
    options = options.filled_from(workload.implied)
    machine = probe(
        reader,
        affinity=before.affinity,
        only=options.cpus,
        sizes=thorough or _needs_sizes(workload, options),
        distances=bool(devices or options.mem_nodes),
        sockets=(options.span or workload.span) != "node",
    )
    placement = place(machine, workload, options, devices)
    translation = engine.translate(placement, machine, workload) if workload.ranks else Translation()
    notes += [*workload.notes, *placement.notes, *translation.notes, *caveats(placement, translation, options, target)]
    wrappers = command[: len(command) - len(target.words) + 1]
    plan = Plan(
        engine=engine.name,
        placement=placement,
        enforced_by=translation.enforced_by if placement.pinned else "none",
        env={**before.restored(env), **translation.env},
        command=tuple(command) if translation.args is None else (*wrappers, *translation.args),
        typed_command=tuple(command),
        files=translation.files,
        replica=options.replica,
        limits=(*machine.limits, *_typed_limits(options)),
        notes=tuple(notes),
    )
    refuse_if_strict(plan.notes, options)
    return Resolution(plan, options, machine, workload, before, handover)


def refuse_if_strict(notes: Sequence[Note], options: Options) -> None:
    warnings = [f"\n  {note.message} [{note.code}]" for note in notes if note.level == "warning"]
    if options.strict and warnings:
        raise LaunchError(f"{options.given['strict'].source} refuses a launch with warnings:{''.join(warnings)}")


def _workload(engine: Engine, options: Options, reader: Reader) -> tuple[Workload, list[Device]]:
    """What the engine needs, and the devices to place it near, in the order of its shares."""
    on_cpu = engine.set_to_cpu() or options.device == "cpu"
    by_address = isinstance(options.device, tuple)
    devices = find_devices(reader, options, engine.env) if by_address or not on_cpu else []
    accelerated = not on_cpu and (bool(devices) or options.device != "auto")
    if accelerated and not devices:
        message = f"{options.given['device']} finds no device, so the server starts unchanged; grant it one"
        return Workload(ranks=0, notes=(warning("device-node-unknown", message),)), []
    workload = engine.workload(options, accelerated).replace(accelerated=accelerated)
    if devices and engine.takes_first_devices and not (by_address or workload.uses_all_devices):
        indices = engine.device_indices() or range(workload.ranks)
        devices = [devices[index % len(devices)] for index in indices[: workload.ranks]]
    return workload, devices


def _needs_sizes(workload: Workload, options: Options) -> bool:
    may_share_a_node = workload.ranks * options.replica[1] > 1
    return bool(workload.cache_bytes or workload.weight_bytes or (workload.node_fraction and may_share_a_node))


def _typed_limits(options: Options) -> list[Limit]:
    values = {"cpus": options.cpus, "num-cpus": options.num_cpus and plural(options.num_cpus, "CPU")}
    return [Limit(name, str(value), options.given[name].source) for name, value in values.items() if value]
