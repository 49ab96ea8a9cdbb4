"""A launch from start to end: plan, apply, record, report, exec."""

import os
from collections.abc import Mapping, Sequence
from typing import Literal, NoReturn

from ..model.errors import REFUSED, LaunchError
from ..model.options import OPTIONS, Given
from ..model.parsers import is_true
from ..model.phrases import quoted_program
from ..model.plan import Memory, Plan
from ..resolve.nesting import find_outer_launch, inner_launch
from ..resolve.planning import refuse_if_strict
from ..resolve.resolution import Resolution, involves_a_lease, read_subject, resolve
from ..system import launch_record
from ..system.files import remove
from ..system.launch_record import LaunchRecord
from ..system.reader import LiveReader
from .apply import apply_affinity, apply_memory, write_files
from .hooks import with_hooks
from .log import report
from .neighbours import overlap_with
from .process import execute, say
from .watcher import start_watcher
from .weights import with_local_weights

Caller = Literal["user", "hook", "runtime"]


def run(flags: Mapping[str, Given], command: Sequence[str], env: Mapping[str, str], by: Caller = "user") -> NoReturn:
    """Plan for the command and become it, or leave that to a second numalaunch in it.

    A fault of the launcher's own never stops the command. A refusal stops only the user's own launch, or a strict one.
    """
    if not command:
        raise LaunchError("no command to run; write it after --, as in: numalaunch -- vllm serve MODEL")
    handed_over, is_strict = by == "hook", False
    try:
        if not handed_over and (inner := inner_launch(flags, command, env)):
            execute(*inner)
        subject = read_subject(flags, command, env, live=True, forecast=False, handed_over=handed_over)
        command, is_strict = subject.engine.program.typed, subject.options.strict
        if involves_a_lease(subject):
            from .leasing import resolve_with_lease  # other launches do not pay for loading it

            with resolve_with_lease(subject) as resolution:
                _apply_and_execute(resolution, by)
        _apply_and_execute(resolve(subject, LiveReader()), by)
    except LaunchError as error:
        if by == "user" or error.status != REFUSED or is_strict or _is_strict(env):
            raise
        reason = str(error)
    except Exception as error:
        reason = f"numalaunch failed with {type(error).__name__}; please report that"
    say(f"numalaunch: warning: {quoted_program(command[0])} starts without a plan: {reason} [not-planned]")
    execute(command, find_outer_launch(env).env)


def _apply_and_execute(resolution: Resolution, by: Caller) -> NoReturn:
    before, job, options = resolution.before, resolution.job, resolution.job.options
    plan = apply_affinity(resolution.plan)
    inherited = before.outer.plan.memory if before.outer else Memory()
    plan = apply_memory(plan, inherited, defer=by == "hook" and options.mem_policy == "auto")
    if job.workload.memory.mapped_files and len(resolution.machine.nodes) > 1:
        plan = with_local_weights(plan, resolution.machine, job.workload)
    refuse_if_strict(plan.notes, options)
    plan = write_files(plan, job)
    record = record_of(plan, resolution)
    # Written before looking at the others', so that of two servers which start together at least one sees the other.
    path = None if job.workload.is_untouched else launch_record.write(record)
    try:
        if plan.pinned and plan.engine != "generic" and (note := overlap_with(record, launch_record.launched_pids())):
            plan = plan.noted(note)
        refuse_if_strict(plan.notes, options)
        # The runtime wraps every container, so there a bystander's log stays its own.
        report(plan, resolution, only_warnings=by == "runtime" and job.workload.is_untouched)
        env = {name: value for name, value in {**before.env, **plan.env}.items() if value is not None}
        if options.watch != "never":
            start_watcher(os.getpid(), env, options)
        search_path = env.get("PATH")
        if job.engine and job.engine.wants_hooks(options):
            env = with_hooks(env, job.engine, record)
        execute(plan.command, env, search_path)
    finally:
        if path:
            remove(path)


def _is_strict(env: Mapping[str, str]) -> bool:
    outer = find_outer_launch(env).outer
    return is_true(env.get("NUMALAUNCH_STRICT", "")) or bool(outer and is_true(outer.options.get("strict", "")))


def record_of(plan: Plan, resolution: Resolution) -> LaunchRecord:
    """The record of this process, once `plan` has been applied to it."""
    job, texts = resolution.job, resolution.job.options.as_texts()
    given = {name: job.options.given[name] for name in texts}
    return LaunchRecord(
        os.getpid(),
        plan,
        job.workload,
        texts,
        job.devices,
        resolution.machine.cpuset,
        resolution.machine.allowed,
        flags=tuple(
            name
            for name, each in given.items()
            if name != "settings" and each.source != OPTIONS[name].variable and each != job.workload.implied.get(name)
        ),
        env_before={name: resolution.before.env.get(name) for name in plan.env},
        quota=resolution.machine.quota,
    )
