"""Check the bind list that the user wrote, and build the placement around it."""

from __future__ import annotations

from dataclasses import replace

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.machine import Core, cpus_of, nodes_of
from ..model.options import Options
from ..model.phrases import plural
from ..model.plan import OwnList, Placement, Workload, info, warning
from .shares import cores_within, divide_share


def place_own_list(
    own: OwnList, cores: tuple[Core, ...], workload: Workload, options: Options, shared: str
) -> Placement:
    """`shared` says why others run on these CPUs too, if they do."""
    allowed = cpus_of(cores)
    listed = _check(own, workload.ranks, allowed)

    def with_siblings(cpus: CpuSet) -> CpuSet:
        return cpus_of(core for core in cores if not cpus.isdisjoint(core.cpus))

    ranks = []
    free = allowed - listed
    for group in own.groups:
        share = sorted(cores_within(cores, group), key=lambda core: core.cpus[0])
        rank = divide_share(share, workload, options, options.reserve or 0, width=len(group))
        reserved, store = (part | (with_siblings(part) & free) for part in (rank.reserved, rank.store))
        free -= reserved | store
        ranks.append(replace(rank, reserved=reserved, store=store))
    homes = nodes_of(cores_within(cores, listed))
    affinity = with_siblings(listed) if options.replica[1] > 1 else cpus_of(c for c in cores if c.node in homes)
    notes = [info("own-list", f"the bind list in {own.given.source} is kept")]
    if shared:
        message = (
            f"{shared}, so every container with {own.given} computes on the same CPUs; "
            "unset it, or pass --pin always if these CPUs are this server's alone"
        )
        notes.append(warning("own-list-on-shared-cpus", message))
    return Placement(True, allowed, affinity, tuple(ranks), cores=cores, shares=tuple(ranks), notes=tuple(notes))


def _check(own: OwnList, ranks: int, allowed: CpuSet) -> CpuSet:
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
