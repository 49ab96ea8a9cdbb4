"""Divide the allowed cores among the ranks of all replicas, and decide whether those are pinned."""

from collections.abc import Iterator, Sequence

from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.machine import cpus_of, nodes_of
from ..model.notes import Harm, Note, info, warning
from ..model.options import Options
from ..model.phrases import plural
from ..model.plan import Rank
from ..model.workload import OwnList, Workload
from .division import Division
from .nodes import nodes_of_replicas, shares_near_devices
from .question import Question
from .shares import GOOD_ENOUGH, Cores, check_own_list, cores_within, divide_share, share_out, split_by_speed

# The part of the cores that may stay in no share without a warning.
_TOLERATED_IDLE = 0.25


class Divider:
    """This is one division in the making. `divide` narrows its cores step by step, and collects the notes."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self.machine = question.machine
        self.workload = question.workload
        self.options = question.options
        self.binding = question.workload.binding
        self.allowed = question.allowed
        self.replicas = question.replicas
        self.share_count = question.share_count
        self.cores = question.allowed_cores
        self.share_cores: Sequence[Cores] = ()
        self.replica_nodes: Sequence[CpuSet] = ()
        self.notes: list[Note] = []

    def divide(self) -> Division:
        """Make the shares of all replicas."""
        if not self.workload.ranks:
            return self._division([], pinned=False)
        if self.binding.own_list and self.options.pin != "never":
            return self._around_own_list(self.binding.own_list)

        wants_pins = self._wants_pins()
        pins_each_thread = self.binding.pins_threads and (wants_pins or self.binding.must_pin)
        if self.machine.isolated and not pins_each_thread:
            self._leave_out_isolated()
        if self.options.pin == "node":
            self._keep_to_one_node_each()
        computing, slow = split_by_speed(self._wanted_cores(), self.options.core_type, self.share_count)
        pinned = self._can_pin(wants_pins, len(computing))

        why_shared = self.question.why_shared
        if why_shared and not self.machine.ignores_masks:
            self.notes.append(info("shared-cpus", f"{why_shared}, so {self._outcome_of_sharing(pinned)}"))
        self.notes += self._divided_quota()
        if not pinned:
            return self._division(self._unpinned_shares(), pinned=False)
        largest = max(1, self._budget() // self.share_count) if why_shared else len(self.cores)
        return self._division(self._pinned_shares(computing, slow, largest), pinned=True)

    def _division(self, shares: Sequence[Rank], *, pinned: bool) -> Division:
        return Division(
            pinned, self.cores, tuple(shares), self.share_cores, self.replica_nodes, notes=tuple(self.notes)
        )

    def _wants_pins(self) -> bool:
        """Return whether the user asks for pins, or the CPUs look like this server's own."""
        if self.options.pin == "always":
            return True
        if self.machine.ignores_masks:  # a mask or a bind list then only carries a count
            return bool(self.binding.must_pin)
        cpus_are_its_own = self.machine.leased or not self.question.why_shared
        return self.options.pin == "auto" and cpus_are_its_own

    def _can_pin(self, wants_pins: bool, cores: int) -> bool:
        """Settle whether the ranks are pinned, and note why where that is not as wanted."""
        would_need_a_core_each = self.options.pin != "never" or bool(self.binding.must_pin)
        if self.share_count > cores and would_need_a_core_each:
            self._report_too_few(cores)
            return False
        if self.binding.must_pin and not wants_pins:
            self.notes.append(warning("cannot-unpin", self.binding.must_pin))
            return True
        return wants_pins

    def _outcome_of_sharing(self, pinned: bool) -> str:
        """Say what becomes of a server on shared CPUs."""
        if not pinned:
            return "no thread is pinned; --pin always overrides this"
        binding = self.binding
        if binding.pins_threads or binding.narrows_mask or self.share_count > 1:
            return "only that many cores are pinned"
        return "it is planned for that many cores, but keeps its mask"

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
        """Choose each replica's node for --pin node, and drop the cores of the other nodes."""
        cores = self._wanted_cores()
        budget = self._budget()
        self.replica_nodes = nodes_of_replicas(self.machine, cores, budget, self.replicas, self.question.devices)
        self.cores = tuple(core for core in self.cores if any(core.node in nodes for nodes in self.replica_nodes))

    def _budget(self) -> int:
        """Return how many threads all ranks together can keep busy."""
        if self.options.num_cpus:
            return int(self.options.num_cpus)
        width = self.options.threads_per_core or 1
        cores = sum(min(width, len(core.cpus)) for core in self.cores)
        quota = self.machine.quota or cores
        if self.workload.threads.two_above < quota < 2 and self.options.pin != "always":
            quota = 2
        return int(min(cores, quota, (self.machine.core_count or cores) * width))

    def _wanted_cores(self) -> Cores:
        """Return the cores of the chosen nodes. A choice that misses most of the cpuset was made for the whole host."""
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
        if self.workload.independent:  # such workers share cores as a matter of course
            note = note._replace(level="info", logged="never")
        self.notes.append(note)

    def _reserve_of(self, cores: int) -> int:
        """Return the reserve of a share of this size. An inherited one shrinks to leave most of the share computing."""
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
        reserve = 0
        if not self._fills_two_cores(size, largest):
            reserve = max(0, self._reserve_of(size + slow_each) - slow_each)
        slow = slow[len(slow) - slow_each * count :]
        ranks = []
        for index, cores in enumerate(self.share_cores):
            slow_reserve = slow[index * slow_each : (index + 1) * slow_each]
            ranks.append(divide_share(cores, self.workload, self.options, reserve, slow_reserve))
        idle = len(computing) - sum(map(len, self.share_cores))
        leaves_many_idle = idle > _TOLERATED_IDLE * len(computing)
        if leaves_many_idle and not self.question.devices and size < largest:
            self.notes.append(_idle_cores(idle, computing, self.workload, self.options))
        return ranks

    def _fills_two_cores(self, size: int, largest: int) -> bool:
        """Return whether a share of two cores, which is all of its mask, computes on both and reserves none."""
        divided_by_user = self.options.reserve is not None or self.options.store_cores
        is_alone = largest >= len(self.cores) and not self.machine.isolated
        return self.workload.threads.fills_two_cores and size == 2 and is_alone and not divided_by_user

    def _choose_cores(self, computing: Cores, largest: int) -> list[Cores]:
        """Return the cores of each share. A sole rank that wants more than its area holds gets them all."""
        count = self.share_count
        workload = self.workload
        if self.question.devices and not self.question.keeps_every_cpu:
            shares = shares_near_devices(self.machine, workload, self.question.devices, computing, count, largest)
        else:
            span = "all" if self.question.keeps_every_cpu else self.options.span or workload.span
            equal = not workload.independent
            covers_all = self.question.keeps_whole_mask and largest >= len(computing)
            memory = self.options.mem_nodes or self.machine.usable_nodes
            shares = share_out(
                self.machine, computing, count, span, largest, memory_nodes=memory, equal=equal, covers_all=covers_all
            )
        chosen_by_user = self.options.span or isinstance(self.options.device, tuple)
        wants_more = len(shares[0]) < workload.threads.wanted and not chosen_by_user
        if count == 1 and (wants_more or self.question.keeps_every_cpu):
            return [computing[:largest]]
        return shares

    def _around_own_list(self, own: OwnList) -> Division:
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
        self._note_own_list(own)
        return self._division(ranks, pinned=True)._replace(own_mask=affinity)

    def _note_own_list(self, own: OwnList) -> None:
        """Say that the user's list is kept, and warn if other containers probably have the same one."""
        self.notes.append(info("own-list", f"the bind list in {own.given.source} is kept"))
        why_shared = self.question.why_shared
        cpus_are_its_own = self.options.pin == "always" or self.machine.leased
        if why_shared and self.machine.quota and not cpus_are_its_own:
            message = (
                f"{why_shared}, so every container with {own.given} computes on the same CPUs; "
                "unset it, or pass --pin always if these CPUs are this server's alone"
            )
            self.notes.append(warning("own-list-on-shared-cpus", message))

    def _with_siblings(self, cpus: CpuSet) -> CpuSet:
        return cpus_of(core for core in self.cores if not cpus.isdisjoint(core.cpus))


def _idle_cores(idle: int, computing: Cores, workload: Workload, options: Options) -> Note:
    """Warn of cores that are in no share, and name a layout that would fill them."""
    nodes = len(nodes_of(computing))
    if nodes == 1 or (options.span or workload.span) == "all":
        remedy = f"choose a number of ranks or replicas that divides {len(computing)}"
    else:
        remedy = f"to fill the {nodes} nodes, run {_layout_for(nodes, workload)}, or pass --span all"
    return warning("idle-cores", f"{idle} of {len(computing)} cores are in no rank's share; {remedy}")


def _layout_for(nodes: int, workload: Workload) -> str:
    """Name the ranks or replicas that fill the nodes. A server's ranks must divide its attention heads evenly."""
    if not workload.lockstep:
        return f"{nodes} replicas"
    if not workload.heads:
        return f"{nodes} replicas, or {nodes} ranks if the model's attention heads divide by {nodes}"
    ranks = max(count for count in range(1, nodes + 1) if nodes % count == 0 and workload.heads % count == 0)
    if ranks == nodes:
        return f"{nodes} ranks or replicas"
    layout = f"{nodes} replicas" if ranks == 1 else f"{nodes // ranks} replicas of {ranks} ranks"
    return f"{layout} (the model's {workload.heads} attention heads do not divide by {nodes})"
