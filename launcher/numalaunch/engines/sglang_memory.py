"""Keep the memory that SGLang's CPU ranks take for themselves within what each can have."""

from __future__ import annotations

from dataclasses import replace

from ..model.machine import Machine, nodes_of
from ..model.phrases import gibibytes
from ..model.plan import Harm, Placement, Translation, Workload, info, warning
from ..placement.room import rooms
from .binding import BindingEngine
from .flags import decimal

_FLAG = "mem-fraction-static"
_DEFAULT_FRACTION = 0.95  # of a server with a bind list
_HEADROOM = 0.9


def with_budget(
    sglang: BindingEngine, translation: Translation, placement: Placement, machine: Machine, workload: Workload
) -> Translation:
    """A rank's cache is (fraction * free memory - all the weights on this host) / nodes."""
    room = min(rooms(placement, machine), key=lambda room: room.size, default=None)
    free, nodes = _as_sglang_counts(sglang, placement, machine)
    if room is None or not free:
        return translation
    weights = workload.memory.weight_bytes

    def fraction_for(size: float) -> float:
        return ((size - weights) * nodes + weights * len(placement.ranks)) / free

    given = sglang.flags.get(_FLAG)
    if (decimal(given.text) if given else _DEFAULT_FRACTION) <= fraction_for(room.size) or weights >= room.size:
        return translation
    fitting = f"{max(1, int(1000 * fraction_for(weights + (room.size - weights) * _HEADROOM))) / 1000:g}"
    problem = f"each rank would take more than the {gibibytes(room.size)} that it can have of {room}"
    if given or not sglang.can_edit_command():
        note = warning("memory-does-not-fit", f"{problem}; pass --{_FLAG} {fitting} or less", Harm.OUT_OF_MEMORY)
        return replace(translation, notes=(*translation.notes, note))
    note = info(
        "cache-size", f"added --{_FLAG} {fitting}, since {problem}; pass it yourself for another size", logged=True
    )
    return replace(translation, args=sglang.flags.replaced(_FLAG, fitting), notes=(*translation.notes, note))


def _as_sglang_counts(sglang: BindingEngine, placement: Placement, machine: Machine) -> tuple[int, int]:
    """The free memory and its divisor. Where it divides by L3 caches instead, which are more, it takes less."""
    free = machine.available or sum(node.available or 0 for node in machine.nodes.values())
    release = sglang.installation.release("sglang")
    if release and (0, 1) < release.number <= (0, 5, 9):
        return free, max(1, sum(bool(node.cpus) for node in machine.nodes.values()))
    in_mask = nodes_of(core for core in placement.cores if not placement.affinity.isdisjoint(core.cpus))
    return min(free, machine.visible_memory_limit or free), len(in_mask)
