"""The plan that a running server should be on now, and whether it needs another thread count. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from ..engines.base import Engine
from ..engines.registry import all_engines, engine_named
from ..model.cpuset import CpuSet, union
from ..model.errors import LaunchError
from ..model.machine import Machine, nodes_of
from ..model.options import OPTIONS, Given, Options
from ..model.phrases import plural
from ..model.plan import Memory, Plan
from ..model.workload import Workload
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
    """Return the plan in force, as far as it can be changed. Thread counts and the memory policy stay as launched."""
    launch = server.launch
    if launch is None:
        return _first_plan(server)
    for record in (launch, launch.original):
        if _still_holds(record, server.within_lease):
            return record.plan  # the planner would say the same again
    first = launch.original.plan
    new = _plan_for_what_is_left(server, launch)
    stays_pinned = first.pinned and new.pinned
    return first._replace(
        pinned=new.pinned,
        enforced_by=first.enforced_by if stays_pinned else new.enforced_by,
        allowed=new.allowed,
        affinity=new.affinity,
        ranks=tuple(now._replace(threads=then.threads) for now, then in zip(new.ranks, first.ranks, strict=True)),
        memory=_policy_in_force(server, first.memory),
    )


def _plan_for_what_is_left(server: Server, launch: LaunchRecord) -> Plan:
    """Put the launch's question to the planner again, for the present cpuset and the threads that now exist."""
    first = launch.original.plan
    threads = _most_threads(server, first.engine, len(first.ranks))
    if first.engine != "generic":  # an idle engine has as many threads as it was told to start
        threads = max([threads, *(rank.threads for rank in first.ranks)])
    job = job_of(launch.original, server.within_lease)
    options = _keeping_its_kind_of_place(server, launch, job.options)
    try:
        return _plan_for_threads(server.within_lease, job._replace(options=options), threads)
    except LaunchError:  # what is left cannot give what the user set aside, and the server must go somewhere
        modest = options._replace(reserve=0, store_cores=0, mem_nodes=None)
        return _plan_for_threads(server.within_lease, job._replace(options=modest), threads)


def _keeping_its_kind_of_place(server: Server, launch: LaunchRecord, options: Options) -> Options:
    """Return options that keep an unpinned server unpinned, and one that chose a node on that node."""
    first = launch.original.plan
    # CPUs that were shared at launch are shared still, even if the pool has shrunk to the size of the quota.
    if not first.pinned and options.pin in ("auto", "always"):
        return options._replace(pin="never")
    _, replicas = first.replica
    if options.pin == "node" and replicas == 1:
        # Its pages are on the node that it chose, so it stays while that has a core for each thread.
        nodes = nodes_of(server.cores_in(launch.plan.affinity))
        home = server.machine.reachable(nodes) & (options.cpus or server.within_lease.allowed)
        threads = max(1, sum(rank.threads for rank in first.ranks))
        if len(server.cores_in(home)) >= threads:
            return options._replace(cpus=home)
    return options


def _still_holds(record: LaunchRecord, machine: Machine) -> bool:
    """Tell whether a record's plan was made for the CPUs and nodes that the server has now."""
    plan = record.plan
    first_policy = record.original.plan.memory
    has_its_cpus = machine.cpuset in (record.cpuset, None) and plan.affinity <= machine.allowed
    has_its_nodes = plan.memory.nodes <= machine.usable_nodes
    first_policy_is_back = plan.memory != first_policy and first_policy.nodes <= machine.usable_nodes
    return has_its_cpus and has_its_nodes and not first_policy_is_back


def record_after(launch: LaunchRecord, plan: Plan, machine: Machine) -> LaunchRecord:
    """Return the record of a server that has been moved onto this plan."""
    first = launch.original
    for record in (launch, first):
        if plan is record.plan:
            return record
    before = first.affinity_before
    if machine.cpuset and not first.was_narrowed:
        before = machine.cpuset
    return first._replace(plan=plan, cpuset=machine.cpuset, affinity_before=before, at_launch=first)


def options_of(launch: LaunchRecord) -> Options:
    """Return the options that a launch was given."""
    source = f"the launch of process {launch.pid}"
    given = {name: Given(text, f"--{name} at {source}") for name, text in launch.options.items() if name in OPTIONS}
    return Options().filled_from(given)


def job_of(launch: LaunchRecord, machine: Machine) -> Job:
    """Return the question that the launch put to the planner, for the CPUs that are left."""
    options = options_of(launch)
    cpus = _share_of_cpuset(machine, launch, options)
    # A launch can be refused, but a server that runs must go somewhere.
    workload = launch.workload._replace(lockstep=False)
    own_list = workload.binding.own_list
    if own_list and not union(own_list.groups) <= cpus:
        workload = workload._replace(binding=workload.binding._replace(own_list=None))
    return Job(workload, options._replace(cpus=cpus, replica=launch.plan.replica), launch.devices)


def rank_processes(server: Server, engine: str, ranks: int) -> list[list[Process]]:
    """Return the processes of each rank, in no particular order of ranks."""
    if ranks == 1 and (server.titled_workers or engine not in ENGINES_WITH_HELPERS):
        return [server.titled_workers or list(server.processes)]
    return server.ranks(ranks)


def compute_threads(processes: Sequence[Process]) -> list[Thread]:
    """Return the busy threads or, under a load so light that none is, those at work."""
    busy = [thread for process in processes for thread in process.busy]
    at_work = [thread for process in processes for thread in process.active if not thread.is_store]
    return peers(busy or at_work)


def _first_plan(server: Server) -> Plan:
    """Plan for a server without a record. Only a stack overrides its masks, which may make room for other replicas."""
    engine = _engine_by_title(server)
    ranks = max(1, len(server.titled_workers))
    threads = [thread for group in rank_processes(server, engine.name, ranks) for thread in compute_threads(group)]
    stacked = stacked_threads(server)
    cpus = server.within_lease.allowed
    if not stacked:
        cpus = (cpus & masks_of(server.threads)) or cpus
    as_it_is = Plan(False, cpus, cpus, ranks=(), engine=engine.name)
    # Nothing says which device an accelerated server is meant to be near.
    if server.accelerated or not threads or have_own_cores(server, threads):
        return as_it_is
    most = _most_threads(server, engine.name, ranks)
    plan = _plan_for_threads(server.within_lease, Job(engine.plain_workload(ranks), Options(cpus=cpus)), most)
    if plan.pinned and not stacked and not fits(plan, most):
        return as_it_is
    return plan._replace(engine=engine.name, memory=Memory())


def _engine_by_title(server: Server) -> type[Engine]:
    for engine in ENGINES_WITH_HELPERS.values():
        if any(process.name.startswith(engine.process_title) for process in server.processes):
            return engine
    return engine_named("generic")


def have_own_cores(server: Server, threads: Sequence[Thread]) -> bool:
    """Tell whether each thread is pinned to a core, and no two to the same."""
    if not all(server.is_one_core(thread.mask) for thread in threads):
        return False
    return len(server.cores_in(masks_of(threads))) == len(threads)


def _most_threads(server: Server, engine: str, ranks: int) -> int:
    """Count the computing threads of the rank that has most."""
    return max((len(compute_threads(group)) for group in rank_processes(server, engine, ranks)), default=0)


def _plan_for_threads(machine: Machine, job: Job, threads: int) -> Plan:
    """Plan a core for each thread, giving up a default span and then a default reserve, since a stack is worse."""

    def plan_for(workload: Workload) -> Plan:
        return make_plan(machine, job._replace(workload=workload))

    as_launched = plan_for(job.workload)
    if job.devices or not as_launched.pinned:
        return as_launched
    on_all_nodes = plan_for(job.workload._replace(span="all"))
    without_reserve = plan_for(job.workload._replace(reserve=0))
    with_everything = plan_for(job.workload._replace(span="all", reserve=0))
    candidates = (as_launched, on_all_nodes, without_reserve, with_everything)
    return next((plan for plan in candidates if fits(plan, threads)), on_all_nodes)


def fits(plan: Plan, threads: int) -> bool:
    """Tell whether each rank has a CPU for each of so many threads."""
    return all(len(rank.cpus) >= threads for rank in plan.ranks)


def _share_of_cpuset(machine: Machine, record: LaunchRecord, options: Options) -> CpuSet:
    """Return the part of the present cpuset that the launch's mask and its `--cpus` leave to the server."""
    cpus = machine.allowed
    if record.was_narrowed:
        cpus = (cpus & record.affinity_before) or cpus
    if options.cpus and options.cpus.isdisjoint(cpus):
        raise LaunchError(
            f"process {record.pid} was launched with --cpus {options.cpus.brief()} and may now use only"
            f" {cpus_named(cpus)}; restart it with CPUs from those"
        )
    return cpus & options.cpus if options.cpus else cpus


def _policy_in_force(server: Server, memory: Memory) -> Memory:
    """Return the launch's memory policy, as the kernel has mapped it onto the nodes that the cpuset has left."""
    usable = server.machine.usable_nodes
    if memory.nodes <= usable:
        return memory
    pages = server.processes[0].pages
    shown = pages.policy_nodes & usable if pages else None
    return Memory(memory.policy, shown or usable)


class Recount(NamedTuple):
    message: str
    restart_helps: bool


def recount(server: Server, plan: Plan) -> Recount | None:
    """Return advice if a server that was moved onto this plan needs a thread count that only a restart can give."""
    if not server.launch or not plan.ranks:
        return None
    launch = server.launch.original
    machine = server.within_lease
    if machine.cpuset == launch.cpuset and machine.quota == launch.quota:
        return None
    job = job_of(launch, machine)._replace(workload=launch.workload)
    try:
        fresh = make_plan(machine, job)
        refuse_if_strict(fresh.notes, job.options)
    except LaunchError as error:
        return Recount(f"a new launch would now be refused, so do not restart: {' '.join(str(error).split())}", False)
    running = max(rank.threads for rank in plan.ranks)
    fitting = max(rank.threads for rank in fresh.ranks)
    has_a_core_each = plan.pinned and fits(plan, running) and not quota_shrank(server)
    is_cramped = fitting < running and not has_a_core_each
    could_grow = fitting >= _WORTH_GROWING * running
    if not (is_cramped or could_grow):
        return None
    problem = f"only a new thread count can help: the server has {plural(running, 'thread')} and room for {fitting}"
    preset = launch.workload.threads.preset
    is_in_the_command = str(preset) not in launch.env_before.values()
    if preset > fitting and is_in_the_command:
        return Recount(f"{problem}; take the count out of its command and restart it", False)
    return Recount(f"{problem}; restart it", True)
