"""Join the chooser and the store: give a request for cores its lease, or say why it gets none."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..model.cpuset import CpuSet, union
from ..model.lease import Lease, LeaseKind, NoLease
from ..model.machine import Device, Machine, cpus_of
from ..model.options import RUNTIME_ANSWER
from ..model.parsers import CoreRequest, natural
from ..model.phrases import plural
from ..placement.leases import choose_cores, cores_asked, free_cores, leasable_cores
from ..system.lease_holders import misleading_namespace
from ..system.leases import LeaseStore
from ..system.reader import Reader, parse_ids
from ..system.tasks import printable
from ..system.topology import CPU_DIR

_REFUSAL = "none"
_LONGEST_REASON = 1000


class Demand(NamedTuple):
    """What a server asks of a machine. The machine's allowed CPUs bound the lease, and its quota sets `auto`."""

    request: CoreRequest
    machine: Machine
    devices: Sequence[Device] = ()
    ranks: int = 1

    def core_count(self) -> int:
        """Return how many cores that is. It raises NoLease."""
        count = cores_asked(self.request, self.machine)
        if count is None:
            raise NoLease("there is no CPU quota to count cores from; set one, or ask for a number of cores")
        return count

    def choose(self, taken: CpuSet, reader: Reader) -> CpuSet:
        """Return the CPUs of the lease. It raises NoLease."""
        count = self.core_count()
        taken = with_siblings(taken, self.machine, reader)
        cpus = choose_cores(self.machine, count, taken, self.devices, self.ranks)
        if cpus is None:
            problem = f"it asks for {plural(count, 'core')}, and {what_is_free(self.machine, taken)}"
            raise NoLease(f"{problem}; ask for fewer, or stop another server", count)
        return cpus


def take_lease(
    demand: Demand, store: LeaseStore, reader: Reader, pid: int, kind: LeaseKind = "launch", container: str = ""
) -> Lease:
    """Choose free cores and record them for a live process. It raises NoLease."""
    count = demand.core_count()
    require_sight(count)
    try:
        return store.take(lambda taken: demand.choose(taken, reader), pid, kind, container)
    except OSError as error:
        free = what_is_free(demand.machine, with_siblings(store.taken(), demand.machine, reader))
        raise NoLease(f"the lease cannot be recorded ({error}), though {free}", count) from None


def require_sight(count: int) -> None:
    """Raise NoLease where other servers' leases cannot be seen."""
    if kind := misleading_namespace():
        reason = f"other servers cannot be seen from this {kind} namespace, so it is unknown which cores are free"
        raise NoLease(f"{reason}; start the container with the numalaunch runtime, or give it a cpuset", count)


def with_siblings(taken: CpuSet, machine: Machine, reader: Reader) -> CpuSet:
    """Add the allowed CPUs that share a core with a taken one which the machine does not show."""
    if taken <= cpus_of(machine.cores):
        return taken
    siblings = (reader.ids(f"{CPU_DIR}/cpu{core.cpus[0]}/topology/thread_siblings_list") for core in machine.cores)
    return taken | union(cpus for cpus in siblings if cpus and not taken.isdisjoint(cpus))


def what_is_free(machine: Machine, taken: CpuSet) -> str:
    """Say how many cores are free, and which."""
    free = free_cores(machine, taken)
    total = plural(len(leasable_cores(machine)), "core")
    if not free:
        return f"none of {total} is free"
    verb = "is" if len(free) == 1 else "are"
    return f"{len(free)} of {total} {verb} free (CPUs {cpus_of(free).brief()})"


def runtime_answer(outcome: Lease | NoLease) -> str:
    """Return the value of RUNTIME_ANSWER for a container."""
    if isinstance(outcome, NoLease):
        return f"{_REFUSAL} {outcome.cores or 0} {outcome}"
    return str(outcome.cpus)


def lease_from_runtime(env: Mapping[str, str]) -> CpuSet | None:
    """Return the CPUs that the runtime leased to this container, if it did. It raises NoLease where it could not."""
    answer = env.get(RUNTIME_ANSWER, "")
    word, _, rest = answer.partition(" ")
    if word == _REFUSAL:
        count, _, reason = rest.partition(" ")
        raise NoLease(printable(reason, _LONGEST_REASON), natural(count) or None)
    return parse_ids(answer) or None
