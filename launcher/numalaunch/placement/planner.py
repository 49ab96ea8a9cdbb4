"""Decide where each rank runs. Pure: the same machine, workload and options always give the same placement."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..model.cpuset import MAX_ID, CpuSet
from ..model.errors import LaunchError
from ..model.machine import Core, Device, Machine, cpus_of, nodes_of
from ..model.options import Options
from ..model.phrases import plural
from ..model.plan import Harm, Note, Placement, Rank, Workload, info, warning
from .advice import crossed_sockets, idle_cores
from .devices import beside_devices, shares_near_devices
from .memory import with_memory_nodes, with_memory_policy
from .one_node import nodes_of_replicas
from .own_list import place_own_list
from .shares import GOOD_ENOUGH, cores_within, divide_share, share_out, split_by_speed


def place(
    machine: Machine, workload: Workload, options: Options, devices: Sequence[Device], replicas: Iterable[int]
) -> list[Placement]:
    """The placements of these replicas, of as many as `options` counts. The machine is divided once for all."""
    if _keeps_every_cpu(workload, options):
        workload = replace(workload, memory=replace(workload.memory, follows_threads=True))
    planner = _Planner(machine, workload, options, devices)
    whole, shares = planner.divide()
    whole = with_memory_nodes(whole, machine, options, workload.ranks)
    parts = (planner.part_of(whole, shares, replica) for replica in replicas)
    return [with_memory_policy(part, machine, workload, options, devices) for part in parts]


def _keeps_every_cpu(workload: Workload, options: Options) -> bool:
    """Whether a program may compute anywhere, and no option asks for a narrower place."""
    narrowed = (
        options.replica[1] > 1
        or options.device not in ("auto", "cpu")
        or options.span not in (None, "all")
        or options.pin == "node"
    )
    return workload.binding.may_compute_anywhere and not narrowed


class _Planner:
    def __init__(self, machine: Machine, workload: Workload, options: Options, devices: Sequence[Device]) -> None:
        self.machine, self.workload, self.options, self.devices = machine, workload, options, devices
        self.notes: list[Note] = []
        self.homes: Sequence[CpuSet] = ()  # under --pin node, the nodes of each replica
        self.allowed = machine.allowed & options.cpus if options.cpus else machine.allowed
        if not self.allowed:
            raise LaunchError(
                f"{options.given['cpus']} has none of the allowed CPUs, {machine.allowed.brief()}; "
                "name some of those, or leave it out"
            )
        self.cores = self.all_cores = cores_within(machine.cores, self.allowed)
        self.keeps_every_cpu = _keeps_every_cpu(workload, options)
        self.replicas = options.replica[1]
        self.count = self.replicas * workload.ranks
        if self.count > MAX_ID:
            raise LaunchError(f"{options.given['replica']} makes over {MAX_ID} ranks in all; lower it")
        self.reserve = workload.reserve if options.reserve is None else options.reserve

    def divide(self) -> tuple[Placement, list[Sequence[Core]]]:
        """A placement with the shares of all replicas, and the cores of each share that the planner chose."""
        if not self.workload.ranks:
            return self._whole(False, []), []
        reason = self._why_shared()
        if self.workload.binding.own_list and self.options.pin != "never":
            shared = reason if self.machine.quota and self.options.pin != "always" else ""
            return place_own_list(self.workload.binding.own_list, self.cores, self.workload, self.options, shared), []
        pin = self.options.pin == "always" or (self.options.pin == "auto" and not reason)
        if self.machine.isolated and not (
            self.workload.binding.pins_threads and (pin or self.workload.binding.must_pin)
        ):
            self._leave_out_isolated()
        if self.options.pin == "node":
            self.homes = nodes_of_replicas(
                self.machine, self._wanted_cores(), self._budget(), self.replicas, self.devices
            )
            self.cores = tuple(core for core in self.cores if any(core.node in home for home in self.homes))
        computing, spare = split_by_speed(self._wanted_cores(), self.options.core_type, self.count)
        if self.count > len(computing) and (self.options.pin != "never" or self.workload.binding.must_pin):
            self._too_few(len(computing))
            pin = False
        elif not pin and self.workload.binding.must_pin:
            self.notes.append(warning("cannot-unpin", self.workload.binding.must_pin))
            pin = True
        if reason:
            outcome = "only that many cores are pinned" if pin else "no thread is pinned; --pin always overrides this"
            self.notes.append(info("shared-cpus", f"{reason}, so {outcome}"))
        if not pin:
            return self._whole(False, self._unpinned_shares()), []
        return self._pin(computing, spare, max(1, self._budget() // self.count) if reason else len(self.cores))

    def part_of(self, whole: Placement, shares: Sequence[Sequence[Core]], replica: int) -> Placement:
        if whole.ranks or not whole.shares:  # the user's own list, which is this replica's alone, or no worker
            return whole
        mine = range(replica * self.workload.ranks, (replica + 1) * self.workload.ranks)
        part = replace(whole, ranks=tuple(whole.shares[index] for index in mine))
        if self.keeps_every_cpu:
            return replace(part, affinity=cpus_of(self.cores))
        if part.pinned:
            cores = [core for index in mine for core in shares[index]]
            homes = nodes_of(cores)
            affinity = cpus_of(cores if self.replicas > 1 else (core for core in self.cores if core.node in homes))
        else:
            affinity = cpus_of(core for core in self.cores if not self.homes or core.node in self.homes[replica])
        part = replace(part, affinity=affinity | part.reserved)
        if part.pinned and self.replicas > 1:
            part = replace(part, notes=(*part.notes, *crossed_sockets(self.machine, homes, self.replicas)))
        if self.devices:
            part = beside_devices(part, self.machine, self.workload, self.devices, mine, shares)
        keeps_mask = self.workload.binding.keeps_mask and self.replicas == 1 and not self.homes
        return replace(part, affinity=self.allowed) if keeps_mask else part

    def _why_shared(self) -> str:
        """Why others probably run on these CPUs too, and would pin to the same ones."""
        quota = self.machine.quota
        if self.options.num_cpus:
            return f"the CPU budget is {self.options.given['num-cpus']}"
        if quota and quota < len(self.allowed):
            return f"the quota of {quota:g} is below the {len(self.allowed)} allowed CPUs"
        if self.machine.in_shared_pool and "cpus" not in self.options.given:
            return "this pod is not Guaranteed, and other pods run on its CPUs"
        if self.machine.core_count:
            return f"the system reports {plural(self.machine.core_count, 'core')} but no layout"
        return ""

    def _leave_out_isolated(self) -> None:
        if floating := cores_within(self.cores, self.allowed - self.machine.isolated):
            self.cores = floating
        elif self.count < len(self.cores):
            message = (
                f"CPUs {self.allowed.brief()} are all isolated, so threads that are not pinned stay on one of them; "
                "allow other CPUs, or pin an OpenMP program with --engine openmp"
            )
            self.notes.append(warning("isolated-cpus", message))

    def _unpinned_shares(self) -> list[Rank]:
        budget = self._budget() // self.count
        for home in self.homes:
            cores = sum(core.node in home for core in self.cores) * (self.options.threads_per_core or 1)
            budget = min(budget, cores // (self.homes.count(home) * self.workload.ranks))
        rank = Rank(self.workload.threads.within(max(1, budget - self.reserve)))
        return [replace(rank, nodes=home) for home in self.homes for _ in range(self.workload.ranks)] or [
            rank
        ] * self.count

    def _budget(self) -> int:
        if self.options.num_cpus:
            return int(self.options.num_cpus)
        width = self.options.threads_per_core or 1
        cores = sum(min(width, len(core.cpus)) for core in self.cores)
        quota = self.machine.quota or cores
        if self.workload.threads.two_above < quota < 2 and self.options.pin != "always":
            quota = 2
        return int(min(cores, quota, (self.machine.core_count or cores) * width))

    def _wanted_cores(self) -> Sequence[Core]:
        """A choice of nodes that misses most of the cpuset was made for the whole host, and is the fault to correct."""
        if not (nodes := self.workload.binding.only_nodes):
            return self.cores
        chosen = [core for core in self.cores if core.node in nodes]
        biggest = max(sum(core.node == node for core in self.cores) for node in nodes_of(self.cores))
        return chosen if len(chosen) >= max(self.count, GOOD_ENOUGH * biggest) else self.cores

    def _too_few(self, cores: int) -> None:
        wanted = plural(self.workload.ranks, "rank") + (
            f" in each of {self.replicas} replicas" if self.replicas > 1 else ""
        )
        problem = (
            f"{wanted} cannot have a core each: CPUs {self.allowed.brief()} hold {plural(cores, 'computing core')}"
        )
        if self.workload.lockstep:
            raise LaunchError(f"{problem}, and ranks that share one spin against each other; use fewer, or more CPUs")
        note = warning("too-few-cores", f"{problem}, so nothing is pinned; allow more CPUs", Harm.RANKS_NOT_APART)
        self.notes.append(replace(note, level="info", logged=False) if self.workload.independent else note)

    def _pin(
        self, computing: Sequence[Core], spare: Sequence[Core], most: int
    ) -> tuple[Placement, list[Sequence[Core]]]:
        """`most` is a share's part of the budget, its reserve included."""
        from_slow = min(self.reserve, len(spare) // self.count, most - 1)
        most -= from_slow
        shares = self._shares(computing, most)
        reserve = self.reserve - from_slow
        if self.workload.threads.fills_two_cores and self._is_two_cores_alone(shares[0], most):
            reserve = 0
        slow = spare[len(spare) - from_slow * self.count :]
        ranks = [
            divide_share(
                share,
                self.workload,
                self.options,
                reserve,
                slow[index * from_slow : (index + 1) * from_slow],
            )
            for index, share in enumerate(shares)
        ]
        idle = len(computing) - sum(map(len, shares))
        if 4 * idle > len(computing) and not self.devices and len(shares[0]) < most:
            self.notes.append(idle_cores(idle, computing, self.workload, self.options))
        return self._whole(True, ranks), shares

    def _is_two_cores_alone(self, share: Sequence[Core], most: int) -> bool:
        """Whether a share is that small, is all of its mask, and is divided by default."""
        divided_by_user = self.options.reserve is not None or self.options.store_cores
        return len(share) == 2 and most >= len(self.cores) and not divided_by_user and not self.machine.isolated

    def _shares(self, computing: Sequence[Core], most: int) -> list[Sequence[Core]]:
        if self.keeps_every_cpu:
            if self.count == 1:
                return [computing[:most]]
            return share_out(self.machine, computing, self.count, "all", most, equal=not self.workload.independent)
        if self.devices:
            shares = shares_near_devices(self.machine, self.workload, self.devices, computing, self.count, most)
        else:
            span = self.options.span or self.workload.span
            shares = share_out(self.machine, computing, self.count, span, most, equal=not self.workload.independent)
        chosen_by_user = self.options.span or isinstance(self.options.device, tuple)
        if self.count == 1 and len(shares[0]) < self.workload.threads.wanted and not chosen_by_user:
            return [computing[:most]]
        return shares

    def _whole(self, pinned: bool, shares: Sequence[Rank]) -> Placement:
        allowed, notes = self.allowed, tuple(self.notes)
        return Placement(pinned, allowed, allowed, ranks=(), cores=self.all_cores, shares=tuple(shares), notes=notes)
