"""A launch from start to end: plan, apply, record, report, exec."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from ..model.errors import LaunchError
from ..model.options import OPTIONS, Given
from ..model.plan import Memory, Plan, warning
from ..resolve.planning import refuse_if_strict
from ..resolve.resolution import Invocation, Resolution, read_invocation, resolve
from ..system import launch_record
from ..system.files import remove, write_whole
from ..system.launch_record import LaunchRecord
from ..system.reader import LiveReader
from .apply import apply_affinity, apply_memory
from .hooks import with_hooks
from .log import report
from .neighbours import overlap_with
from .process import execute
from .watcher import start_watcher
from .weights import with_local_weights


def run(flags: Mapping[str, Given], command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Plan for this command, apply the plan and become the command."""
    if not command:
        raise LaunchError("no command to run; write it after --, as in: numalaunch -- vllm serve MODEL")
    invocation = read_invocation(flags, command, env, live=True, forecast=False)
    if invocation.delegation:
        execute(invocation.delegation.command, invocation.delegation.env)
    launch(invocation)


def launch(invocation: Invocation) -> NoReturn:
    resolution = resolve(invocation, LiveReader())
    before, job = resolution.before, resolution.job
    plan = apply_affinity(resolution.plan)
    inherited = before.outer.plan.memory if before.outer else Memory()
    plan = apply_memory(plan, inherited, defer=invocation.handed_over and job.options.mem_policy == "auto")
    if job.workload.memory.mapped_files and len(resolution.machine.nodes) > 1:
        plan = with_local_weights(plan, resolution.machine, job.workload)
    refuse_if_strict(plan.notes, job.options)
    plan = _write_files(plan, resolution)
    record = record_of(plan, resolution)
    # Written before looking at the others', so that of two servers which start together at least one sees the other.
    path = launch_record.write(record)
    try:
        plan = _with_neighbours(plan, record)
        refuse_if_strict(plan.notes, job.options)
        report(plan, resolution)
        env = {name: value for name, value in {**before.env, **plan.env}.items() if value is not None}
        if job.options.watch != "never":
            start_watcher(env, restart=job.options.watch == "restart", quiet=job.options.quiet)
        search_path = env.get("PATH")
        if job.engine and job.engine.may_start_an_engine(job.options):
            env = with_hooks(env, job.engine, record)
        execute(plan.command, env, search_path)
    finally:
        if path:
            remove(path)


def _with_neighbours(plan: Plan, record: LaunchRecord) -> Plan:
    if plan.pinned and plan.engine != "generic" and (note := overlap_with(record, launch_record.launched_pids())):
        return plan.noted(note)
    return plan


def _write_files(plan: Plan, resolution: Resolution) -> Plan:
    """Without its edited config the server starts as it was typed."""
    for path, text in plan.files.items():
        try:
            write_whole(path, text.encode(), 0o600)
        except OSError as error:
            note = warning("store-cores-not-bound", f"cannot write {path} ({error.strerror}); set a writable TMPDIR")
            refuse_if_strict([note], resolution.job.options)
            enforced_by = "mask" if resolution.job.workload.accelerated else plan.enforced_by
            return replace(plan, command=plan.typed_command, files={}, enforced_by=enforced_by).noted(note)
    return plan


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
