"""A launch from start to end: plan, apply, record, report, exec."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NoReturn

from ..command.wrappers import see_through
from ..engines.registry import is_engine
from ..model.errors import REFUSED, LaunchError
from ..model.options import OPTIONS, Given
from ..model.parsers import is_true
from ..model.phrases import quoted_program
from ..model.plan import AppliedPlan, Plan
from ..resolve.nesting import find_outer_launch, inner_launch
from ..resolve.planning import Job, refuse_if_strict
from ..resolve.resolution import Resolution, involves_a_lease, resolve
from ..resolve.subject import Subject, subject_of
from ..system import launch_record
from ..system.files import remove
from ..system.launch_record import LaunchRecord
from ..system.reader import LiveReader
from .apply import apply_plan
from .hooks import with_hooks
from .log import report
from .neighbours import overlap_with
from .process import execute, say
from .watcher import start_watcher

Caller = Literal["user", "hook", "runtime"]


def run(flags: Mapping[str, Given], command: Sequence[str], env: Mapping[str, str], by: Caller = "user") -> NoReturn:
    """Plan for the command and become it, or leave that to a second numalaunch in it.

    A fault of the launcher's own never stops the command. A refusal stops only the user's own launch, or a strict one.
    """
    if not command:
        raise LaunchError("no command to run; write it after --, as in: numalaunch -- vllm serve MODEL")
    is_strict = False
    try:
        before = find_outer_launch(env)
        program = see_through(command, before.env, is_engine, forecast=False)
        if by != "hook" and (inner := inner_launch(flags, program, env)):
            execute(*inner)
        subject = subject_of(flags, program, before, live=True, handed_over=by == "hook")
        command = subject.engine.program.typed
        is_strict = subject.options.strict
        with resolving(subject) as resolution:
            _apply_and_execute(resolution, by)
    except LaunchError as error:
        may_start_unplanned = by != "user" and error.status == REFUSED
        if not may_start_unplanned or is_strict or _is_strict(env):
            raise
        reason = str(error)
    except Exception as error:
        reason = f"numalaunch failed with {type(error).__name__}; please report that"
    say(f"numalaunch: warning: {quoted_program(command[0])} starts without a plan: {reason} [not-planned]")
    execute(command, find_outer_launch(env).env)


def resolving(subject: Subject) -> AbstractContextManager[Resolution]:
    """Plan for this machine, inside a lease if one is asked for. An exception in the block gives a new lease back."""
    if not involves_a_lease(subject):
        return nullcontext(resolve(subject, LiveReader()))
    from .leasing import resolve_with_lease  # other launches do not pay for loading it

    return resolve_with_lease(subject)


def _apply_and_execute(resolution: Resolution, by: Caller) -> NoReturn:
    """Apply the plan to this process, record it, say what holds, and become the command."""
    job = resolution.job
    plan = apply_plan(resolution, keeps_own_policy=by == "hook")
    record = record_of(plan, resolution)
    # Written before looking at the others', so that of two servers which start together at least one sees the other.
    path = None if job.workload.is_untouched else launch_record.write(record)
    try:
        plan = _with_overlap(plan, record)
        refuse_if_strict(plan.notes, job.options)
        # The runtime wraps every container, so there a bystander's log stays its own.
        report(plan, resolution, only_warnings=by == "runtime" and job.workload.is_untouched)
        _execute(plan, resolution, record)
    finally:
        if path:
            remove(path)


def _with_overlap(plan: AppliedPlan, record: LaunchRecord) -> AppliedPlan:
    """Add a warning if another launched server already computes on this one's cores."""
    is_pinned_server = plan.pinned and plan.engine != "generic"
    note = overlap_with(record, launch_record.launched_pids()) if is_pinned_server else None
    return AppliedPlan(plan.noted(note)) if note else plan


def _execute(plan: AppliedPlan, resolution: Resolution, record: LaunchRecord) -> NoReturn:
    """Start any watcher, leave the hooks, and replace this process with the command."""
    job = resolution.job
    env = {name: value for name, value in {**job.before.env, **plan.env}.items() if value is not None}
    if job.options.watch != "never":
        start_watcher(os.getpid(), env, job.options)
    search_path = env.get("PATH")  # without the shims
    if job.engine and resolution.gets_hooks:
        env = with_hooks(env, job.engine, record, job.options, resolution.machine)
    execute(plan.command, env, search_path)


def _is_strict(env: Mapping[str, str]) -> bool:
    outer = find_outer_launch(env).outer
    return is_true(env.get("NUMALAUNCH_STRICT", "")) or bool(outer and is_true(outer.options.get("strict", "")))


def _is_handed_on_as_flag(name: str, job: Job) -> bool:
    """Return whether an inner launcher must take an option from the record, since it would not find it by itself."""
    given = job.options.given[name]
    is_from_its_variable = given.source == OPTIONS[name].variable
    is_implied_by_engine = given == job.workload.implied.get(name)
    return name != "settings" and not is_from_its_variable and not is_implied_by_engine


def record_of(plan: Plan, resolution: Resolution) -> LaunchRecord:
    """Return the record of this process, once `plan` has been applied to it."""
    job = resolution.job
    texts = job.options.as_texts()

    return LaunchRecord(
        os.getpid(),
        plan,
        job.workload,
        texts,
        job.devices,
        resolution.machine.cpuset,
        resolution.machine.allowed,
        flags=tuple(name for name in texts if _is_handed_on_as_flag(name, job)),
        env_before={name: job.before.env.get(name) for name in plan.env},
        quota=resolution.machine.quota,
    )
