"""Apply a plan to this process, say what really happened, and exec the server."""

from __future__ import annotations

import errno
import os

from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.options import OPTIONS
from ..model.phrases import plural
from ..model.plan import Memory, Note, warning
from ..resolve.planning import refuse_if_strict
from ..resolve.resolution import read_invocation, resolve
from ..system import launch_record
from ..system.files import remove, write_whole
from ..system.launch_record import LaunchRecord
from ..system.reader import LiveReader
from .process import execute, say

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import NoReturn

    from ..model.options import Given
    from ..model.plan import Plan
    from ..resolve.resolution import Resolution

_POLICY_REMEDIES = {
    errno.EPERM: "add the SYS_NICE capability (docker run --cap-add SYS_NICE), or pass --mem-policy none",
    errno.EINVAL: "preferring several nodes needs Linux 5.15; name one usable node with --mem-nodes",
}


def run(flags: Mapping[str, Given], command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Plan for this command, apply the plan and become the command."""
    if not command:
        raise LaunchError("no command to run; write it after --, as in: numalaunch -- vllm serve MODEL")
    invocation = read_invocation(flags, command, env, live=True)
    if invocation.delegation:
        execute(invocation.delegation.command, invocation.delegation.env)
    resolution = resolve(invocation, LiveReader())
    plan = _apply_memory(_apply_affinity(resolution.plan), resolution.before.outer)
    refuse_if_strict(plan.notes, resolution.job.options)
    plan = _write_files(plan, resolution)
    _report(plan, resolution)
    record = launch_record.write(record_of(plan, resolution))
    try:
        execute(plan.command, {name: value for name, value in {**env, **plan.env}.items() if value is not None})
    finally:
        if record:
            remove(record)


def _apply_affinity(plan: Plan) -> Plan:
    wanted = plan.affinity
    if not hasattr(os, "sched_setaffinity"):
        if not plan.pinned and len(wanted) == os.cpu_count():
            return plan
        note = warning("affinity-refused", "this system cannot hold a process to CPUs; use --num-cpus")
        return _noted(plan.replace(enforced_by="none"), note)
    try:
        if CpuSet(os.sched_getaffinity(0)) != wanted:
            os.sched_setaffinity(0, wanted)
        problem = "the cpuset changed meanwhile"
    except OSError as error:
        problem = error.strerror or ""
    held = CpuSet(os.sched_getaffinity(0))
    if held == wanted:
        return plan
    message = f"the process runs on CPUs {held}, not on {wanted} ({problem}); allow sched_setaffinity and start again"
    enforced_by = "none" if plan.enforced_by == "mask" else plan.enforced_by
    return _noted(plan.replace(enforced_by=enforced_by), warning("affinity-refused", message), affinity=held)


def _apply_memory(plan: Plan, outer: LaunchRecord | None) -> Plan:
    wanted = plan.memory
    if wanted.policy == "none" and (outer is None or outer.plan.memory.policy == "none"):
        return plan
    try:
        from numalaunch_native import Numa

        held = CpuSet(Numa().set_policy("default" if wanted.policy == "none" else wanted.policy, wanted.nodes))
    except (OSError, ImportError) as error:
        remedy = _POLICY_REMEDIES.get(getattr(error, "errno", 0), "pass --mem-policy none on this system")
        message = f"memory policy {wanted} was refused ({getattr(error, 'strerror', error)}); {remedy}"
        return _noted(plan, warning("memory-policy-refused", message), memory=Memory())
    if held == wanted.nodes:
        return plan
    message = f"memory policy {wanted} holds only for node {held}; allow the other nodes in cpuset.mems"
    return _noted(plan, warning("memory-policy-refused", message), memory=Memory(wanted.policy, held))


def _write_files(plan: Plan, resolution: Resolution) -> Plan:
    """Without its edited config the server starts as it was typed."""
    for path, text in plan.files.items():
        try:
            write_whole(path, text.encode(), 0o600)
        except OSError as error:
            note = warning("store-cores-not-bound", f"cannot write {path} ({error.strerror}); set a writable TMPDIR")
            refuse_if_strict([note], resolution.job.options)
            enforced_by = "mask" if resolution.job.workload.accelerated else plan.enforced_by
            return _noted(plan.replace(command=plan.typed_command, files={}, enforced_by=enforced_by), note)
    return plan


def _noted(plan: Plan, note: Note, **placed: object) -> Plan:
    return plan.replace(notes=(*plan.notes, note), **placed)


def _report(plan: Plan, resolution: Resolution) -> None:
    options = resolution.job.options
    if options.verbose:
        from ..render.explain import explain

        say(explain(plan, resolution.machine))
        return
    lines = [] if options.quiet else list(_rank_lines(plan))
    if lines and plan.engine == "generic":
        lines[-1] += "".join(f" ({note.message})" for note in plan.notes if note.code == "opaque-command")
    lines += [f"warning: {note.message} [{note.code}]" for note in plan.notes if note.level == "warning"]
    if lines:
        say("\n".join(f"numalaunch: {line}" for line in lines))


def _rank_lines(plan: Plan) -> Iterator[str]:
    for index, rank in enumerate(plan.ranks):
        threads = plural(rank.threads, "thread")
        if plan.enforced_by == "engine":
            parts = [f"{threads} on CPUs {rank.cpus.brief()}"]
            parts += [
                f"{name} {cpus.brief()}" for name, cpus in (("store", rank.store), ("reserved", rank.reserved)) if cpus
            ]
        else:
            where = "within" if plan.enforced_by == "mask" else "not pinned, on"
            parts = [f"{threads} {where} CPUs {plan.affinity.brief()}"]
        if rank.device:
            parts.append(f"near {rank.device}")
        if plan.memory.policy != "none":
            parts.append(f"memory {plan.memory}")
        yield f"{plan.engine} rank {index}: {', '.join(parts)}"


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
            if each.source != OPTIONS[name].variable and each != job.workload.implied.get(name)
        ),
        env_before={name: resolution.before.env.get(name) for name in plan.env},
        quota=resolution.machine.quota,
    )
