"""Apply a plan to a process that already runs: `numalaunch.place`.

It plans and applies with a launch's own code. A launch has one thread and nothing loaded, and ends in exec, so what
this adds is the other threads, the loaded pools, and a way back.
"""

import os
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple

from ..engines.generic import default_counts
from ..launch.apply import apply_affinity, apply_memory
from ..launch.log import report
from ..launch.neighbours import overlap_with
from ..launch.run import record_of, resolving
from ..launch.watcher import start_watcher
from ..model.cpuset import CpuSet
from ..model.machine import Machine
from ..model.options import Given
from ..model.plan import AppliedPlan, Memory, Plan
from ..placement.leases import LEASE_LIMIT
from ..resolve.planning import refuse_if_strict
from ..resolve.resolution import Resolution, resolve
from ..resolve.subject import Subject, read_subject
from ..system import launch_record
from ..system.files import remove
from ..system.launch_record import LaunchRecord
from ..system.reader import LiveReader
from ..system.tasks import thread_ids
from .environment import changes_back, set_variables
from .heap import has_steady_heap, steady_the_heap
from .loaded import Loaded, Resized

_SOURCE = "numalaunch.place"
# A thread that starts meanwhile may copy a mask that is not yet set, so the threads are listed again.
_MOST_PASSES = 8


class _Placed(NamedTuple):
    """What the last call did, for the next one to take back."""

    record: LaunchRecord
    record_path: str | None
    mask_before: CpuSet
    env_before: Mapping[str, str | None]
    # The `cores` option, if it has led to a lease.
    cores: Given | None
    is_watched: bool


_lock = threading.RLock()
_last: _Placed | None = None
_resized: dict[str, Resized] = {}


def _forget_in_a_child() -> None:
    """Forget the placement in a forked child, which is placed like an inner launch, from its parent's record."""
    global _lock, _last
    _lock = threading.RLock()
    _last = None


os.register_at_fork(after_in_child=_forget_in_a_child)


def place_this_process(flags: Mapping[str, Given]) -> tuple[Plan, Machine]:
    """Place this process, and return the plan that holds and the machine. After an error, nothing has changed."""
    if _is_imported_again():
        return _inherited_plan(flags)
    with _lock, ExitStack() as undo:
        undo.callback(_set_mask, 0, _mask())
        undo.callback(_set_policy, _policy())
        undone = _take_back(_last, undo) if _last else {}
        env = {name: value for name, value in {**os.environ, **undone}.items() if value is not None}
        mask_before = _mask()
        subject = _read_subject(flags, env)
        with resolving(subject) as resolution:
            plan = _apply(resolution, undone, env, mask_before, undo)
        undo.pop_all()
    report(plan, resolution)
    return plan, resolution.machine


def _is_imported_again() -> bool:
    """Return whether multiprocessing is importing the program's modules into a new child, as for vLLM's workers."""
    process = sys.modules.get("multiprocessing.process")
    return bool(process and getattr(process.current_process(), "_inheriting", False))


def _inherited_plan(flags: Mapping[str, Given]) -> tuple[Plan, Machine]:
    """Return the parent's plan. Placing again would undo the binding that the parent has prepared for this child."""
    resolution = resolve(_read_subject({**flags, "strict": Given("false", _SOURCE)}, dict(os.environ)), LiveReader())
    outer = resolution.job.before.outer
    return _without_command(outer.plan if outer else resolution.plan), resolution.machine


def _take_back(last: _Placed, undo: ExitStack) -> dict[str, str | None]:
    """Make the process look unplaced to the planner, and return the changes that would take back the variables."""
    if last.record_path:
        remove(last.record_path)
        undo.callback(launch_record.write, last.record)
    if _mask() == last.record.plan.affinity:  # a mask that the program has set since is its own choice
        _set_mask(0, last.mask_before)
    return changes_back(last.record.plan.env, last.env_before)


def _read_subject(flags: Mapping[str, Given], env: Mapping[str, str]) -> Subject:
    """Read the options as for a launch of this Python, and fill in what only the call itself shows."""
    command = (sys.executable or "python3", "-c", "pass")
    subject = read_subject(flags, command, env, live=True)
    options = subject.options
    outer = subject.before.outer
    implied = {}
    if not options.engine:
        # The call is reason enough to act. Ray divides the CPUs among its tasks only while it sees no count.
        implied["engine"] = Given("ray" if "ray" in sys.modules else "generic", _SOURCE)
    shares_its_parents_mask = subject.before.affinity is not None and "replica" not in flags
    outer_ranks = len(outer.plan.ranks) if outer else 0
    if shares_its_parents_mask and outer_ranks > 1 and not options.ranks:
        implied["ranks"] = Given(str(outer_ranks), "the outer launch")
    if _last and _last.cores and options.cores is None:
        implied["cores"] = _last.cores
    return read_subject({**flags, **implied}, command, env, live=True) if implied else subject


def _apply(
    resolution: Resolution,
    undone: Mapping[str, str | None],
    env: Mapping[str, str],
    mask_before: CpuSet,
    undo: ExitStack,
) -> AppliedPlan:
    """Do first what `strict` can still refuse, which touches only the calling thread, and then the rest."""
    global _last
    job = resolution.job
    options = job.options
    replaced = _last.record if _last else resolution.job.before.outer
    loaded = Loaded()
    plan = apply_affinity(_without_command(resolution.plan))
    plan = apply_memory(plan, replaced.plan.memory if replaced else Memory(), defer=False)
    plan = plan.noted(*loaded.too_late(plan, resolution.machine))
    if loaded.misses_places(plan):
        plan = plan._replace(enforced_by="mask")
    record = record_of(plan, resolution)
    # The engine is this process's, and says nothing of the programs that it launches.
    record = record._replace(flags=tuple(name for name in record.flags if name != "engine"))
    if path := launch_record.write(record):
        undo.callback(remove, path)
    if plan.pinned and (note := overlap_with(record, launch_record.launched_pids())):
        plan = plan.noted(note)
    refuse_if_strict(plan.notes, options)

    _give_all_threads(plan.affinity)
    set_variables({**undone, **plan.env}, default_counts(plan.env, job.engine) if job.engine else {})
    if has_steady_heap(plan.env):
        steady_the_heap(plan.env)
    plan = plan.noted(*loaded.resize(plan, _last.record.plan.env if _last else {}, _resized))
    was_watched = bool(_last and _last.is_watched)
    if options.watch != "never" and not was_watched:
        start_watcher(os.getpid(), os.environ, options)
    has_a_lease = any(limit.name == LEASE_LIMIT for limit in plan.limits)
    _last = _Placed(
        record=record,
        record_path=path,
        mask_before=mask_before,
        env_before={name: env.get(name) for name in plan.env},
        cores=options.given.get("cores") if has_a_lease else None,
        is_watched=was_watched or options.watch != "never",
    )
    return AppliedPlan(plan)


def _without_command(plan: Plan) -> Plan:
    return plan._replace(command=(), typed_command=())


def _policy() -> tuple[str, frozenset[int]] | None:
    """Return the calling thread's memory policy, or None where it can be neither read nor set."""
    try:
        from numalaunch_native import Numa  # it needs ctypes, which some Pythons lack

        return Numa().get_policy()
    except (OSError, ImportError):
        return None


def _set_policy(policy: tuple[str, frozenset[int]] | None) -> None:
    if policy and policy != _policy():
        from numalaunch_native import Numa

        with suppress(OSError, ValueError):
            Numa().set_policy(*policy)


def _mask() -> CpuSet:
    return CpuSet.parse(LiveReader().ask("affinity") or "")


def _set_mask(thread: int, mask: CpuSet) -> None:
    """Set a thread's mask, unless the thread has ended or the system refuses, which `apply_affinity` reports."""
    with suppress(OSError, AttributeError):
        os.sched_setaffinity(thread, mask)


def _give_all_threads(mask: CpuSet) -> None:
    done: set[int] = set()
    for _ in range(_MOST_PASSES):
        threads = set(thread_ids(LiveReader(), os.getpid())) - done
        if not threads:
            return
        for thread in threads:
            _set_mask(thread, mask)
        done |= threads
