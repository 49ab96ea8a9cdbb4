"""The plan that a running server should be on now, and whether it needs another thread count. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from ..engines.registry import all_engines, engine_named
from ..model.cpuset import CpuSet, union
from ..model.errors import LaunchError
from ..model.machine import Machine, nodes_of
from ..model.options import OPTIONS, Given, Options
from ..model.phrases import plural
from ..model.plan import Memory, Plan
from ..resolve.planning import Job, make_plan, refuse_if_strict
from ..system.launch_record import LaunchRecord
from .contention import stacked_threads
from .drift import quota_shrank
from .formatting import cpus_named
from .observation import Process, Server, Thread, masks_of, peers

# Their API server and scheduler are processes of their own, which do not compute.
ENGINES_WITH_HELPERS = {engine.name: engine for engine in all_engines() if engine.process_title}
# A restart interrupts the service, which a few more threads do not repay.
_WORTH_GROWING = 1.25


def replan(server: Server) -> Plan:
    """What can be changed of the plan in force. Thread counts and the memory policy stay as they were launched."""
    launch, machine = server.launch, server.machine
    if launch is None:
        return _first_plan(server)
    for record in (launch, launch.original):
        if _still_holds(record, machine):
            return record.plan  # the planner would say the same again
    first = launch.original.plan
    # An idle engine has as many threads as it was told to start.
    counted = 0 if first.engine == "generic" else max((rank.threads for rank in first.ranks), default=0)
    threads = _most_threads(server, first.engine, len(first.ranks))
    job = job_of(launch.original, machine)
    # CPUs that were shared at launch are shared still, even if the pool has shrunk to the size of the quota.
    if not first.pinned and job.options.pin in ("auto", "always"):
        job = job._replace(options=job.options._replace(pin="never"))
    elif job.options.pin == "node" and first.replica[1] == 1:
        # Its pages are on the node that it chose, so it stays while that has a core for each thread.
        nodes = nodes_of(server.cores_in(launch.plan.affinity))
        home = machine.reachable(nodes) & (job.options.cpus or machine.allowed)
        if len(server.cores_in(home)) >= max(1, sum(rank.threads for rank in first.ranks)):
            job = job._replace(options=job.options._replace(cpus=home))
    try:
        new = _plan_for_threads(machine, job, max(threads, counted))
    except LaunchError:  # what is left cannot give what the user set aside, and the server must go somewhere
        modest = job.options._replace(reserve=0, store_cores=0, mem_nodes=None)
        new = _plan_for_threads(machine, job._replace(options=modest), max(threads, counted))
    return first._replace(
        pinned=new.pinned,
        enforced_by=first.enforced_by if first.pinned and new.pinned else new.enforced_by,
        allowed=new.allowed,
        affinity=new.affinity,
        ranks=tuple(now._replace(threads=then.threads) for now, then in zip(new.ranks, first.ranks, strict=True)),
        memory=_policy_in_force(server, first.memory),
    )


def _still_holds(record: LaunchRecord, machine: Machine) -> bool:
    plan, first_policy = record.plan, record.original.plan.memory
    policy_is_back = plan.memory != first_policy and first_policy.nodes <= machine.usable_nodes
    return (
        machine.cpuset in (record.cpuset, None)
        and plan.affinity <= machine.allowed
        and plan.memory.nodes <= machine.usable_nodes
        and not policy_is_back
    )


def record_after(launch: LaunchRecord, plan: Plan, machine: Machine) -> LaunchRecord:
    """The record of a server that has been moved onto this plan."""
    first = launch.original
    for record in (launch, first):
        if plan is record.plan:
            return record
    before = first.affinity_before if first.was_narrowed else machine.cpuset or first.affinity_before
    return first._replace(plan=plan, cpuset=machine.cpuset, affinity_before=before, at_launch=first)


def options_of(launch: LaunchRecord) -> Options:
    source = f"the launch of process {launch.pid}"
    given = {name: Given(text, f"--{name} at {source}") for name, text in launch.options.items() if name in OPTIONS}
    return Options().filled_from(given)


def job_of(launch: LaunchRecord, machine: Machine) -> Job:
    """The question that the launch put to the planner, for the CPUs that are left."""
    options = options_of(launch)
    cpus = _share_of_cpuset(machine, launch, options)
    # A launch can be refused, but a server that runs must go somewhere.
    workload = launch.workload._replace(lockstep=False)
    if workload.binding.own_list and not union(workload.binding.own_list.groups) <= cpus:
        workload = workload._replace(binding=workload.binding._replace(own_list=None))
    return Job(workload, options._replace(cpus=cpus, replica=launch.plan.replica), launch.devices)


def rank_processes(server: Server, engine: str, ranks: int) -> list[list[Process]]:
    """The processes of each rank, in no particular order of ranks."""
    if ranks == 1 and (server.titled_workers or engine not in ENGINES_WITH_HELPERS):
        return [server.titled_workers or list(server.processes)]
    return server.ranks(ranks)


def compute_threads(processes: Sequence[Process]) -> list[Thread]:
    """The busy threads or, under a load so light that none is, those at work."""
    busy = [thread for process in processes for thread in process.busy]
    return peers(busy or [thread for process in processes for thread in process.active if not thread.is_store])


def _first_plan(server: Server) -> Plan:
    """Plan for a server without a record. Only a stack overrides its masks, which may make room for other replicas."""
    titled = (e for e in ENGINES_WITH_HELPERS.values() for p in server.processes if p.name.startswith(e.process_title))
    engine = next(titled, engine_named("generic"))
    ranks = max(1, len(server.titled_workers))
    threads = [thread for group in rank_processes(server, engine.name, ranks) for thread in compute_threads(group)]
    cpus, stacked = server.machine.allowed, stacked_threads(server)
    if not stacked:
        cpus = cpus & masks_of(server.threads) or cpus
    as_it_is = Plan(False, cpus, cpus, ranks=(), engine=engine.name)
    # Nothing says which device an accelerated server is meant to be near.
    if server.accelerated or not threads or have_own_cores(server, threads):
        return as_it_is
    most = _most_threads(server, engine.name, ranks)
    plan = _plan_for_threads(server.machine, Job(engine.plain_workload(ranks), Options(cpus=cpus)), most)
    if plan.pinned and not stacked and not fits(plan, most):
        return as_it_is
    return plan._replace(engine=engine.name, memory=Memory())


def have_own_cores(server: Server, threads: Sequence[Thread]) -> bool:
    cores = [server.cores_in(thread.mask) for thread in threads]
    return all(len(each) == 1 for each in cores) and len({each[0].cpus for each in cores}) == len(threads)


def _most_threads(server: Server, engine: str, ranks: int) -> int:
    return max((len(compute_threads(group)) for group in rank_processes(server, engine, ranks)), default=0)


def _plan_for_threads(machine: Machine, job: Job, threads: int) -> Plan:
    """Plan a core for each thread, giving up a default span and then a default reserve, since a stack is worse."""
    wider = job.workload._replace(span="all")
    candidates = [
        make_plan(machine, job._replace(workload=workload))
        for workload in (job.workload, wider, job.workload._replace(reserve=0), wider._replace(reserve=0))
    ]
    if job.devices or not candidates[0].pinned:
        return candidates[0]
    return next((each for each in candidates if fits(each, threads)), candidates[1])


def fits(plan: Plan, threads: int) -> bool:
    return all(len(rank.cpus) >= threads for rank in plan.ranks)


def _share_of_cpuset(machine: Machine, record: LaunchRecord, options: Options) -> CpuSet:
    cpus = machine.allowed
    if record.was_narrowed:
        cpus = cpus & record.affinity_before or cpus
    if options.cpus and options.cpus.isdisjoint(cpus):
        raise LaunchError(
            f"process {record.pid} was launched with --cpus {options.cpus.brief()} and may now use only"
            f" {cpus_named(cpus)}; restart it with CPUs from those"
        )
    return cpus & options.cpus if options.cpus else cpus


def _policy_in_force(server: Server, memory: Memory) -> Memory:
    """The launch's memory policy, as the kernel has mapped it onto the nodes that the cpuset has left."""
    usable = server.machine.usable_nodes
    if memory.nodes <= usable:
        return memory
    pages = server.processes[0].pages
    return Memory(memory.policy, (pages and pages.policy_nodes & usable) or usable)


class Recount(NamedTuple):
    message: str
    restart_helps: bool


def recount(server: Server, plan: Plan) -> Recount | None:
    """Advice, if a server that has been moved onto this plan needs a thread count that only a restart can give."""
    launch, machine = server.launch and server.launch.original, server.machine
    if not launch or not plan.ranks or (machine.cpuset, machine.quota) == (launch.cpuset, launch.quota):
        return None
    job = job_of(launch, machine)._replace(workload=launch.workload)
    try:
        fresh = make_plan(machine, job)
        refuse_if_strict(fresh.notes, job.options)
    except LaunchError as error:
        return Recount(f"a new launch would now be refused, so do not restart: {' '.join(str(error).split())}", False)
    running, fitting = (max(rank.threads for rank in each.ranks) for each in (plan, fresh))
    housed = plan.pinned and fits(plan, running) and not quota_shrank(server)
    is_cramped = fitting < running and not housed
    if not is_cramped and fitting < _WORTH_GROWING * running:
        return None
    problem = f"only a new thread count can help: the server has {plural(running, 'thread')} and room for {fitting}"
    preset = launch.workload.threads.preset
    if preset > fitting and str(preset) not in launch.env_before.values():
        return Recount(f"{problem}; take the count out of its command and restart it", False)
    return Recount(f"{problem}; restart it", True)
