"""Say where a program will not follow the plan's thread count: it has no knob for one, or its command sets another."""

from collections.abc import Iterator, Mapping

from ..command.installation import Installation
from ..model.machine import Machine, cpus_of
from ..model.notes import Harm, Note, info, warning
from ..model.options import Given, Options
from ..model.parsers import natural
from ..model.plan import Placement, Rank
from .libraries import LIBRARIES, Library, Scope

NO_KNOB = "no-thread-knob"


def cpus_of_a_rank(placement: Placement, machine: Machine, options: Options) -> int:
    """Return how many CPUs one rank can keep busy, SMT siblings included."""
    budget = min(options.num_cpus or machine.quota or len(placement.allowed), len(placement.allowed))
    return max(1, min(len(placement.affinity) // len(placement.ranks), int(budget / len(placement.shares))))


def cpus_of_its_cores(rank: Rank, placement: Placement) -> int:
    """Return how many CPUs a pinned rank's cores have, SMT siblings included."""
    return len(cpus_of(core for core in placement.cores if not rank.cpus.isdisjoint(core.cpus)))


def too_many_threads(given: Given | None, fitting: int) -> list[Note]:
    """Warn of a flag that asks for more threads than fit, or for as many as the host has."""
    if given is None or 0 < (natural(given.text) or 0) <= fitting:
        return []
    message = f"{given} overrides the {fitting} threads that fit; remove it, or set {given.source} to {fitting}"
    return [warning("too-many-threads", message, Harm.COUNT_OVERRIDDEN)]


def libraries_without_a_knob(
    installation: Installation, env: Mapping[str, str], placement: Placement, machine: Machine, options: Options
) -> Iterator[Note]:
    """Name the installed libraries that would not follow the plan, for a program that may load any of them."""
    threads = min(rank.threads for rank in placement.ranks)
    fitting = cpus_of_a_rank(placement, machine, options)
    has_less_than_the_host = fitting < max(len(machine.all_cpus), machine.host_cpu_count)
    may_use_the_whole_mask = not placement.pinned or len(placement.shares) == 1
    mask_is_too_wide = may_use_the_whole_mask and fitting < len(placement.affinity)
    if not has_less_than_the_host:
        return
    for library in LIBRARIES:
        if not (library.by_hand and _is_out_of_reach(library, installation, env)):
            continue
        if library.ignores_mask:
            problem = "reads no thread variable, and pins a thread to each core of the host, also outside a mask"
        elif threads < library.low_default:
            problem = f"starts {library.low_default} threads, and its variable is not safe for every program"
        elif mask_is_too_wide and not library.low_default:
            problem = f"reads no thread variable, and starts threads for all of CPUs {placement.affinity.brief()}"
        else:
            continue
        yield info(NO_KNOB, f"the installed {library.name} {problem}; {library.by_hand.format(threads)}", logged=True)


def _is_out_of_reach(library: Library, installation: Installation, env: Mapping[str, str]) -> bool:
    """Return whether a release of the library is installed that gets no count from the launcher."""
    releases = [release for release in map(installation.release, library.packages) if release]
    if library.scope is Scope.OWN_PROGRAMS:
        return bool(releases) and library.variable not in env
    return any(not library.variable or release.number < library.first_release for release in releases)
