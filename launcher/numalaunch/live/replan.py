"""The plan that a running server should be on now. Pure: the planner decides, and this file puts the question."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..command.installation import Host
from ..command.program import Target
from ..engines.registry import engine_for
from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.machine import Device
from ..model.options import OPTIONS, Given, Options
from ..model.plan import Memory, OwnList, Placement, Workload
from ..placement.planner import place
from ..system.launch_record import LaunchRecord
from .contention import stacked_threads
from .observation import Launch, Process, Server, Thread, peers, union
from .phrases import cpus_named
from .recorded import was_narrowed

# Their API server and scheduler are processes of their own, which do not compute.
_ENGINE_OF_TITLE = {"VLLM::": "vllm", "sglang::": "sglang"}


def replan(server: Server, record: LaunchRecord | None, devices: Sequence[Device] = ()) -> Launch:
    if not (record and server.launch):
        return _first_plan(server)
    launch, machine = server.launch, server.machine
    usable = CpuSet(node.id for node in machine.nodes.values() if node.usable)
    if machine.cpuset in (launch.cpuset, None) and launch.affinity <= machine.allowed and launch.memory.nodes <= usable:
        return launch  # the planner would say the same again
    placement = _fresh_placement(server, launch, record, devices)
    return replace(
        launch,
        pinned=placement.pinned,
        enforced_by=(launch.enforced_by if launch.pinned else "mask") if placement.pinned else "none",
        affinity=placement.affinity,
        ranks=tuple(new.replace(threads=old.threads) for new, old in zip(placement.ranks, launch.ranks, strict=True)),
        memory=_policy_in_force(server, launch.memory, usable),
        cpuset=machine.cpuset,
    )


def _fresh_placement(server: Server, launch: Launch, record: LaunchRecord, devices: Sequence[Device]) -> Placement:
    source = f"the launch of process {record.pid}"
    options = Options().filled_from(
        {n: Given(t, f"--{n} at {source}") for n, t in record.options.items() if n in OPTIONS}
    )
    cpus = _share_of_cpuset(server, record, options)
    options = options.replace(cpus=cpus, replica=launch.replica)
    groups = tuple(rank.cpus | rank.store for rank in launch.ranks)
    keeps_list = record.own_list and union(groups) <= cpus
    if keeps_list:
        options = options.replace(reserve=0)  # the recorded groups are already without it
    workload = Workload(
        len(launch.ranks),
        reserve=record.reserve,
        span=record.span,
        own_list=OwnList(groups, Given("", source)) if keeps_list else None,
        accelerated=bool(devices),
        uses_all_devices=len(devices) > len(launch.ranks),
    )
    # An idle engine has as many threads as it was told to start.
    counted = 0 if launch.engine == "generic" else max((rank.threads for rank in launch.ranks), default=0)
    threads = _most_threads(server, launch.engine, len(launch.ranks)) or counted
    return _roomy_placement(server, workload, options, devices, threads)


def rank_processes(server: Server, engine: str, ranks: int) -> list[list[Process]]:
    """The processes of each rank, in no particular order of ranks."""
    if ranks != 1:
        return [[worker] for worker in server.workers(ranks)]
    titled = [process for process in server.processes if process.titled_worker]
    return [titled or (server.workers(1) if engine in _ENGINE_OF_TITLE.values() else list(server.processes))]


def compute_threads(processes: Sequence[Process]) -> list[Thread]:
    """Under a light load no thread is busy, and those at work stand in."""
    busy = [thread for process in processes for thread in process.busy]
    return peers(busy or [thread for process in processes for thread in process.active])


def _first_plan(server: Server) -> Launch:
    """Whoever placed a server by hand may have had other replicas in mind, so only a stack overrides their masks."""
    titles = (name for title, name in _ENGINE_OF_TITLE.items() for p in server.processes if p.name.startswith(title))
    engine = next(titles, "generic")
    ranks = max(1, sum(process.titled_worker for process in server.processes))
    threads = [thread for group in rank_processes(server, engine, ranks) for thread in compute_threads(group)]
    cpus, stacked = server.machine.allowed, stacked_threads(server)
    if not stacked:
        cpus = cpus & union(thread.mask for thread in server.threads) or cpus
    as_it_is = Launch(server.pid, engine, False, "none", cpus, ())
    # Nothing says which device an accelerated server is meant to be near.
    if server.accelerated or not threads or have_own_cores(server, threads):
        return as_it_is
    options = Options(ranks=ranks, cpus=cpus)
    nothing = Target((), {})
    workload = engine_for(nothing, Host(nothing, live=False), engine).workload(options, accelerated=False)
    most = _most_threads(server, engine, ranks)
    placement = _roomy_placement(server, workload, options, (), most)
    if placement.pinned and not stacked and not _fits(placement, most):
        return as_it_is
    enforced_by = "mask" if placement.pinned else "none"
    return Launch(server.pid, engine, placement.pinned, enforced_by, placement.affinity, placement.ranks)


def have_own_cores(server: Server, threads: Sequence[Thread]) -> bool:
    cores = [server.cores_in(thread.mask) for thread in threads]
    return all(len(each) == 1 for each in cores) and len({each[0].cpus for each in cores}) == len(threads)


def _most_threads(server: Server, engine: str, ranks: int) -> int:
    return max((len(compute_threads(group)) for group in rank_processes(server, engine, ranks)), default=0)


def _roomy_placement(
    server: Server, workload: Workload, options: Options, devices: Sequence[Device], threads: int
) -> Placement:
    """The thread count is fixed and a stack is worst of all, so a default span, then a default reserve, gives way."""
    wider = workload.replace(span="all")
    candidates = [
        place(server.machine, candidate, options, devices)
        for candidate in (workload, wider, workload.replace(reserve=0), wider.replace(reserve=0))
    ]
    if devices or not candidates[0].pinned:
        return candidates[0]
    return next((each for each in candidates if _fits(each, threads)), candidates[1])


def _fits(placement: Placement, threads: int) -> bool:
    return all(len(rank.cpus) >= threads for rank in placement.ranks)


def _share_of_cpuset(server: Server, record: LaunchRecord, options: Options) -> CpuSet:
    cpus = server.machine.allowed
    if was_narrowed(record):
        cpus = cpus & record.affinity_before or cpus
    if options.cpus and options.cpus.isdisjoint(cpus):
        raise LaunchError(
            f"process {record.pid} was launched with --cpus {options.cpus.brief()} and may now use only"
            f" {cpus_named(cpus)}; restart it with CPUs from those"
        )
    return cpus & options.cpus if options.cpus else cpus


def _policy_in_force(server: Server, memory: Memory, usable: CpuSet) -> Memory:
    """No one else can change a process's policy, but the kernel maps it onto the nodes that the cpuset has left."""
    if memory.nodes <= usable:
        return memory
    pages = server.processes[0].pages
    return Memory(memory.policy, (pages and pages.policy_nodes & usable) or usable)
