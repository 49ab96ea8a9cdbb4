"""Give each replica a cpuset, and the options with which the launcher inside it reaches the same plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..model.cpuset import MAX_ID, NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.machine import Device
from ..model.options import Given, Options
from ..model.phrases import GIB, plural
from ..model.plan import Note, Plan, warning
from ..replicas.shares import as_words, replica_name
from ..resolve.resolution import Resolution, resolve
from ..system.devices.find import find_devices
from ..system.reader import LiveReader, Reader
from ..system.snapshot import open_machine

# The cpuset stands for these.
_SPENT = ("replica", "cpus", "num-cpus", "pin")
_UNGRANTED = warning("grant-devices", "only NVIDIA GPUs are granted; add each replica's own under `devices:`")


class _HostOnly(LiveReader):
    """This machine's CPUs, but not its installed engine: the image brings its own."""

    live = False


def open_host(machine: str | None) -> Reader:
    return _HostOnly() if machine is None else open_machine(machine)


@dataclass(frozen=True)
class Share:
    """`outer` is the replica's part of the host's plan, and `inner` what the launcher plans inside the cpuset."""

    name: str
    cpuset: CpuSet
    options: Sequence[str]
    gpus: Sequence[str]
    outer: Plan
    inner: Plan
    notes: Sequence[Note]

    def __str__(self) -> str:
        ranks = self.inner.placement.ranks
        nodes = CpuSet(node for rank in ranks for node in rank.nodes)
        threads = plural(ranks[0].threads, "thread")
        return f"{self.name}: cpuset {self.cpuset}, memory node {nodes}, {plural(len(ranks), 'rank')} of {threads}"


def divide(
    flags: Mapping[str, Given], commands: Sequence[Sequence[str]], env: Mapping[str, str], reader: Reader
) -> tuple[list[Share], dict[str, str]]:
    """The shares, and the variables without which the replicas would not fit beside each other."""
    options = Options().filled_from(flags)
    if options.pin == "never":
        raise LaunchError(f"{flags['pin']} leaves nothing to plan; write --placement default to go without cpusets")
    divider = _Divider(flags, options, commands, env, reader)
    needed = divider.cache_size()
    divider = replace(divider, env={**env, **needed})
    shares = [divider.share(index) for index in range(len(commands))]
    _require_disjoint(shares)
    return shares, needed


@dataclass(frozen=True)
class _Divider:
    flags: Mapping[str, Given]
    options: Options
    commands: Sequence[Sequence[str]]
    env: Mapping[str, str]
    reader: Reader

    def cache_size(self) -> dict[str, str]:
        """With no size set, each vLLM rank takes most of its node. This gives it half of its part instead."""
        whole = {**self.flags, "replica": Given(f"0/{len(self.commands)}", "--replicas")}
        found = self._resolve(0, {**whole, "strict": Given("false", "compose")})
        sharing = Counter(min(rank.nodes) for rank in found.plan.placement.shares if rank.nodes)
        if max(sharing.values(), default=0) * found.workload.node_fraction <= 1:
            return {}
        size = min((found.machine.nodes[node].total or 0) // ranks for node, ranks in sharing.items()) // 2 // GIB
        return {found.workload.cache_variable: str(size)} if size else {}

    def share(self, index: int) -> Share:
        count = len(self.commands)
        whole = {**self.flags, "replica": Given(f"{index}/{count}", "--replicas")}
        outer = self._plan(index, whole)
        _require_pinned(outer, count)
        kept = {name: given for name, given in self.flags.items() if name not in _SPENT}
        near: dict[str, Given] = {}
        mine = range(0)
        if self.options.device not in ("auto", "cpu"):
            ranks = len(outer.placement.ranks)
            devices, mine = self._devices(ranks), range(index * ranks, (index + 1) * ranks)
            outer = self._plan(index, {**whole, "device": _by_address(devices)})
            near = {"device": _by_address(devices[mine.start : mine.stop])}
            kept |= near if isinstance(self.options.device, tuple) else {}
        cpuset = _cpuset(outer, limited="num-cpus" in self.flags)
        kept, inner = self._plan_inside(index, outer, kept, {**near, "cpus": Given(str(cpuset), "the cpuset")})
        gpus = [str(each) for each in mine] if self.options.device == "cuda" else []
        notes = [_UNGRANTED] if mine and not gpus else []
        if _layout(inner) != _layout(outer):
            message = f"inside its cpuset {replica_name(index)} uses other cores; see numalaunch plan --cpus {cpuset}"
            notes.append(warning("replanned", message))
        return Share(replica_name(index), cpuset, as_words(kept), gpus, outer, inner, notes)

    def _plan_inside(
        self, index: int, outer: Plan, kept: dict[str, Given], container: Mapping[str, Given]
    ) -> tuple[dict[str, Given], Plan]:
        """A cpuset has its own mix of fast and slow cores, so the host's choice between them may need saying."""
        plain = self._plan(index, {**kept, **container})
        if _layout(plain) != _layout(outer):
            for core_type in ("all", "performance"):
                firm = {**kept, "core-type": Given(core_type, "compose")}
                if _layout(inner := self._plan(index, {**firm, **container})) == _layout(outer):
                    return firm, inner
        return kept, plain

    def _plan(self, index: int, flags: Mapping[str, Given]) -> Plan:
        return self._resolve(index, flags).plan

    def _resolve(self, index: int, flags: Mapping[str, Given]) -> Resolution:
        """A quota on this process is not the containers', and they get no accelerator unless one is asked for."""
        planning = {"num-cpus": Given(str(MAX_ID), "compose"), **flags, "pin": Given("always", "compose")}
        if self.options.device == "auto":
            planning["device"] = Given("cpu", "compose")
        return resolve(planning, self.commands[index], self.env, self.reader)

    def _devices(self, ranks: int) -> list[Device]:
        """One for each rank of each replica, in the order in which Docker numbers them."""
        devices, count = (
            find_devices(self.reader, self.options, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
            len(self.commands),
        )
        if len(devices) < count * ranks:
            raise LaunchError(
                f"{self.flags['device']} finds {plural(len(devices), 'device')} for {plural(count, 'replica')} of "
                f"{plural(ranks, 'rank')}; run fewer"
            )
        return devices[: count * ranks]


def _require_pinned(plan: Plan, count: int) -> None:
    if not plan.placement.pinned:
        reasons = [note.message for note in plan.notes if note.code != "shared-cpus"]
        remedy = "run fewer replicas" if plan.placement.ranks else "set --engine and --ranks"
        raise LaunchError(f"cannot give {plural(count, 'replica')} a cpuset each; {remedy}: {'; '.join(reasons)}")


def _by_address(devices: Sequence[Device]) -> Given:
    return Given(",".join(device.name for device in devices), "--device")


def _cpuset(plan: Plan, limited: bool) -> CpuSet:
    """Whole cores. A sole replica's mask covers its nodes, which is more than a budget allows."""
    placement = plan.placement
    if not limited:
        return placement.affinity
    used = {cpu for rank in placement.ranks for cpu in rank.cpus | rank.reserved | rank.store}
    return CpuSet(cpu for core in placement.cores if used.intersection(core.cpus) for cpu in core.cpus)


def _layout(plan: Plan) -> list[tuple[CpuSet, int, CpuSet]]:
    """Which of a rank's cores is the reserve may differ, where a cpuset cuts an L3 group."""
    return [(rank.cpus | rank.reserved | rank.store, len(rank.cpus), rank.nodes) for rank in plan.placement.ranks]


def _require_disjoint(shares: Sequence[Share]) -> None:
    taken = NO_CPUS
    for share in shares:
        if overlap := share.cpuset & taken:
            raise LaunchError(
                f"two replicas would share CPUs {overlap.brief()}; remove the bind list from --env or the command"
            )
        taken |= share.cpuset
