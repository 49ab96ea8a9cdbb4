"""Decide where each rank runs. Pure: the same machine, workload and options always give the same placement."""

from __future__ import annotations

from ..model.cpuset import MAX_ID
from ..model.errors import LaunchError
from ..model.machine import UNKNOWN_NODE, Core, cpus_of, nodes_of
from ..model.phrases import plural
from ..model.plan import Note, Placement, Rank, info, warning
from .memory import with_memory_nodes, with_memory_policy
from .shares import GOOD_ENOUGH, cores_within, divide_share, share_near, share_out, split_by_speed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from ..model.machine import Device, Machine
    from ..model.options import Options
    from ..model.plan import Workload


def place(
    machine: Machine, workload: Workload, options: Options, devices: Sequence[Device], replicas: Iterable[int]
) -> list[Placement]:
    """The placements of these replicas, of as many as `options` counts. The machine is divided once for all."""
    planner = _Planner(machine, workload, options, devices)
    whole, shares = planner.divide()
    whole = with_memory_nodes(whole, machine, options, workload.ranks)
    parts = (planner.part_of(whole, shares, replica) for replica in replicas)
    return [with_memory_policy(part, machine, workload, options, devices) for part in parts]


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
        self.cores = cores_within(machine.cores, self.allowed)
        self.replicas = options.replica[1]
        self.count = self.replicas * workload.ranks
        if self.count > MAX_ID:
            raise LaunchError(f"{options.given['replica']} makes over {MAX_ID} ranks in all; lower it")
        self.reserve = workload.reserve if options.reserve is None else options.reserve

    def divide(self) -> tuple[Placement, list[Sequence[Core]]]:
        """A placement with the shares of all replicas, and the cores of each share that the planner chose."""
        if not self.workload.ranks:
            return self._whole(False, []), []
        if self.workload.own_list and self.options.pin != "never":
            from .own_list import place_own_list

            return place_own_list(self.workload.own_list, self.cores, self.workload, self.options), []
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
            threads = self.workload.threads_within(max(1, self._budget() // self.count - self.reserve))
            return self._whole(False, [Rank(threads)] * self.count), []
        return self._pin(computing, spare, max(1, self._budget() // self.count) if reason else len(self.cores))

    def part_of(self, whole: Placement, shares: Sequence[Sequence[Core]], replica: int) -> Placement:
        if whole.ranks:  # the user's own list, which is this replica's alone
            return whole
        mine = range(replica * self.workload.ranks, (replica + 1) * self.workload.ranks)
        part = whole.replace(ranks=tuple(whole.shares[index] for index in mine))
        if not part.pinned:
            return part
        cores = [core for index in mine for core in shares[index]]
        homes = nodes_of(cores)
        affinity = cpus_of(cores if self.replicas > 1 else (core for core in self.cores if core.node in homes))
        affinity |= part.reserved
        notes = self._device_notes(shares, mine)
        # A server needs a CPU for each worker, its scheduler and its API; far CPUs are better than none.
        if self.devices and self.replicas == 1 and len(affinity) < min(self.count + 2, len(self.allowed) / 4):
            message = (
                f"only CPUs {affinity} are near the device, too few for a server, so it may use all; allow more there"
            )
            notes.append(warning("device-not-local", message))
            affinity = self.allowed
        return part.replace(affinity=affinity, notes=(*part.notes, *notes))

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
        quota = self.machine.quota or cores
        if self.workload.two_threads_above < quota < 2 and self.options.pin != "always":
            quota = 2
        return int(min(cores, quota, (self.machine.core_count or cores) * width))

    def _wanted_cores(self) -> Sequence[Core]:
        """A choice of nodes that misses most of the cpuset was made for the whole host, and is the fault to correct."""
        if not (nodes := self.workload.only_nodes):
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
        self.notes.append(warning("too-few-cores", f"{problem}, so nothing is pinned; allow more CPUs"))

    def _pin(
        self, computing: Sequence[Core], spare: Sequence[Core], most: int
    ) -> tuple[Placement, list[Sequence[Core]]]:
        """`most` is a share's part of the budget, its reserve included."""
        from_slow = min(self.reserve, len(spare) // self.count, most - 1)
        most -= from_slow
        shares = self._shares(computing, most)
        slow = spare[len(spare) - from_slow * self.count :]
        ranks = [
            divide_share(
                share,
                self.workload,
                self.options,
                self.reserve - from_slow,
                slow[index * from_slow : (index + 1) * from_slow],
            )
            for index, share in enumerate(shares)
        ]
        if self.devices:
            ranks = [rank.replace(device=self._device(index).name) for index, rank in enumerate(ranks)]
        idle = len(computing) - sum(map(len, shares))
        if 4 * idle > len(computing) and not self.devices and len(shares[0]) < most:
            self._warn_idle(idle, computing)
        return self._whole(True, ranks), shares

    def _shares(self, computing: Sequence[Core], most: int) -> list[Sequence[Core]]:
        if not self.devices:
            return share_out(self.machine, computing, self.count, self.options.span or self.workload.span, most)
        if self._one_share_for_all_devices():
            present = nodes_of(computing)
            near = {node for device in self.devices for node in self.machine.nearest(device.node, present)}
            return [[core for core in computing if core.node in near][:most]]
        return share_near(self.machine, computing, [self._device(index).node for index in range(self.count)], most)

    def _one_share_for_all_devices(self) -> bool:
        return self.workload.uses_all_devices and self.count == 1

    def _device(self, share: int) -> Device:
        return self.devices[share % len(self.devices)]

    def _device_notes(self, shares: Sequence[Sequence[Core]], mine: range) -> list[Note]:
        if not self.devices or len(self.machine.nodes) == 1:
            return []
        if self._one_share_for_all_devices():
            placed = [(device, nodes_of(shares[0])) for device in self.devices]
        else:
            placed = [(self._device(index), nodes_of(shares[index])) for index in mine]
        notes = []
        if unknown := {device.name: device.doubt for device, _ in placed if device.node == UNKNOWN_NODE}:
            message = (
                f"the node of {', '.join(unknown)} is unknown ({'; '.join(dict.fromkeys(unknown.values()))}), "
                "so ranks are spread evenly; --cpus can name the CPUs near it"
            )
            notes.append(warning("device-node-unknown", message))
        far = (
            f"{device.name} is on node {device.node}, which has no allowed core to spare, so its rank runs on node "
            f"{nodes}; allow CPUs of node {device.node}"
            for device, nodes in placed
            if device.node != UNKNOWN_NODE and device.node not in nodes
        )
        return notes + [warning("device-not-local", message) for message in dict.fromkeys(far)]

    def _warn_idle(self, idle: int, computing: Sequence[Core]) -> None:
        nodes = len(nodes_of(computing))
        remedy = f"run a multiple of {nodes} ranks or replicas to fill the {nodes} nodes, or pass --span all"
        if nodes == 1 or (self.options.span or self.workload.span) == "all":
            remedy = f"choose a number of ranks or replicas that divides {len(computing)}"
        self.notes.append(warning("idle-cores", f"{idle} of {len(computing)} cores are in no rank's share; {remedy}"))

    def _whole(self, pinned: bool, shares: Sequence[Rank]) -> Placement:
        allowed, notes = self.allowed, tuple(self.notes)
        return Placement(pinned, allowed, allowed, ranks=(), cores=self.cores, shares=tuple(shares), notes=notes)
