"""Decide where glibc must keep freed memory, for a library that one thread would otherwise make slower."""

from collections.abc import Collection

from ..command.allocator import sets_own_thresholds, steady_heap_variables
from ..model.machine import Machine
from ..model.notes import info
from ..model.options import Options
from ..model.plan import Translation
from .base import Engine
from .libraries import LIBRARIES, Library


def libraries_that_may_churn(
    engine: Engine, counted: Collection[str], options: Options, machine: Machine
) -> list[Library]:
    """Return the libraries of these variables that would need a steady heap if we cut them to one thread."""
    # A lease is our own doing, and so says nothing of what the program would have had.
    has_one_cpu = len(machine.allowed) < 2 and not machine.leased
    has_one_thread_anyway = has_one_cpu or 0 < (machine.quota or 0) < 2
    if has_one_thread_anyway or options.allocator != "auto":
        return []
    churning = (library for library in LIBRARIES if library.churns_heap_alone and library.variable in counted)
    # Whoever sets one thread may run many of their own on many CPUs, and those must not share one heap.
    ours = [library for library in churning if engine.preset(library.variable) != 1]
    if ours and sets_own_thresholds(engine.scripts):
        return []
    return ours


def steady_heap_for(engine: Engine, libraries: list[Library], is_hooked: bool) -> Translation:
    """Return the note for the first of these libraries that is installed, and without a hook the variables.

    The hook is the better way, since it changes only the processes that import the library with one thread.
    """
    for library in libraries:
        if engine.installation.has_any_module([library.module]):
            message = f"where {library.name} has one thread, glibc keeps one heap and some freed memory in it"
            note = info("steady-heap", f"{message}; --allocator default leaves that to glibc")
            return Translation({} if is_hooked else steady_heap_variables(engine.env), notes=(note,))
    return Translation()
