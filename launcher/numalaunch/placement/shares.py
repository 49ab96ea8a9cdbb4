"""Divide cores into equal shares, one for each rank of each replica, and a share into its parts."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.machine import UNKNOWN_NODE, Core, Machine, cpus_of, nodes_of
from ..model.options import SPANS, CoreType, Options, Span
from ..model.phrases import plural
from ..model.plan import Rank
from ..model.workload import OwnList, Workload

Cores = Sequence[Core]

# A choice that reaches this part of the best one counts as equally good, so that another merit can decide. A share
# stays within one node, for example, if that gives it at least 80% of the cores that a wider area would.
GOOD_ENOUGH = 0.8
# A core is slow under this part of the fastest core's capacity. The margin keeps cores of one kind together where
# some of them boost a little higher.
_SLOW_BELOW = 0.8
# The fast cores compute alone only if they are at least this part of all cores. With fewer, too much would lie idle.
_LEAST_FAST_PART = 0.25
# On a core with at least this many SMT siblings, as on POWER, this many compute. On other cores only one does.
_WIDE_SMT = 4


class _Spread(NamedTuple):
    """This is one way to spread the shares over domains, which are nodes, sockets or the whole machine."""

    domains: list[Cores]
    # How many shares each domain holds, and the cores in each share.
    taken: list[int]
    size: int


def cores_within(cores: Iterable[Core], cpus: CpuSet) -> tuple[Core, ...]:
    """Cut cores down to some CPUs, and order them by node, L3 group and id, so that neighbours are close."""
    kept = []
    for core in cores:
        if cpus.issuperset(core.cpus):
            kept.append(core)
        elif not cpus.isdisjoint(core.cpus):
            kept.append(core._replace(cpus=tuple(cpu for cpu in core.cpus if cpu in cpus)))
    kept.sort(key=lambda core: core.cpus[0])

    first_cpu_of_cache: dict[int | None, int] = {}
    for core in kept:
        first_cpu_of_cache.setdefault(core.cache, core.cpus[0])

    def node_and_group(core: Core) -> tuple[int, int]:
        group = core.cpus[0] if core.cache is None else first_cpu_of_cache[core.cache]
        return core.node, group

    return tuple(sorted(kept, key=node_and_group))


def split_by_speed(cores: Cores, core_type: CoreType, count: int) -> tuple[Cores, Cores]:
    """Return the cores that compute, and the slow ones that are left to serve as the reserve.

    Threads that work in step wait for the slowest. So by default only the fast cores compute, provided that they are
    a fair part of all and that each of the `count` ranks gets one.
    """
    least = _SLOW_BELOW * max((core.capacity for core in cores), default=0)
    fast = [core for core in cores if core.capacity >= least]
    slow = [core for core in cores if core.capacity < least]
    has_enough_fast = len(fast) >= _LEAST_FAST_PART * len(cores) and len(fast) >= count
    uses_only_fast = core_type == "performance" or (core_type == "auto" and has_enough_fast)
    if fast and uses_only_fast:
        return fast, slow
    return cores, []


def share_out(
    machine: Machine,
    cores: Cores,
    count: int,
    span: Span,
    most: int,
    *,
    memory_nodes: CpuSet,
    equal: bool,
    covers_all: bool = False,
) -> list[Cores]:
    """Make `count` shares of at most `most` cores, each within the narrowest kind of domain that wastes little.

    A wider kind is taken only if the narrower gives a share under GOOD_ENOUGH of the cores that the best gives.
    With `covers_all`, a kind of domain is passed over if one of its domains would hold no share.
    """
    candidates = []
    for level in SPANS[: SPANS.index(span) + 1]:
        spread = _spread_over(_domains(machine, cores, level), count, most, memory_nodes)
        if all(spread.taken) or not covers_all or level == span:
            candidates.append(spread)
    best = max(spread.size for spread in candidates)
    chosen = next(spread for spread in candidates if spread.size >= GOOD_ENOUGH * best)

    shares = []
    for domain, holds in zip(chosen.domains, chosen.taken, strict=True):
        # Unequal shares take in turn the cores that equal ones would leave over.
        used = chosen.size * holds if equal else min(len(domain), most * holds)
        each, extra = divmod(used, holds or 1)
        starts = [index * each + min(index, extra) for index in range(holds + 1)]
        shares += [domain[start:end] for start, end in pairwise(starts)]
    return shares


def _spread_over(domains: list[Cores], count: int, most: int, memory_nodes: CpuSet) -> _Spread:
    """Put each share in turn into the domain that has the most room for it. Of equal ones, one with memory wins."""
    taken = [0] * len(domains)
    indices = sorted(range(len(domains)), key=lambda index: memory_nodes.isdisjoint(nodes_of(domains[index])))
    for _ in range(count):
        taken[_roomiest(domains, taken, indices)] += 1
    return _Spread(domains, taken, _share_size(domains, taken, most))


def share_near(machine: Machine, cores: Cores, homes: Sequence[int], most: int) -> list[Cores]:
    """Put share i on node homes[i], or on the nearest node with a core to spare.

    Shares whose home is unknown fill the emptiest nodes.
    """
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
        culprit = options.given["reserve" if reserve else "store-cores"]
        size = plural(len(share), "core")
        if reserve and fixed_store:
            size += f", {fixed_store} of them for the store"
        raise LaunchError(f"{culprit} leaves no core to compute: a rank has {size}; lower it, or allow more CPUs")
    reserved_from = len(share) - reserve
    store = reserved_from // 2 if wanted == "half" else fixed_store
    store_from = reserved_from - store
    cpus = CpuSet(cpu for core in share[:store_from] for cpu in core.cpus[: width or _compute_width(core, options)])
    return Rank(
        len(cpus) if workload.threads.from_list else workload.threads.within(len(cpus)),
        cpus,
        reserved=cpus_of([*share[reserved_from:], *slow]),
        store=cpus_of(share[store_from:reserved_from]),
    )


def _compute_width(core: Core, options: Options) -> int:
    """Return how many of a core's SMT siblings compute."""
    if options.threads_per_core:
        return options.threads_per_core
    return _WIDE_SMT if len(core.cpus) >= _WIDE_SMT else 1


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
        key = ("node", core.node)
        node = machine.nodes.get(core.node)
        if level == "socket" and node and node.package is not None:
            key = ("package", node.package)
        groups.setdefault(key, []).append(core)
    return list(groups.values())


def _roomiest(domains: Sequence[Cores], taken: Sequence[int], indices: Iterable[int]) -> int:
    """Return the index of the domain whose shares would be the largest if it took one more."""
    return max(indices, key=lambda index: len(domains[index]) / (taken[index] + 1))


def _share_size(domains: Sequence[Cores], taken: Sequence[int], most: int) -> int:
    """Return the size of an equal share, which the most crowded domain sets."""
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
