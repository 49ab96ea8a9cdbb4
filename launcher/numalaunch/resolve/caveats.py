"""Say so wherever the server will get something other than what the plan shows, or loses a variable."""

from __future__ import annotations

from collections.abc import Iterator

from ..command.program import Program
from ..model.options import Options
from ..model.plan import Note, Placement, Translation, info, warning


def caveats(placement: Placement, translation: Translation, options: Options, program: Program) -> Iterator[Note]:
    lost = [
        name
        for name, value in translation.env.items()
        if (program.clears_env or name in program.overrides) and program.env.get(name) != value
    ]
    if lost and program.inner_flags is None:
        yield warning(
            "variable-overridden",
            f"the command itself sets or clears {', '.join(lost)} after the launcher has gone; "
            "put numalaunch directly before the server",
        )
    if options.store_cores and not translation.takes_store:
        has_cores = any(rank.store for rank in placement.ranks)
        reason = "only vLLM with UCM takes them" if has_cores else "no core could be set aside; allow more whole CPUs"
        yield warning("store-cores-not-bound", f"{options.given['store-cores']} binds no store thread: {reason}")
    only_masked = translation.enforced_by == "mask" and not translation.binds_workers
    if len(placement.ranks) > 1 and placement.pinned and only_masked:
        yield info("mask-only", "the process mask covers all ranks; nothing holds each rank to its own share")
    if removed := [name for name, value in translation.env.items() if value is None]:
        yield info("removed-variable", f"the plan replaces, and so removes, {', '.join(removed)}")
