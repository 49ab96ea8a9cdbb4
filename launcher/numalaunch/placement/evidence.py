"""How far the launcher may go with a program. Each change needs a reason: a limit, a known engine or an option."""

from ..model.machine import Machine
from ..model.options import Options
from ..model.workload import Workload

# These say how the launcher behaves, and nothing about where the program should run.
_NO_EVIDENCE = frozenset({"quiet", "verbose", "strict", "hook", "settings"})


def is_bystander(machine: Machine, workload: Workload, options: Options) -> bool:
    """Return whether the program is unknown, and neither a limit nor an option gives a reason to change it."""
    has_an_option = not options.given.keys() <= _NO_EVIDENCE
    return workload.kind == "unknown" and not machine.is_limited and not has_an_option


def asks_for_a_part(options: Options) -> bool:
    """Return whether an option asks for a place that is narrower than the allowed CPUs."""
    return (
        options.replica[1] > 1
        or options.device not in ("auto", "cpu")
        or options.span not in (None, "all")
        or options.pin == "node"
    )


def keeps_every_cpu(machine: Machine, workload: Workload, options: Options) -> bool:
    """Return whether the program keeps its whole mask and gets no memory policy.

    That is so if it may compute anywhere. It is also so among neighbours, who would all be narrowed to the same socket.
    """
    if asks_for_a_part(options):
        return False
    cpus_are_its_own = options.cpus is not None or options.pin == "always"
    is_among_neighbours = machine.has_neighbours and not cpus_are_its_own
    return workload.binding.may_compute_anywhere or (workload.kind == "masked" and is_among_neighbours)


def keeps_whole_mask(machine: Machine, workload: Workload, options: Options) -> bool:
    """Return whether the launcher takes no allowed CPU from the program, apart from isolated ones."""
    only_takes_counts = workload.kind in ("unknown", "counted") and not asks_for_a_part(options)
    return only_takes_counts or keeps_every_cpu(machine, workload, options)
