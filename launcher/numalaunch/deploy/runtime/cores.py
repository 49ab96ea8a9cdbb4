"""The changes that give a container cores of its own, or count its cpuset as taken.

A lease is first held by the process that becomes `runc create`. A hook passes it to the container's first process
while that one still lives, so a failed start, a kill and a restart all end it without anyone's help.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ...launch.process import STANDALONE
from ...model import parsers
from ...model.errors import LaunchError
from ...model.lease import Lease, NoLease
from ...model.machine import Device, Machine
from ...model.options import OPTIONS, RUNTIME_ANSWER, Given, Options, variable
from ...resolve.leasing import Demand, runtime_answer, take_lease, what_is_free, with_siblings
from ...system.accelerators import find_devices
from ...system.leases import LeaseStore
from ...system.probe import probe
from ...system.reader import Reader, parse_ids
from .obstacles import quota_of
from .spec import Spec
from .view import ContainerView

CORES = "NUMALAUNCH_CORES"
# Shorter than a launch's own wait, since the runtime may add at most 3 s to a start.
STORE = LeaseStore(wait_seconds=2)
# vLLM's and SGLang's flags for a number of ranks. The engines' own readers open files, so the host does not use them.
_RANKS_FLAG = re.compile(r"--?(?:[tpd]p|(?:tensor|pipeline|data)[-_]parallel)(?:[-_]size)?[ =](\d{1,4})\b")
_WHOLE_USER_MAP = ["0", "0", "4294967295"]


class Host(NamedTuple):
    """Where a container's lease is taken, and for whom."""

    reader: Reader
    store: LeaseStore
    # The process that will become the inner runtime, and the engine's id of the container.
    pid: int
    container: str


def give_cores(spec: Spec, host: Host) -> None:
    """Lease the cores that the container asks for, as its cpuset, and tell the launcher inside what came of that.

    It raises NoLease only for a container that has no launcher to report it.
    """
    spec.set_variable(RUNTIME_ANSWER, None)  # only the runtime may say that it gave a lease
    asked = variable(spec.env, CORES)
    if not asked:
        return
    outcome: Lease | NoLease
    try:
        outcome = _lease_for(asked, spec, host)
    except NoLease as refusal:
        if not spec.is_wrapped:
            raise
        outcome = refusal
    else:
        # cpuset.mems stays as it is: within it, the kernel kills a server that outgrows its node.
        spec.put("linux", "resources", "cpu", "cpus", value=str(outcome.cpus))
        _pass_to_container(outcome, spec)
    if spec.is_wrapped:
        spec.set_variable(RUNTIME_ANSWER, runtime_answer(outcome))


def hold_cpuset(spec: Spec, host: Host) -> None:
    """Count a cpuset that the container was given by hand as taken. With a request for cores, it only bounds those."""
    cpus = parse_ids(spec.cpuset("cpus"))
    if not cpus or variable(spec.env, CORES) or spec.is_in_a_pod or not is_root_of_host(host.reader):
        return
    with suppress(OSError):  # the container has its CPUs either way
        lease = host.store.take(lambda _taken: cpus, host.pid, "cpuset", host.container)
        _pass_to_container(lease, spec)


def is_root_of_host(reader: Reader) -> bool:
    """Return whether this is the host's own root, unlike the runtime of a rootless engine."""
    user_map = reader.text("/proc/self/uid_map")
    is_mapped = user_map is not None and user_map.split() != _WHOLE_USER_MAP
    effective_user = reader.fields("/proc/self/status").get("Uid", "").split()[1:2]
    return effective_user == ["0"] and not is_mapped


def _lease_for(asked: Given, spec: Spec, host: Host) -> Lease:
    """Check the container's request, and take its lease. It raises NoLease."""
    view = ContainerView(spec, host.reader)
    options = _valid_options(spec)
    machine = _machine_for(spec, options, host.reader)
    try:
        request = asked.parse(parsers.cores)
    except LaunchError as error:
        spec.set_variable(CORES, None)  # or the launcher inside would make no plan at all
        free = what_is_free(machine, with_siblings(host.store.taken(), machine, view))
        raise NoLease(f"{error}; {free}") from None

    devices = _devices_of(spec, options, view)
    demand = Demand(request, machine, devices, options.ranks or _likely_ranks(spec, devices))
    if spec.is_in_a_pod:
        raise NoLease("a pod's CPUs are the kubelet's to give; make the pod Guaranteed instead", demand.core_count())
    if not is_root_of_host(host.reader):
        raise NoLease("a rootless engine cannot lease cores; give the container a cpuset", demand.core_count())
    if machine.cpuset is None:
        raise NoLease("this host has no cpuset controller for the container; enable it", demand.core_count())
    return take_lease(demand, host.store, view, host.pid, "container", host.container)


def _likely_ranks(spec: Spec, devices: Sequence[Device]) -> int:
    """Guess the server's ranks. Several need a lease that is even over its nodes, but a sole one uses only one node."""
    named = map(int, _RANKS_FLAG.findall(" ".join(spec.command)))
    return max(1, len(devices), *named)


def _valid_options(spec: Spec) -> Options:
    """Return the container's options that bear on the choice. The launcher inside reports any that is not valid."""
    options = Options()
    for name in ("cpus", "device", "ranks"):
        if given := variable(spec.env, OPTIONS[name].variable):
            with suppress(LaunchError):
                options = options.overridden_by({name: given})
    return options


def _machine_for(spec: Spec, options: Options, reader: Reader) -> Machine:
    """Return the part of the host that the container may have, with the container's quota."""
    machine = probe(ContainerView(spec, reader))
    allowed = machine.allowed & options.cpus if options.cpus else machine.allowed
    return machine._replace(allowed=allowed or machine.allowed, quota=quota_of(spec, reader))


def _devices_of(spec: Spec, options: Options, view: ContainerView) -> list[Device]:
    try:
        return find_devices(view, options, spec.env)
    except LaunchError:
        return []


def _pass_to_container(lease: Lease, spec: Spec) -> None:
    """Add the hook that makes the container's first process the lease's holder."""
    hook = {"path": f"{STANDALONE}/numalaunch-runc", "args": ["numalaunch-runc", "--created", lease.name]}
    spec.put("hooks", "createRuntime", value=[hook, *(spec.get("hooks", "createRuntime") or [])])
