"""What `--cores` does to one launch: find the lease that it is in or get one, and else plan to start unpinned."""

import os
from collections.abc import Callable
from contextlib import suppress

from ..command.masks import cpus_of_program
from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.lease import NoLease
from ..model.machine import Device, Machine
from ..model.notes import Note, info, warning
from ..model.options import Given, Options
from ..placement.leases import LEASE_LIMIT, inside_lease, leasable_cores
from ..system.launch_record import DamagedRecord, LaunchRecord, record_of, record_owners
from ..system.lease_holders import sees_every_process
from ..system.leases import LeaseStore
from ..system.reader import Reader, parse_ids
from .leasing import Demand, lease_from_runtime, require_sight, what_is_free, with_siblings
from .nesting import Before
from .planning import Job

# Records a lease for this process and returns its CPUs. It raises NoLease.
Take = Callable[[Demand], CpuSet]
_RUNTIME = "the container runtime"


def with_own_cores(
    machine: Machine, job: Job, before: Before, reader: Reader, take: Take | None
) -> tuple[Machine, Job]:
    """Return the machine and the job to plan with. Without `take`, show the lease that a launch would get now."""
    if not machine.cores:  # the planner refuses a --cpus that names no allowed CPU
        return machine, job
    try:
        if reader.live and (held := _lease_around(machine, before)):
            return _inside_held_lease(machine, job, *held)
        if job.options.cores is None or _got_no_lease(before.outer):
            return machine, job
        _refuse_contradictions(job)
        demand = Demand(job.options.cores, _with_budget(machine, job.options), _homes(job), _parts(job))
        if take:
            cpus = take(demand)
        else:
            cpus, note = _preview(demand, reader)
            job = _noted(job, note)
        return _inside(machine, job, cpus, job.options.given["cores"].source)
    except NoLease as refusal:
        if _got_no_lease(before.outer):  # it has said so already, and its options are ours
            return machine, job
        return machine, _unpinned(machine, job, refusal)


def _lease_around(machine: Machine, before: Before) -> tuple[CpuSet, str] | None:
    """Return the CPUs of the lease that this process runs in, and who took it. It raises the runtime's NoLease."""
    given = lease_from_runtime(before.env)
    if given and machine.allowed <= given:
        return given, _RUNTIME
    if sees_every_process():
        lease = LeaseStore().lease_of(os.getpid())
        # A cpuset that was given by hand is only kept from other servers.
        if lease is None or lease.kind == "cpuset":
            return None
        return lease.cpus, f"process {lease.holder.pid}"
    # The store is out of sight in a container, where the word of other launches is all that there is.
    if before.outer and (cpus := _lease_in(before.outer)):
        return cpus, "the outer launch"
    if cpus := _lease_of_container(machine):
        return cpus, _RUNTIME
    return None


def _lease_of_container(machine: Machine) -> CpuSet | None:
    """Return this container's cpuset if a launch in it says that it is a lease. `docker exec` inherits no answer."""
    for pid in record_owners():
        with suppress(DamagedRecord):
            record = record_of(pid, own=True)
            if record and _lease_in(record) == machine.cpuset:
                return machine.cpuset
    return None


def _inside_held_lease(machine: Machine, job: Job, cpus: CpuSet, source: str) -> tuple[Machine, Job]:
    """Plan within a lease that exists. A mask that was since moved out of it is the user's choice."""
    if machine.allowed.isdisjoint(cpus):
        message = f"it runs on CPUs {machine.allowed.brief()}, outside the lease of CPUs {cpus.brief()} from {source}"
        return machine, _noted(job, warning("no-lease", f"{message}; remove what moves it there"))
    note = info("lease", f"it uses the lease of CPUs {cpus.brief()} that it is in, from {source}")
    return _inside(machine, _noted(job, note), cpus, source)


def _inside(machine: Machine, job: Job, cpus: CpuSet, source: str) -> tuple[Machine, Job]:
    """Narrow the machine to a lease, and warn if the command's own `taskset` or `numactl` leaves that."""
    machine = inside_lease(machine, cpus, source)
    outside = cpus_of_program(job.engine.scripts, machine) - cpus if job.engine else NO_CPUS
    if not outside:
        return machine, job
    message = (
        f"the command's taskset or numactl puts it on CPUs {outside.brief()}, outside its lease of CPUs "
        f"{cpus.brief()}; remove that, and name the CPUs to lease from with --cpus"
    )
    return machine, _noted(job, warning("no-lease", message))


def _lease_in(record: LaunchRecord) -> CpuSet | None:
    return next((parse_ids(limit.value) for limit in record.plan.limits if limit.name == LEASE_LIMIT), None)


def _got_no_lease(outer: LaunchRecord | None) -> bool:
    """Return whether an outer launch started unpinned for want of a lease, which then holds for all that it starts."""
    return outer is not None and "cores" in outer.options and "num-cpus" in outer.options and not _lease_in(outer)


def _refuse_contradictions(job: Job) -> None:
    """Refuse the other ways of saying which cores are this server's."""
    given = job.options.given
    if job.options.replica[1] > 1:
        raise LaunchError(
            f"{given['cores']} asks for free cores, and {given['replica']} for a numbered share; leave one of them out"
        )
    own_list = job.workload.binding.own_list
    if own_list and job.options.pin != "never":
        raise LaunchError(
            f"{given['cores']} asks for free cores, and {own_list.given} names CPUs; "
            f"unset {own_list.given.source}, or leave out {given['cores'].source}"
        )


def _with_budget(machine: Machine, options: Options) -> Machine:
    """Let --num-cpus replace the quota that `auto` counts from."""
    return machine._replace(quota=options.num_cpus or machine.quota)


def _homes(job: Job) -> tuple[Device, ...]:
    """Return what the lease should be near: the devices, or else the nodes that the user named to the engine."""
    named = list(job.workload.binding.only_nodes or ())[: job.workload.ranks]
    return job.devices or tuple(Device("", node) for node in named)


def _parts(job: Job) -> int:
    """Return how many equal parts the lease is for: the ranks, or the devices that the user gave to a sole rank."""
    drives_named_devices = job.workload.binding.uses_all_devices and job.options.device not in ("auto", "cpu")
    return max(job.workload.ranks, len(job.devices)) if drives_named_devices else job.workload.ranks


def _preview(demand: Demand, reader: Reader) -> tuple[CpuSet, Note]:
    """Return the lease that a launch would get, and a note of what is free. A stored machine has no leases."""
    taken = NO_CPUS
    if reader.live:
        require_sight(demand.core_count())
        taken = LeaseStore().taken()
    cpus = demand.choose(taken, reader)
    free = what_is_free(demand.machine, with_siblings(taken, demand.machine, reader))
    return cpus, info("lease", f"{free}, so a launch would now lease CPUs {cpus.brief()}")


def _unpinned(machine: Machine, job: Job, refusal: NoLease) -> Job:
    """Give the job a CPU budget in place of a lease: what it asked for, within what it can use."""
    options = job.options
    asked = options.given.get("cores")
    bounds = (refusal.cores, options.num_cpus or machine.quota, len(leasable_cores(machine)))
    budget = min(bound for bound in bounds if bound)
    source = asked.source if asked else _RUNTIME
    changes = {"num-cpus": Given(f"{budget:g}", source)}
    if options.pin == "always":
        changes["pin"] = Given("auto", source)
    message = f"{asked or 'this container'} gets no cores of its own, so the server is not pinned: {refusal}"
    return _noted(job._replace(options=options.overridden_by(changes)), warning("no-lease", message))


def _noted(job: Job, note: Note) -> Job:
    return job._replace(workload=job.workload._replace(notes=(*job.workload.notes, note)))
