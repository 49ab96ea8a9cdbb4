"""The libraries that this process has loaded already: resize their pools, or say that it is too late for them."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ..command.allocator import ALLOCATOR_VARIABLES
from ..engines.libraries import LIBRARIES, Library, Reads
from ..model.machine import Machine
from ..model.notes import Note, info, warning
from ..model.parsers import natural
from ..model.phrases import plural
from ..model.plan import Plan
from ..system.reader import LiveReader
from ..system.tasks import thread_ids
from .heap import has_steady_heap

TOO_LATE = "too-late"


class Pool(NamedTuple):
    """A loaded pool that can be resized. One library may have several, each in a file of its own."""

    library: Library
    name: str
    size: Callable[[], int]
    resize: Callable[[int], object]


class Resized(NamedTuple):
    """The size that `place` gave a pool, and the one that it had before."""

    given: int
    original: int


class Loaded:
    """What this process has loaded at one moment."""

    def __init__(self) -> None:
        maps = LiveReader().text("/proc/self/maps") or ""
        self.libraries = [library for library in LIBRARIES if library.is_mapped(maps) or library.module in sys.modules]
        self.pools = [*_pools_with_own_calls(self.libraries), *_pools_of_threadpoolctl(self.libraries)]
        # Read now, since some pools choose their size on first use, and resizing PyTorch's also resizes OpenMP's.
        self.sizes = {pool.name: pool.size() for pool in self.pools}

    def too_late(self, plan: Plan, machine: Machine) -> Iterator[Note]:
        """Name the parts of a plan that can no longer take effect. Ask before its variables are set."""
        changes = {name: value for name, value in plan.env.items() if value and value != os.environ.get(name)}
        resizable = {pool.library for pool in self.pools}
        for library in self.libraries:
            if library.variable in changes and library not in resizable:
                yield from _missed_variable(library, plan, machine)
        if self.misses_places(plan):
            message = "OpenMP is already loaded, so its threads are not pinned; call place() before importing it"
            yield warning(TOO_LATE, message)
        if not changes.keys().isdisjoint(ALLOCATOR_VARIABLES) and not has_steady_heap(plan.env):
            message = "only child processes get the allocator; start this one through numalaunch --allocator"
            yield warning(TOO_LATE, message)
        if plan.memory.policy != "none" and (others := len(thread_ids(LiveReader(), os.getpid())) - 1) > 0:
            message = f"the memory policy misses {plural(others, 'thread')} that ran before place(); call it earlier"
            yield info(TOO_LATE, message, logged=True)
        if _has_children():
            message = "child processes that already run keep their CPUs and their counts; call place() before them"
            yield info(TOO_LATE, message, logged=True)

    def misses_places(self, plan: Plan) -> bool:
        """Return whether the plan pins threads through a variable that OpenMP has read already."""
        has_openmp = any(library.threadpoolctl == "openmp" for library in self.libraries)
        return has_openmp and plan.env.get("OMP_PLACES") not in (None, os.environ.get("OMP_PLACES"))

    def resize(self, plan: Plan, earlier: Mapping[str, str | None], resized: dict[str, Resized]) -> list[Note]:
        """Give each pool its count, unless the program has chosen a lower one. Return a warning for each that fails.

        `earlier` holds the variables of the last call, with which a pool may have been loaded since. `resized` holds
        what the calls have done so far, and is brought up to date.
        """
        notes = []
        for pool in self.pools:
            count = _count_of(pool.library, plan.env)
            if not count:
                continue
            own = _own_size(self.sizes[pool.name], resized.get(pool.name), _count_of(pool.library, earlier))
            target = min(count, own or count)
            pool.resize(target)
            resized[pool.name] = Resized(target, own)
            if pool.size() > target:
                message = f"{pool.library.name} keeps {pool.size()} threads; call place() before importing it"
                notes.append(warning(TOO_LATE, message))
        return notes


def _own_size(size: int, last: Resized | None, earlier_count: int) -> int:
    """Return the size that a pool would have without `place`, or 0 if it has never had one."""
    if last:
        return last.original if size == last.given else size
    return 0 if size == earlier_count else size


def _count_of(library: Library, variables: Mapping[str, str | None]) -> int:
    return natural((variables.get(library.variable) or "").partition(",")[0]) or 0


def _missed_variable(library: Library, plan: Plan, machine: Machine) -> Iterator[Note]:
    setting = f"{library.variable}={plan.env[library.variable]}"
    is_a_cut = _count_of(library, plan.env) < min(len(machine.allowed), int(machine.quota or len(machine.allowed)))
    if library.reads is Reads.ONCE and is_a_cut:
        message = f"{library.name} is already loaded and will not read {setting}; call place() before importing it"
        yield warning(TOO_LATE, message)
    elif library.reads is Reads.FOR_EACH_MODEL:
        message = f"{library.name} is already loaded, so {setting} holds only if it has not yet started its threads"
        yield info(TOO_LATE, message, logged=True)


def _pools_with_own_calls(libraries: list[Library]) -> Iterator[Pool]:
    for library in libraries:
        calls = library.calls
        module = calls and sys.modules.get(calls.module)
        # A module that is still being imported may lack them.
        if calls and hasattr(module, calls.get) and hasattr(module, calls.set):
            yield Pool(library, library.name, getattr(module, calls.get), getattr(module, calls.set))


def _pools_of_threadpoolctl(libraries: list[Library]) -> Iterator[Pool]:
    by_name = {library.threadpoolctl: library for library in libraries if library.threadpoolctl}
    if not by_name:
        return
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:  # the zipapp does not carry it
        return
    for each in ThreadpoolController().lib_controllers:
        if each.internal_api in by_name and each.get_num_threads():
            yield Pool(by_name[each.internal_api], each.filepath, each.get_num_threads, each.set_num_threads)


def _has_children() -> bool:
    """Return whether the process has any child. It leaves one that has ended for the program to reap."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (ChildProcessError, AttributeError):
        return False
    return True
