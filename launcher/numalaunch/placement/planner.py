"""Decide where each rank runs. Pure: the same machine, workload and options always give the same placement."""

import math
from collections.abc import Iterable, Iterator, Sequence

from ..model.cpuset import MAX_ID, CpuSet, union
from ..model.errors import LaunchError
from ..model.machine import Device, Machine, cpus_of, nodes_of
from ..model.options import Options
from ..model.phrases import plural
from ..model.plan import Harm, Note, OwnList, Plan, Rank, Workload, info, warning
from .evidence import keeps_every_cpu, keeps_whole_mask
from .memory import with_memory_nodes, with_memory_policy
from .nodes import beside_devices, nodes_of_replicas, shares_near_devices
from .shares import GOOD_ENOUGH, Cores, check_own_list, cores_within, divide_share, share_out, split_by_speed


def place(
    machine: Machine, workload: Workload, options: Options, devices: Sequence[Device], replicas: Iterable[int]
) -> list[Plan]:
    """Place these replicas, of as many as `options` counts. The machine is divided once for all of them."""
    if keeps_every_cpu(machine, workload, options):
        workload = workload._replace(memory=workload.memory._replace(follows_threads=True))
    planner = _Planner(machine, workload, options, devices)
    all_replicas = with_memory_nodes(planner.divide(), machine, options, workload.ranks)
    placements = (planner.one_replica(all_replicas, index) for index in replicas)
    return [with_memory_policy(placement, machine, workload, options, devices) for placement in placements]


class _Planner:
    def __init__(self, machine: Machine, workload: Workload, options: Options, devices: Sequence[Device]) -> None:
        self.machine, self.workload, self.options, self.devices = machine, workload, options, devices
        self.binding = workload.binding
        self.allowed = machine.allowed & options.cpus if options.cpus else machine.allowed
        if not self.allowed:
            raise LaunchError(
                f"{options.given['cpus']} has none of the allowed CPUs, {machine.allowed.brief()}; "
                "name some of those, or leave it out"
            )
        self.allowed_cores = cores_within(machine.cores, self.allowed)
        self.replicas = options.replica[1]
        self.share_count = self.replicas * workload.ranks
        if self.share_count > MAX_ID:
            raise LaunchError(f"{options.given['replica']} makes over {MAX_ID} ranks in all; lower it")
        self.keeps_every_cpu = keeps_every_cpu(machine, workload, options)
        self.keeps_whole_mask = keeps_whole_mask(machine, workload, options)
        # `divide` narrows the first of these, and fills the others.
        self.cores = self.allowed_cores
        self.share_cores: Sequence[Cores] = ()
        self.replica_nodes: Sequence[CpuSet] = ()  # under --pin node
        self.notes: list[Note] = []

    def divide(self) -> Plan:
        """Make a placement that holds the shares of all replicas."""
        if not self.workload.ranks:
            return self._placement([], pinned=False)
        why_shared = self._why_shared()
        if self.binding.own_list and self.options.pin != "never":
            return self._around_own_list(self.binding.own_list, why_shared)
        cpus_are_its_own = self.machine.leased or not why_shared
        pin = self.options.pin == "always" or (self.options.pin == "auto" and cpus_are_its_own)
        if self.machine.ignores_masks:  # a mask or a bind list then only carries a count
            pin = self.options.pin == "always" or bool(self.binding.must_pin)
        pins_each_thread = self.binding.pins_threads and (pin or self.binding.must_pin)
        if self.machine.isolated and not pins_each_thread:
            self._leave_out_isolated()
        if self.options.pin == "node":
            self._keep_to_one_node_each()
        computing, slow = split_by_speed(self._wanted_cores(), self.options.core_type, self.share_count)
        if self.share_count > len(computing) and (self.options.pin != "never" or self.binding.must_pin):
            self._report_too_few(len(computing))
            pin = False
        elif not pin and self.binding.must_pin:
            self.notes.append(warning("cannot-unpin", self.binding.must_pin))
            pin = True
        if why_shared and not self.machine.ignores_masks:
            self.notes.append(info("shared-cpus", f"{why_shared}, so {self._outcome_of_sharing(pin)}"))
        self.notes += self._divided_quota()
        if not pin:
            return self._placement(self._unpinned_shares(), pinned=False)
        largest = max(1, self._budget() // self.share_count) if why_shared else len(self.cores)
        return self._placement(self._pinned_shares(computing, slow, largest), pinned=True)

    def one_replica(self, all_replicas: Plan, replica: int) -> Plan:
        """Take a replica's ranks from the shares, and give it its mask and its devices."""
        if all_replicas.ranks or not all_replicas.shares:  # the user's own list, or no worker
            return all_replicas
        indices = range(replica * self.workload.ranks, (replica + 1) * self.workload.ranks)
        placement = all_replicas._replace(ranks=tuple(all_replicas.shares[index] for index in indices))
        narrows = placement.pinned and self.binding.narrows_mask and self._why_shared()
        if self.keeps_whole_mask and not narrows:
            return placement._replace(affinity=cpus_of(self.cores))
        notes = list(placement.notes)
        cores = [core for index in indices for core in self.share_cores[index]] if placement.pinned else self.cores
        if placement.pinned and self.replicas > 1:
            notes += _crossed_sockets(self.machine, nodes_of(cores), self.replicas)
        else:
            nodes = self.replica_nodes[replica] if self.replica_nodes and not placement.pinned else nodes_of(cores)
            cores = [core for core in self.cores if core.node in nodes]
        cpus = union(rank.cpus for rank in placement.ranks) if narrows else cpus_of(cores)
        placement = placement._replace(affinity=cpus | placement.reserved, notes=tuple(notes))
        if self.devices and not self.keeps_every_cpu:
            placement = beside_devices(placement, self.machine, self.workload, self.devices, indices, self.share_cores)
        if self.binding.keeps_mask and self.replicas == 1 and not self.replica_nodes:
            return placement._replace(affinity=self.allowed)
        return placement

    def _why_shared(self) -> str:
        """Why others probably run on these CPUs too, and would pin to the same ones."""
        quota = self.machine.quota
        if self.options.num_cpus:
            return f"the CPU budget is {self.options.given['num-cpus']}"
        if quota and quota < len(self.allowed):
            return f"the quota of {quota:g} is below the {len(self.allowed)} allowed CPUs"
        if quota and self.machine.in_shared_pool and "cpus" not in self.options.given:
            return "this pod is not Guaranteed, and other pods run on its CPUs"
        if self.machine.core_count:
            return f"the system reports {plural(self.machine.core_count, 'core')} but no layout"
        return ""

    def _outcome_of_sharing(self, pinned: bool) -> str:
        """Say what becomes of a server on shared CPUs."""
        if not pinned:
            return "no thread is pinned; --pin always overrides this"
        binding = self.binding
        is_held = binding.pins_threads or binding.narrows_mask or self.share_count > 1
        return "only that many cores are pinned" if is_held else "it is planned for that many cores, but keeps its mask"

    def _divided_quota(self) -> Iterator[Note]:
        """Say that --replica takes a part of the quota, which is too little where each replica has its own."""
        quota = self.machine.quota
        quota_is_the_budget = quota and quota < len(self.cores) and not self.options.num_cpus
        if self.replicas > 1 and quota and quota_is_the_budget:
            message = (
                f"--replica divides the quota of {quota:g} among {self.replicas} replicas; "
                f"if each has a quota of its own, leave --replica out or add --num-cpus {quota * self.replicas:g}"
            )
            yield info("quota-divided", message, logged=True)

    def _leave_out_isolated(self) -> None:
        """Drop the isolated CPUs, since the kernel moves no thread to or from them."""
        if floating := cores_within(self.cores, self.allowed - self.machine.isolated):
            self.cores = floating
        elif self.share_count < len(self.cores):
            message = (
                f"CPUs {self.allowed.brief()} are all isolated, so threads that are not pinned stay on one of them; "
                "allow other CPUs, or pin an OpenMP program with --engine openmp"
            )
            self.notes.append(warning("isolated-cpus", message))

    def _keep_to_one_node_each(self) -> None:
        cores, budget = self._wanted_cores(), self._budget()
        self.replica_nodes = nodes_of_replicas(self.machine, cores, budget, self.replicas, self.devices)
        self.cores = tuple(core for core in self.cores if any(core.node in nodes for nodes in self.replica_nodes))

    def _budget(self) -> int:
        """How many threads all ranks together can keep busy."""
        if self.options.num_cpus:
            return int(self.options.num_cpus)
        width = self.options.threads_per_core or 1
        cores = sum(min(width, len(core.cpus)) for core in self.cores)
        quota = self.machine.quota or cores
        if self.workload.threads.two_above < quota < 2 and self.options.pin != "always":
            quota = 2
        return int(min(cores, quota, (self.machine.core_count or cores) * width))

    def _wanted_cores(self) -> Cores:
        """The cores of the chosen nodes. A choice that misses most of the cpuset was made for the whole host."""
        if not (nodes := self.binding.only_nodes):
            return self.cores
        chosen = [core for core in self.cores if core.node in nodes]
        biggest = max(sum(core.node == node for core in self.cores) for node in nodes_of(self.cores))
        return chosen if len(chosen) >= max(self.share_count, GOOD_ENOUGH * biggest) else self.cores

    def _report_too_few(self, cores: int) -> None:
        """Warn that there are more ranks than cores, or refuse ranks that cannot share one."""
        wanted = plural(self.workload.ranks, "rank")
        if self.replicas > 1:
            wanted += f" in each of {self.replicas} replicas"
        problem = (
            f"{wanted} cannot have a core each: CPUs {self.allowed.brief()} hold {plural(cores, 'computing core')}"
        )
        if self.workload.lockstep:
            raise LaunchError(f"{problem}, and ranks that share one spin against each other; use fewer, or more CPUs")
        note = warning("too-few-cores", f"{problem}, so nothing is pinned; allow more CPUs", Harm.RANKS_NOT_APART)
        self.notes.append(note._replace(level="info", logged="never") if self.workload.independent else note)

    def _reserve_of(self, cores: int) -> int:
        """The reserve of a share of this size. An inherited one shrinks to leave most of the share computing."""
        if self.options.reserve is not None:
            return self.options.reserve
        wanted = self.workload.reserve
        if not self.workload.reserve_is_inherited:
            return wanted
        store = self.options.store_cores if isinstance(self.options.store_cores, int) else 0
        fitting = max(1, (cores - store - 1) // 2)
        note = info(
            "reserve-lowered",
            f"the engine's variable reserves {plural(wanted, 'core')} for each rank, too many for its share, so the "
            "reserve is lowered; --reserve sets one that is kept",
            logged=True,
        )
        if wanted > fitting and note not in self.notes:
            self.notes.append(note)
        return min(wanted, fitting)

    def _unpinned_shares(self) -> list[Rank]:
        """Give each rank its part of the budget as a thread count, and under --pin node its node."""
        budget = self._budget() // self.share_count
        for nodes in self.replica_nodes:
            capacity = sum(core.node in nodes for core in self.cores) * (self.options.threads_per_core or 1)
            ranks_there = self.replica_nodes.count(nodes) * self.workload.ranks
            budget = min(budget, capacity // ranks_there)
        threads = self.workload.threads.within(max(1, budget - self._reserve_of(budget)))
        if not self.replica_nodes:
            return [Rank(threads)] * self.share_count
        return [Rank(threads, nodes=nodes) for nodes in self.replica_nodes for _ in range(self.workload.ranks)]

    def _pinned_shares(self, computing: Cores, slow: Cores, largest: int) -> list[Rank]:
        """Give each rank up to `largest` cores of its own, its reserve included. Slow cores are reserved first."""
        count = self.share_count
        reserve = self._reserve_of(min(largest, (len(computing) + len(slow)) // count))
        slow_each = min(reserve, len(slow) // count, largest - 1)
        largest -= slow_each
        self.share_cores = self._choose_cores(computing, largest)
        size = len(self.share_cores[0])
        reserve = 0 if self._fills_two_cores(size, largest) else max(0, self._reserve_of(size + slow_each) - slow_each)
        slow = slow[len(slow) - slow_each * count :]
        ranks = []
        for index, cores in enumerate(self.share_cores):
            slow_reserve = slow[index * slow_each : (index + 1) * slow_each]
            ranks.append(divide_share(cores, self.workload, self.options, reserve, slow_reserve))
        idle = len(computing) - sum(map(len, self.share_cores))
        if 4 * idle > len(computing) and not self.devices and size < largest:
            self.notes.append(_idle_cores(idle, computing, self.workload, self.options))
        return ranks

    def _fills_two_cores(self, size: int, largest: int) -> bool:
        """Whether a share of two cores, which is all of its mask, computes on both and reserves none."""
        divided_by_user = self.options.reserve is not None or self.options.store_cores
        is_alone = largest >= len(self.cores) and not self.machine.isolated
        return self.workload.threads.fills_two_cores and size == 2 and is_alone and not divided_by_user

    def _choose_cores(self, computing: Cores, largest: int) -> list[Cores]:
        """The cores of each share. A sole rank that wants more than its area holds gets them all."""
        count, workload = self.share_count, self.workload
        if self.devices and not self.keeps_every_cpu:
            shares = shares_near_devices(self.machine, workload, self.devices, computing, count, largest)
        else:
            span = "all" if self.keeps_every_cpu else self.options.span or workload.span
            equal = not workload.independent
            covers_all = self.keeps_whole_mask and largest >= len(computing)
            shares = share_out(self.machine, computing, count, span, largest, equal=equal, covers_all=covers_all)
        chosen_by_user = self.options.span or isinstance(self.options.device, tuple)
        wants_more = len(shares[0]) < workload.threads.wanted and not chosen_by_user
        return [computing[:largest]] if count == 1 and (wants_more or self.keeps_every_cpu) else shares

    def _around_own_list(self, own: OwnList, why_shared: str) -> Plan:
        """Place this replica by the bind list that the user wrote. A reserve also takes its unlisted siblings."""
        allowed = cpus_of(self.cores)
        listed = check_own_list(own, self.workload.ranks, allowed)
        has_reserve = self.options.reserve is not None or self.workload.reserve_is_inherited
        free = allowed - listed
        ranks = []
        for group in own.groups:
            cores = sorted(cores_within(self.cores, group), key=lambda core: core.cpus[0])
            reserve = self._reserve_of(len(cores)) if has_reserve else 0
            rank = divide_share(cores, self.workload, self.options, reserve, width=len(group))
            reserved = rank.reserved | (self._with_siblings(rank.reserved) & free)
            store = rank.store | (self._with_siblings(rank.store) & free)
            free -= reserved | store
            ranks.append(rank._replace(reserved=reserved, store=store))
        if self.replicas > 1 or not (self.binding.pins_threads or self.workload.threads.from_list):
            affinity = self._with_siblings(listed)
        else:
            nodes = nodes_of(cores_within(self.cores, listed))
            affinity = cpus_of(core for core in self.cores if core.node in nodes)
        self.notes.append(info("own-list", f"the bind list in {own.given.source} is kept"))
        if why_shared and self.machine.quota and self.options.pin != "always" and not self.machine.leased:
            message = (
                f"{why_shared}, so every container with {own.given} computes on the same CPUs; "
                "unset it, or pass --pin always if these CPUs are this server's alone"
            )
            self.notes.append(warning("own-list-on-shared-cpus", message))
        return self._placement(ranks, pinned=True)._replace(allowed=allowed, affinity=affinity, ranks=tuple(ranks))

    def _with_siblings(self, cpus: CpuSet) -> CpuSet:
        return cpus_of(core for core in self.cores if not cpus.isdisjoint(core.cpus))

    def _placement(self, shares: Sequence[Rank], *, pinned: bool) -> Plan:
        allowed, cores = self.allowed, self.allowed_cores
        return Plan(pinned, allowed, allowed, ranks=(), cores=cores, shares=tuple(shares), notes=tuple(self.notes))


def _idle_cores(idle: int, computing: Cores, workload: Workload, options: Options) -> Note:
    nodes = len(nodes_of(computing))
    if nodes == 1 or (options.span or workload.span) == "all":
        remedy = f"choose a number of ranks or replicas that divides {len(computing)}"
    else:
        remedy = f"to fill the {nodes} nodes, run {_layout_for(nodes, workload)}, or pass --span all"
    return warning("idle-cores", f"{idle} of {len(computing)} cores are in no rank's share; {remedy}")


def _crossed_sockets(machine: Machine, homes: CpuSet, replicas: int) -> Iterator[Note]:
    sockets = {node.package for node in machine.nodes.values()} - {None}
    crossed = {machine.nodes[home].package for home in homes if home in machine.nodes} - {None}
    if len(crossed) > 1:
        better = math.ceil(replicas / len(sockets)) * len(sockets)
        remedy = f"{better} replicas, or fewer ranks in each," if better != replicas else "fewer ranks in each replica"
        yield info(
            "crosses-sockets",
            f"this replica runs on nodes {homes}, which are on different sockets; {remedy} could stay on one each",
        )


def _layout_for(nodes: int, workload: Workload) -> str:
    """Name the ranks or replicas that fill the nodes. A server's ranks must divide its attention heads evenly."""
    if not workload.lockstep:
        return f"{nodes} replicas"
    if not workload.heads:
        return f"{nodes} replicas, or {nodes} ranks if the model's attention heads divide by {nodes}"
    ranks = max(count for count in range(1, nodes + 1) if nodes % count == workload.heads % count == 0)
    if ranks == nodes:
        return f"{nodes} ranks or replicas"
    layout = f"{nodes} replicas" if ranks == 1 else f"{nodes // ranks} replicas of {ranks} ranks"
    return f"{layout} (the model's {workload.heads} attention heads do not divide by {nodes})"
