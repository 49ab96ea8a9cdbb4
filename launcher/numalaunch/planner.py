"""Decide where each rank runs. Pure: the same machine, workload and options always give the same placement."""

from __future__ import annotations

from .cpuset import NO_CPUS, CpuSet
from .errors import LaunchError, plural
from .machine import UNKNOWN_NODE, Core, cpus_of, nodes_of
from .memory import place_memory
from .plan import Note, Placement, Rank, info, warning
from .shares import in_order, share_near, share_out, split_by_speed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from .machine import Device, Machine
    from .options import Options
    from .plan import OwnList, Workload


def place(machine: Machine, workload: Workload, options: Options, devices: Sequence[Device] = ()) -> Placement:
    placement = _Planner(machine, workload, options, devices).place()
    return place_memory(placement, machine, workload, options, devices)


class _Planner:
    def __init__(self, machine: Machine, workload: Workload, options: Options, devices: Sequence[Device]) -> None:
        self.machine, self.workload, self.options, self.devices = machine, workload, options, devices
        self.notes: list[Note] = []
        self.allowed = machine.allowed & options.cpus if options.cpus else machine.allowed
        if not self.allowed:
            raise LaunchError(
                f"{options.given['cpus']} has none of the allowed CPUs, {machine.allowed.brief()}; "
                "name some of those, or leave it out"
            )
        self.cores = _within(machine.cores, self.allowed)
        self.replica, self.replicas = options.replica
        self.count = self.replicas * workload.ranks
        self.reserve = workload.reserve if options.reserve is None else options.reserve

    def place(self) -> Placement:
        if not self.workload.ranks:
            return self._placement(False, self.allowed, [])
        if self.workload.own_list and self.options.pin != "never":
            return self._keep(self.workload.own_list)
        reason = self._why_shared()
        pin = self.options.pin == "always" or (self.options.pin == "auto" and not reason)
        computing, spare = split_by_speed(self._wanted_cores(), self.options.core_type, self.count)
        if self.count > len(computing) and (self.options.pin != "never" or self.workload.must_pin):
            self._too_few(len(computing))
            pin = False
        elif not pin and self.workload.must_pin:
            self.notes.append(warning("cannot-unpin", self.workload.must_pin))
            pin = True
        if reason:
            outcome = "only that many cores are pinned" if pin else "nothing is pinned; --pin always overrides this"
            self.notes.append(info("shared-cpus", f"{reason}, so {outcome}"))
        if not pin:
            threads = self._threads(max(1, self._budget() // self.count - self.reserve))
            return self._placement(False, self.allowed, [Rank(threads)] * self.count)
        return self._pin(computing, spare, max(1, self._budget() // self.count) if reason else len(computing))

    def _why_shared(self) -> str:
        """Why others probably run on these CPUs too, and would pin to the same ones."""
        quota = self.machine.quota
        if self.options.num_cpus:
            return f"the CPU budget is {self.options.given['num-cpus']}"
        if quota and quota < len(self.allowed):
            return f"the quota of {quota:g} is below the {len(self.allowed)} allowed CPUs"
        if self.machine.core_count:
            return f"the system reports {plural(self.machine.core_count, 'core')} but no layout"
        return ""

    def _budget(self) -> int:
        if self.options.num_cpus:
            return int(self.options.num_cpus)
        width = self.options.threads_per_core or 1
        cores = sum(min(width, len(core.cpus)) for core in self.cores)
        return int(min(cores, self.machine.quota or cores, (self.machine.core_count or cores) * width))

    def _wanted_cores(self) -> Sequence[Core]:
        nodes = self.workload.only_nodes
        chosen = [core for core in self.cores if nodes and core.node in nodes]
        return chosen if len(chosen) >= self.count else self.cores

    def _too_few(self, cores: int) -> None:
        wanted = plural(self.workload.ranks, "rank") + (f" in each of {self.replicas} replicas" * (self.replicas > 1))
        problem = (
            f"{wanted} cannot have a core each: CPUs {self.allowed.brief()} hold {plural(cores, 'computing core')}"
        )
        if self.workload.lockstep:
            raise LaunchError(f"{problem}, and ranks that share one spin against each other; use fewer, or more CPUs")
        self.notes.append(warning("too-few-cores", f"{problem}, so nothing is pinned; allow more CPUs"))

    def _pin(self, computing: Sequence[Core], spare: Sequence[Core], most: int) -> Placement:
        shares = self._shares(computing, most)
        from_slow = min(self.reserve, len(spare) // self.count)
        slow = spare[len(spare) - from_slow * self.count :]
        ranks = [
            self._carve(share, self.reserve - from_slow, slow[index * from_slow : (index + 1) * from_slow])
            for index, share in enumerate(shares)
        ]
        if self.devices:
            ranks = [rank.replace(device=self._device(index).name) for index, rank in enumerate(ranks)]
        mine = [core for share in shares[self._mine()] for core in share]
        homes = nodes_of(mine)
        affinity = cpus_of(mine if self.replicas > 1 else (core for core in self.cores if core.node in homes))
        affinity |= CpuSet(cpu for rank in ranks[self._mine()] for cpu in rank.reserved)
        idle = len(computing) - sum(map(len, shares))
        if 4 * idle > len(computing) and not self.devices and len(shares[0]) < most:
            self._warn_idle(idle, computing)
        return self._placement(True, affinity, ranks)

    def _shares(self, computing: Sequence[Core], most: int) -> list[Sequence[Core]]:
        if not self.devices:
            return share_out(self.machine, computing, self.count, self.options.span or self.workload.span, most)
        if self.workload.uses_all_devices and self.count == 1:
            present = nodes_of(computing)
            near = {node for device in self.devices for node in self.machine.nearest(device.node, present)}
            shares: list[Sequence[Core]] = [[core for core in computing if core.node in near][:most]]
            self._check_devices([(device, CpuSet(near)) for device in self.devices])
            return shares
        shares = share_near(self.machine, computing, [self._device(index).node for index in range(self.count)], most)
        self._check_devices(
            [(self._device(index), nodes_of(shares[index])) for index in range(self.count)][self._mine()]
        )
        return shares

    def _device(self, share: int) -> Device:
        return self.devices[share % len(self.devices)]

    def _check_devices(self, placed: Sequence[tuple[Device, CpuSet]]) -> None:
        if len(self.machine.nodes) == 1:
            return
        if unknown := {device.name: device.doubt for device, _ in placed if device.node == UNKNOWN_NODE}:
            message = (
                f"the node of {', '.join(unknown)} is unknown ({'; '.join(dict.fromkeys(unknown.values()))}), "
                "so ranks are spread evenly; --cpus can name the CPUs near it"
            )
            self.notes.append(warning("device-node-unknown", message))
        far = (
            f"{device.name} is on node {device.node}, which has no allowed core to spare, so its rank runs on node "
            f"{nodes}; allow CPUs of node {device.node}"
            for device, nodes in placed
            if device.node != UNKNOWN_NODE and device.node not in nodes
        )
        self.notes += [warning("device-not-local", message) for message in dict.fromkeys(far)]

    def _carve(self, share: Sequence[Core], reserve: int, slow: Sequence[Core] = (), width: int = 0) -> Rank:
        """Cut a share into compute cores, then store cores, then reserved cores."""
        wanted = self.options.store_cores
        fixed_store = wanted if isinstance(wanted, int) else 0
        if self.options.reserve is None:
            reserve = max(0, min(reserve, len(share) - fixed_store - 1))
        if reserve + fixed_store >= len(share):
            name, other = ("reserve", fixed_store) if reserve else ("store-cores", 0)
            raise LaunchError(
                f"{self.options.given[name]} leaves no core to compute: a rank has {plural(len(share), 'core')}"
                f"{f', {other} of them for the store' if other else ''}; lower it, or allow more CPUs"
            )
        reserved_from = len(share) - reserve
        store_from = reserved_from - (reserved_from // 2 if wanted == "half" else fixed_store)
        cpus = CpuSet(cpu for core in share[:store_from] for cpu in core.cpus[: width or self._width(core)])
        return Rank(
            len(cpus) if self.workload.counts_from_list else self._threads(len(cpus)),
            cpus,
            reserved=cpus_of([*share[reserved_from:], *slow]),
            store=cpus_of(share[store_from:reserved_from]),
        )

    def _width(self, core: Core) -> int:
        return self.options.threads_per_core or (4 if len(core.cpus) >= 4 else 1)

    def _threads(self, fitting: int) -> int:
        return min(fitting, self.workload.preset_threads or fitting)

    def _warn_idle(self, idle: int, computing: Sequence[Core]) -> None:
        nodes = len(nodes_of(computing))
        remedy = f"run a multiple of {nodes} ranks or replicas to fill the {nodes} nodes, or pass --span all"
        if nodes == 1 or (self.options.span or self.workload.span) == "all":
            remedy = f"choose a number of ranks or replicas that divides {len(computing)}"
        self.notes.append(warning("idle-cores", f"{idle} of {len(computing)} cores are in no rank's share; {remedy}"))

    def _keep(self, own: OwnList) -> Placement:
        listed = _check_own_list(own, self.workload.ranks, self.allowed)
        ranks = []
        free = self.allowed - listed
        for group in own.groups:
            share = sorted(_within(self.cores, group), key=lambda core: core.cpus[0])
            rank = self._carve(share, self.options.reserve or 0, width=len(group))
            reserved = rank.reserved | (self._with_siblings(rank.reserved) & free)
            store = rank.store | (self._with_siblings(rank.store) & free)
            free -= reserved | store
            ranks.append(rank.replace(reserved=reserved, store=store))
        homes = nodes_of(_within(self.cores, listed))
        on_homes = cpus_of(core for core in self.cores if core.node in homes)
        affinity = self._with_siblings(listed) if self.replicas > 1 else on_homes
        self.notes.append(info("own-list", f"the bind list in {own.given.source} is kept"))
        return Placement(True, self.cores, self.allowed, affinity, (*ranks,), (*ranks,), notes=(*self.notes,))

    def _with_siblings(self, cpus: CpuSet) -> CpuSet:
        return cpus_of(core for core in self.cores if not cpus.isdisjoint(core.cpus)) if cpus else NO_CPUS

    def _mine(self) -> slice:
        return slice(self.replica * self.workload.ranks, (self.replica + 1) * self.workload.ranks)

    def _placement(self, pinned: bool, affinity: CpuSet, shares: Sequence[Rank]) -> Placement:
        ranks = tuple(shares[self._mine()])
        return Placement(pinned, self.cores, self.allowed, affinity, ranks, tuple(shares), notes=tuple(self.notes))


def _within(cores: Sequence[Core], cpus: CpuSet) -> tuple[Core, ...]:
    return tuple(
        in_order(
            core if cpus.issuperset(core.cpus) else core.replace(cpus=tuple(cpu for cpu in core.cpus if cpu in cpus))
            for core in cores
            if not cpus.isdisjoint(core.cpus)
        )
    )


def _check_own_list(own: OwnList, ranks: int, allowed: CpuSet) -> CpuSet:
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
