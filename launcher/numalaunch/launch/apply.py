"""Set this process's mask and memory policy, write the server's files, and correct the plan to what then holds."""

import errno
import os
import pwd
import stat
from typing import cast, get_args

from ..model.cpuset import CpuSet
from ..model.notes import info, warning
from ..model.plan import AppliedPlan, Memory, Plan, Policy
from ..resolve.planning import Job, refuse_if_strict
from ..resolve.resolution import Resolution
from ..system.files import write_whole
from .weights import with_local_weights

_POLICY_REMEDIES = {
    errno.EPERM: "add the SYS_NICE capability (docker run --cap-add SYS_NICE), or pass --mem-policy none",
    errno.EINVAL: "preferring several nodes needs Linux 5.15; name one usable node with --mem-nodes",
}


def apply_plan(resolution: Resolution, *, keeps_own_policy: bool) -> AppliedPlan:
    """Apply a plan to this process. With `keeps_own_policy`, a policy that a script has set beats an automatic one."""
    job = resolution.job
    outer = job.before.outer
    inherited = outer.plan.memory if outer else Memory()
    plan = apply_affinity(resolution.plan)
    plan = apply_memory(plan, inherited, defer=keeps_own_policy and job.options.mem_policy == "auto")
    if job.workload.memory.mapped_files and len(resolution.machine.nodes) > 1:
        plan = with_local_weights(plan, resolution.machine, job.workload)
    refuse_if_strict(plan.notes, job.options)
    return AppliedPlan(write_files(plan, job))


def apply_affinity(plan: Plan) -> Plan:
    """Set the calling thread's mask, and return the plan with the mask that the kernel granted."""
    wanted = plan.affinity
    if not hasattr(os, "sched_setaffinity"):
        if not plan.pinned and len(wanted) == os.cpu_count():
            return plan
        note = warning("affinity-refused", "this system cannot hold a process to CPUs; use --num-cpus")
        return plan._replace(enforced_by="none").noted(note)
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
    return plan._replace(enforced_by=enforced_by, affinity=held).noted(warning("affinity-refused", message))


def apply_memory(plan: Plan, inherited: Memory, *, defer: bool) -> Plan:
    """Set the calling thread's memory policy, and return the plan with the policy that the kernel granted.

    `inherited` is an outer launch's policy. With `defer`, a policy that something else has set since is kept.
    """
    wanted = plan.memory
    if wanted.policy == "none" and inherited.policy == "none":
        return plan
    try:
        from numalaunch_native import Numa  # it needs ctypes, which some Pythons lack

        numa = Numa()
        if defer and (kept := _policy_set_since(inherited, *numa.get_policy())):
            note = info("own-policy", f"the memory policy {kept} that the command set is kept")
            return plan._replace(memory=kept).noted(note)
        held = CpuSet(numa.set_policy("default" if wanted.policy == "none" else wanted.policy, wanted.nodes))
    except (OSError, ImportError) as error:
        remedy = _POLICY_REMEDIES.get(getattr(error, "errno", 0), "pass --mem-policy none on this system")
        message = f"memory policy {wanted} was refused ({getattr(error, 'strerror', error)}); {remedy}"
        return plan._replace(memory=Memory()).noted(warning("memory-policy-refused", message))
    if held == wanted.nodes:
        return plan
    message = f"memory policy {wanted} holds only for node {held}; allow the other nodes in cpuset.mems"
    return plan._replace(memory=Memory(wanted.policy, held)).noted(warning("memory-policy-refused", message))


def _policy_set_since(inherited: Memory, mode: str, nodes: frozenset[int]) -> Memory | None:
    """Return the policy that the kernel holds, unless it is the default or an outer launch's."""
    if mode == "default" or (mode, nodes) == (inherited.policy, inherited.nodes):
        return None
    policy = cast(Policy, mode) if mode in get_args(Policy) else "unknown"
    return Memory(policy, CpuSet(nodes))


def write_files(plan: Plan, job: Job) -> Plan:
    """Write the edited configs for the server's user alone. Without them the server starts as it was typed."""
    user = job.engine.program.user if job.engine else ""
    for path, text in plan.files.items():
        try:
            write_whole(path, text.encode(), 0o600, owner=_reader_of(path, user))
        except OSError as error:
            note = warning("store-cores-not-bound", f"cannot write {path} ({error.strerror}); set a writable TMPDIR")
            refuse_if_strict([note], job.options)
            enforced_by = "mask" if job.workload.accelerated else plan.enforced_by
            return plan._replace(command=plan.typed_command, files={}, enforced_by=enforced_by).noted(note)
    return plan


def _reader_of(path: str, user: str | None) -> int | None:
    """Return the id of the user that a wrapper changes to, if any. It raises OSError unless they can reach the path."""
    if user == "":
        return None
    try:
        uid = int(user) if user and user.isdecimal() else pwd.getpwnam(user or "").pw_uid
    except KeyError:
        raise OSError(errno.EPERM, "the server's user is not known") from None
    is_root = uid == 0
    while path != "/" and not is_root:
        path = os.path.dirname(path)
        folder = os.stat(path)
        may_enter = folder.st_uid == uid or folder.st_mode & stat.S_IXOTH
        if not may_enter:
            raise OSError(errno.EACCES, f"the server's user cannot enter {path}")
    return uid
