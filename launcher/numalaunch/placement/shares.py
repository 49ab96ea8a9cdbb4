"""Divide cores into equal shares, one for each rank of each replica, and a share into its parts."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.machine import UNKNOWN_NODE, Core, Machine, cpus_of
from ..model.options import SPANS, CoreType, Options, Span
from ..model.phrases import plural
from ..model.plan import OwnList, Rank, Workload

Cores = Sequence[Core]

GOOD_ENOUGH = 0.8  # of the best choice, for one that is better in another way
_SLOW_BELOW = 0.8  # of the fastest core's capacity


def cores_within(cores: Iterable[Core], cpus: CpuSet) -> tuple[Core, ...]:
    """The cores cut down to some CPUs, ordered by node, then L3 group, then id, so that neighbours are close."""
    kept = (
        core if cpus.issuperset(core.cpus) else core._replace(cpus=tuple(cpu for cpu in core.cpus if cpu in cpus))
        for core in cores
        if not cpus.isdisjoint(core.cpus)
    )
    by_id = sorted(kept, key=lambda core: core.cpus[0])
    lowest: dict[int | None, int] = {}
    for core in by_id:
        lowest.setdefault(core.cache, core.cpus[0])
    by_id.sort(key=lambda core: (core.node, core.cpus[0] if core.cache is None else lowest[core.cache]))
    return tuple(by_id)


def split_by_speed(cores: Cores, core_type: CoreType, count: int) -> tuple[Cores, Cores]:
    """The cores that compute, and the slow ones that are left to serve as the reserve."""
    least = _SLOW_BELOW * max((core.capacity for core in cores), default=0)
    fast = [core for core in cores if core.capacity >= least]
    enough = 4 * len(fast) >= len(cores) and len(fast) >= count
    if fast and (core_type == "performance" or (core_type == "auto" and enough)):
        return fast, [core for core in cores if core.capacity < least]
    return cores, []


def share_out(
    machine: Machine, cores: Cores, count: int, span: Span, most: int, *, equal: bool, covers_all: bool = False
) -> list[Cores]:
    """Make `count` shares of at most `most` cores, in the finest kind of domain that wastes little.

    With `covers_all`, a kind of domain is passed over if one of its domains would hold no share.
    """
    candidates = []
    for level in SPANS[: SPANS.index(span) + 1]:
        domains = _domains(machine, cores, level)
        taken = [0] * len(domains)
        for _ in range(count):
            taken[_roomiest(domains, taken, range(len(domains)))] += 1
        if all(taken) or not covers_all or level == span:
            candidates.append((_share_size(domains, taken, most), domains, taken))
    best = max(size for size, _, _ in candidates)
    size, domains, taken = next(each for each in candidates if each[0] >= GOOD_ENOUGH * best)
    shares = []
    for domain, holds in zip(domains, taken, strict=True):
        # Unequal shares take in turn the cores that equal ones would leave over.
        used = size * holds if equal else min(len(domain), most * holds)
        each, extra = divmod(used, holds or 1)
        starts = [index * each + min(index, extra) for index in range(holds + 1)]
        shares += [domain[start:end] for start, end in pairwise(starts)]
    return shares


def share_near(machine: Machine, cores: Cores, homes: Sequence[int], most: int) -> list[Cores]:
    """Share i on node homes[i], or on the nearest with a core to spare. Unknown homes fill the emptiest nodes."""
    domains = _domains(machine, cores, "node")
    taken = [0] * len(domains)
    slots = {}
    for share in sorted(range(len(homes)), key=lambda share: _urgency(domains, homes[share])):
        free = {domain[0].node: index for index, domain in enumerate(domains) if taken[index] < len(domain)}
        near = free if homes[share] == UNKNOWN_NODE else machine.nearest(homes[share], free)
        index = _roomiest(domains, taken, [free[node] for node in near])
        slots[share] = index, taken[index]
        taken[index] += 1
    size = _share_size(domains, taken, most)
    return [domains[index][slot * size : (slot + 1) * size] for _, (index, slot) in sorted(slots.items())]


def divide_share(
    share: Cores, workload: Workload, options: Options, reserve: int, slow: Cores = (), width: int = 0
) -> Rank:
    """Cut a share into compute cores, then store cores, then reserved cores."""
    wanted = options.store_cores
    fixed_store = wanted if isinstance(wanted, int) else 0
    if options.reserve is None:
        reserve = max(0, min(reserve, len(share) - fixed_store - 1))
    if reserve + fixed_store >= len(share):
        name, other = ("reserve", fixed_store) if reserve else ("store-cores", 0)
        raise LaunchError(
            f"{options.given[name]} leaves no core to compute: a rank has {plural(len(share), 'core')}"
            f"{f', {other} of them for the store' if other else ''}; lower it, or allow more CPUs"
        )
    reserved_from = len(share) - reserve
    store_from = reserved_from - (reserved_from // 2 if wanted == "half" else fixed_store)
    cpus = CpuSet(cpu for core in share[:store_from] for cpu in core.cpus[: width or _compute_width(core, options)])
    return Rank(
        len(cpus) if workload.threads.from_list else workload.threads.within(len(cpus)),
        cpus,
        reserved=cpus_of([*share[reserved_from:], *slow]),
        store=cpus_of(share[store_from:reserved_from]),
    )


def _compute_width(core: Core, options: Options) -> int:
    """How many of a core's SMT siblings compute."""
    return options.threads_per_core or (4 if len(core.cpus) >= 4 else 1)


def _urgency(domains: Sequence[Cores], home: int) -> int:
    """Order the shares: those that can be at home choose first, and those with no home last."""
    if home == UNKNOWN_NODE:
        return 2
    return 0 if any(domain[0].node == home for domain in domains) else 1


def _domains(machine: Machine, cores: Cores, level: Span) -> list[Cores]:
    """Group the cores by node or by socket, or all in one."""
    if level == "all":
        return [cores]
    groups: dict[tuple[str, int], list[Core]] = {}
    for core in cores:
        package = machine.nodes[core.node].package if level == "socket" and core.node in machine.nodes else None
        groups.setdefault(("node", core.node) if package is None else ("package", package), []).append(core)
    return list(groups.values())


def _roomiest(domains: Sequence[Cores], taken: Sequence[int], indices: Iterable[int]) -> int:
    """The domain whose shares would be the largest if it took one more."""
    return max(indices, key=lambda index: len(domains[index]) / (taken[index] + 1))


def _share_size(domains: Sequence[Cores], taken: Sequence[int], most: int) -> int:
    """The size of an equal share, which the most crowded domain sets."""
    return min(most, *(len(domain) // holds for domain, holds in zip(domains, taken, strict=True) if holds))


def check_own_list(own: OwnList, ranks: int, allowed: CpuSet) -> CpuSet:
    """Return the CPUs of the user's bind list, or refuse one that would crash the engine or stack its ranks."""
    remedy = "or unset it to have one planned"
    if len(own.groups) < ranks:
        raise LaunchError(
            f"{own.given} has {plural(len(own.groups), 'group')} for {ranks} ranks; "
            f"write one for each rank, joined by |, {remedy}"
        )
    listed = NO_CPUS
    for group in own.groups:
        if outside := group - allowed:
            raise LaunchError(
                f"{own.given} names CPUs {outside.brief()} outside the allowed {allowed.brief()}; use those, {remedy}"
            )
        if shared := group & listed:
            raise LaunchError(f"{own.given} gives CPUs {shared.brief()} to two ranks; list each CPU once, {remedy}")
        listed |= group
    return listed
