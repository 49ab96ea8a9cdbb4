"""What one sample of a running server holds. CPU times are fractions of the sampling time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from ..engines.registry import all_engines
from ..model.cpuset import NO_CPUS, CpuSet, union
from ..model.machine import Core, Machine, cpus_of
from ..model.plan import Plan
from ..placement.leases import LEASE_LIMIT, inside_lease
from ..system.launch_record import LaunchRecord
from ..system.reader import parse_ids
from ..system.tasks import NAME_BYTES

K = TypeVar("K")

# A thread is at work if it runs for this share of the sample.
ACTIVE_RUN = 0.1
# It is busy if it runs, or waits to run, for this share.
BUSY_DEMAND = 1 / 3
# The scheduler treats hungry threads alike. One far behind the others only looks hungry because the CPU is crowded.
PEER_SHARE = 0.25
# Behind a greedy neighbour, threads that only wake to poll wait a lot too. They hardly run, alone or together.
LEAST_RUN = 0.02
LEAST_JOINT_RUN = 0.25
# How UCM names the threads of its store, which move data and never compute.
STORE_THREAD = "ucm_"
_WORKER_TITLES = tuple(engine.worker_title[:NAME_BYTES] for engine in all_engines() if engine.worker_title)
_ENGINE_TITLES = tuple(engine.process_title[:NAME_BYTES] for engine in all_engines() if engine.process_title)


@dataclass(frozen=True, slots=True)
class Thread:
    """One thread. `run` and `wait` are the shares of the sample that it spent on a CPU, and in line for one."""

    pid: int
    tid: int
    name: str
    mask: CpuSet
    cpu: int
    run: float = 0.0
    wait: float = 0.0
    # Whether it was on another CPU when the sample began.
    moved: bool = False
    started: int = 0

    @property
    def demand(self) -> float:
        return min(1.0, self.run + self.wait)

    @property
    def is_store(self) -> bool:
        return self.name.startswith(STORE_THREAD)


@dataclass(frozen=True)
class Pages:
    """Resident bytes per node. Only `private` pages and `weights` say anything about the process's placement."""

    private: Mapping[int, int] = field(default_factory=dict)
    interleaved: Mapping[int, int] = field(default_factory=dict)
    shared: Mapping[int, int] = field(default_factory=dict)
    # The nodes that a bind or preferred policy names.
    policy_nodes: CpuSet = NO_CPUS
    # The part of `shared` that is a mapped model, and whether another process maps it too.
    weights: Mapping[int, int] = field(default_factory=dict)
    weights_are_shared: bool = False

    @property
    def movable(self) -> Mapping[int, int]:
        """Return the bytes that can move without moving those of another process."""
        own_weights = {} if self.weights_are_shared else self.weights
        return Counter(self.private) + Counter(own_weights)

    def by_kind(self) -> dict[str, Mapping[int, int]]:
        return {"private": self.private, "interleaved": self.interleaved, "shared": self.shared}


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    threads: tuple[Thread, ...]
    pages: Pages | None = None
    resident: int = 0
    accelerated: bool = False
    parent: int = 0
    # Python's resource tracker or fork server, which a pool's master starts beside its workers.
    assists: bool = False
    # The same for processes whose commands differ only in numbers, as a pool's workers do.
    kind: int = 0
    # The variables that size the pools of its libraries, whatever OpenMP's count.
    count_variables: tuple[str, ...] = ()

    @cached_property
    def active(self) -> list[Thread]:
        """Return the threads that are at work, which includes the busy ones."""
        busy = {thread.tid for thread in self.busy}
        return [thread for thread in self.threads if thread.run >= ACTIVE_RUN or thread.tid in busy]

    @cached_property
    def busy(self) -> list[Thread]:
        """Return the threads that want a CPU for much of the time."""
        hungry = peers([thread for thread in self.threads if thread.demand >= BUSY_DEMAND and not thread.is_store])
        if sum(thread.run for thread in hungry) >= LEAST_JOINT_RUN:
            return hungry
        return [thread for thread in hungry if thread.run >= LEAST_RUN]

    @property
    def pool(self) -> list[Thread]:
        """Return its busy threads, if they work in parallel. An event loop or a polling scheduler is one thread."""
        return self.busy if len(self.busy) > 1 else []

    @property
    def titled_worker(self) -> bool:
        """Tell whether an engine has named this process as one of its workers."""
        return self.name.startswith(_WORKER_TITLES)

    @property
    def titled(self) -> bool:
        """Tell whether an engine has named this process, as a worker or as a helper."""
        return self.name.startswith(_ENGINE_TITLES)


def masks_of(threads: Iterable[Thread]) -> CpuSet:
    """Return the CPUs that any of these threads may run on."""
    return union(thread.mask for thread in threads)


def store_of(plan: Plan | None) -> CpuSet:
    """Return the store cores of all ranks, since UCM has one list for them."""
    return union(rank.store for rank in plan.ranks) if plan else NO_CPUS


def grouped(threads: Iterable[Thread], key: Callable[[Thread], K]) -> dict[K, list[Thread]]:
    groups = defaultdict(list)
    for thread in threads:
        groups[key(thread)].append(thread)
    return groups


def peers(threads: list[Thread]) -> list[Thread]:
    """Drop the threads that ran far less than the typical hungry thread under the same mask."""
    by_mask = grouped(threads, lambda thread: thread.mask)
    least = {mask: PEER_SHARE * _typical_run(group) for mask, group in by_mask.items()}
    return [thread for thread in threads if thread.run >= least[thread.mask]]


def _typical_run(threads: list[Thread]) -> float:
    """Return the mean run, weighted by CPU time so that many light threads cannot pull it down."""
    total = sum(thread.run for thread in threads)
    return sum(thread.run**2 for thread in threads) / total if total else 0.0


@dataclass(frozen=True)
class Throttling:
    """What a CPU quota did during the sample. `stalled` is in CPUs."""

    periods: int
    throttled: int
    stalled: float
    source: str


@dataclass(frozen=True)
class Identity:
    """What a server's command or title shows."""

    engine: str
    # The thread count in its command, or 0, and the engine's flag for it, with a space or `=` as typed.
    asked_threads: int = 0
    count_flag: str = ""
    # Those of `namespace`, `pod` and `container` that the node shows.
    container: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Server:
    """One process tree. `machine.allowed` is its present cpuset, whatever the masks of its threads."""

    pid: int
    processes: tuple[Process, ...]
    machine: Machine
    launch: LaunchRecord | None = None
    throttling: Throttling | None = None
    # The idle fraction of each CPU, counting every process on the host.
    idle: Mapping[int, float] = field(default_factory=dict)
    memory_nodes: CpuSet = NO_CPUS
    # Whether the kernel keeps run-queue delays, and whether the server's cgroup is mounted here.
    delays_seen: bool = True
    cgroup_seen: bool = True
    # Whether its folders may be read, where a launch would have left a record.
    record_seen: bool = True
    # Descendants in another cpuset, which the sample leaves out.
    strays: tuple[int, ...] = ()
    # What `check --all` found it by, and the TCP ports that it listens on, or None if those may not be read.
    identity: Identity | None = None
    ports: tuple[int, ...] | None = None
    # The first engine that a command or title in its tree shows.
    command: Identity | None = None
    # The CPUs of its lease in the host's store. They are read only if it has no record, which would name them.
    stored_lease: CpuSet = NO_CPUS
    # Its PID namespace, or None for the host's.
    pid_namespace: int | None = None

    @property
    def labels(self) -> dict[str, str]:
        """Return what `check --all` says of it in JSON and in metrics, beside its PID and name."""
        if not self.identity:
            return {}
        return {"engine": self.identity.engine, "namespace": "", "pod": "", "container": "", **self.identity.container}

    @property
    def container(self) -> str:
        return "/".join(self.identity.container.values()) if self.identity else ""

    @property
    def name(self) -> str:
        return self.processes[0].name

    @property
    def plan(self) -> Plan | None:
        """Return the plan in force, if numalaunch started the server."""
        return self.launch.plan if self.launch else None

    @property
    def may_be_launched(self) -> bool:
        return self.launch is not None or not self.record_seen

    @property
    def named_nodes(self) -> CpuSet:
        """Return the memory nodes that the user chose at launch."""
        if self.launch and "mem-nodes" in self.launch.options:
            return self.launch.plan.memory.nodes
        return NO_CPUS

    @property
    def was_throttled(self) -> bool:
        return self.throttling is not None and self.throttling.throttled > 0

    @cached_property
    def threads(self) -> list[Thread]:
        return [thread for process in self.processes for thread in process.threads]

    @cached_property
    def active(self) -> list[Thread]:
        return [thread for process in self.processes for thread in process.active]

    @cached_property
    def busy(self) -> list[Thread]:
        return peers([thread for process in self.processes for thread in process.busy])

    @cached_property
    def titled_workers(self) -> list[Process]:
        """Return the titled workers, or else the other titled processes, since vLLM then computes in EngineCore."""
        workers = [process for process in self.processes if process.titled_worker]
        return workers or [process for process in self.processes if process.titled]

    @property
    def is_worker_pool(self) -> bool:
        """Tell whether it was launched with several equal workers, under a master that does not compute."""
        return self.launch is not None and self.launch.workload.independent and len(self.launch.plan.ranks) > 1

    @cached_property
    def pool_workers(self) -> list[list[Process]]:
        """Return each worker of a pool with its descendants. A reload has more workers than shares for a while."""
        if not self.is_worker_pool:
            return []
        masters = {self.pid, *(process.pid for process in self.processes if process.assists)}
        members = [process for process in self.processes if process.pid not in masters]
        parents = {process.pid: process.parent for process in members}
        families = defaultdict(list)
        for process in members:
            families[_eldest(process.pid, parents)].append(process)
        return list(families.values())

    @cached_property
    def worker_count(self) -> int:
        """Count the processes that compute."""
        return len(self.titled_workers or self.pool_workers or self._likely_workers()) or 1

    def _likely_workers(self) -> list[Process]:
        """Return the busy processes, and idle ones with the same parent and command and at least half their memory."""
        working = [process for process in self.processes if process.pool]
        working = working or [process for process in self.processes if process.busy]

        def resembles(process: Process, worker: Process) -> bool:
            is_sibling = process.parent == worker.parent and process.kind == worker.kind
            return is_sibling and 2 * process.resident >= worker.resident

        return [process for process in self.processes if any(resembles(process, worker) for worker in working)]

    @cached_property
    def computing(self) -> list[Thread]:
        """Return the busy threads, less the API server's and the scheduler's where the engine titles its workers."""
        workers = {process.pid for process in self.titled_workers}
        return [thread for thread in self.busy if not workers or thread.pid in workers]

    @cached_property
    def pooled(self) -> list[Thread]:
        """Return the computing threads that work in parallel with others of their process."""
        pools = {process.pid for process in self.processes if process.pool}
        return [thread for thread in self.computing if thread.pid in pools]

    @cached_property
    def used(self) -> float:
        return sum(thread.run for thread in self.threads)

    @property
    def waited(self) -> float:
        return sum(thread.wait for thread in self.threads)

    @property
    def is_idle(self) -> bool:
        return not self.active and self.used < ACTIVE_RUN

    @property
    def accelerated(self) -> bool:
        planned = self.plan is not None and any(rank.device for rank in self.plan.ranks)
        return planned or any(process.accelerated for process in self.processes)

    @cached_property
    def lease(self) -> CpuSet:
        """Return the CPUs of the lease that it runs in, if any."""
        limits = self.plan.limits if self.plan else ()
        recorded = (parse_ids(limit.value) for limit in limits if limit.name == LEASE_LIMIT)
        return self.stored_lease or next(recorded, None) or NO_CPUS

    @property
    def lost_its_lease(self) -> bool:
        """Tell whether its cpuset has been moved off every CPU of its lease."""
        return bool(self.lease) and self.lease.isdisjoint(self.machine.allowed)

    @cached_property
    def within_lease(self) -> Machine:
        """Return the machine to plan on: its cpuset, but no more of that than its lease, however the cpuset grows."""
        if not self.lease or self.lost_its_lease:
            return self.machine
        return inside_lease(self.machine, self.lease)

    @cached_property
    def own_cpus(self) -> CpuSet:
        """Return the CPUs that are this server's to use."""
        allowed = self.within_lease.allowed
        if not self.launch:
            return allowed
        plan = self.launch.plan
        # An unpinned server that was given all of a shared pool has it however it grows.
        has_whole_pool = not plan.pinned and plan.affinity == self.launch.cpuset
        if has_whole_pool:
            return allowed
        return (plan.affinity & allowed) or allowed

    @cached_property
    def compute_cpus(self) -> CpuSet:
        """Return the part of its own CPUs that is meant for computing: not the reserve, nor the store's cores."""
        if not self.launch or self.accelerated or self.launch.cpuset != self.machine.cpuset:
            return self.own_cpus
        of_ranks = self.with_siblings(union(rank.cpus for rank in self.launch.plan.ranks))
        return (self.own_cpus & of_ranks) or self.own_cpus

    @cached_property
    def core_of(self) -> dict[int, Core]:
        return {cpu: core for core in self.machine.cores for cpu in core.cpus}

    def cores_in(self, cpus: CpuSet) -> list[Core]:
        return [core for core in self.machine.cores if not cpus.isdisjoint(core.cpus)]

    def is_one_core(self, cpus: CpuSet) -> bool:
        return len(self.cores_in(cpus)) == 1

    def with_siblings(self, cpus: CpuSet) -> CpuSet:
        return cpus | cpus_of(self.cores_in(cpus))

    def ranks(self, count: int) -> list[list[Process]]:
        """Return the processes of the likeliest `count` ranks: known as such, or at work and holding the weights."""
        alone = [[process] for process in self.titled_workers or self.processes]
        groups = self.pool_workers if self.is_worker_pool else alone

        def likeliest_first(group: list[Process]) -> tuple[bool, int]:
            is_at_work = any(process.active for process in group)
            resident = sum(process.resident for process in group)
            return not is_at_work, -resident

        likeliest = sorted(groups, key=likeliest_first)[:count]
        return sorted(likeliest, key=lambda group: group[0].pid)


def _eldest(pid: int, parents: Mapping[int, int]) -> int:
    """Return a process's furthest ancestor among the keys of `parents`, which may be the process itself."""
    for _ in parents:  # bounded, since reused PIDs could form a circle
        if parents[pid] not in parents:
            break
        pid = parents[pid]
    return pid
