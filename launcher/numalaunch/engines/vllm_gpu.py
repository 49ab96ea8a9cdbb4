"""vLLM on GPUs: each worker goes to its GPU's node by vLLM's own means, which the plan must not get in the way of."""

from ..model.cpuset import CpuSet
from ..model.machine import Machine
from ..model.notes import Harm, info, warning
from ..model.options import Options
from ..model.plan import Placement, Translation
from ..model.workload import Binding, MemoryUse, Workload
from .vllm_flags import Layout, VllmCommand, backends_of

_LISTS = ("numa-bind-nodes", "numa-bind-cpus")
# These keep large data in host memory, which need not fit the one node that --numa-bind allows.
_OFFLOADED_WEIGHTS = ("cpu-offload-gb", "offload-group-size", "enable-sleep-mode")
_OFFLOADED_CACHE = ("kv-offloading-size", "kv-transfer-config")
_MULTI_PORT = "data-parallel-multi-port-external-lb"
_LISTS_MISREAD = (
    f"before 0.36, --numa-bind puts every child of --{_MULTI_PORT} where the first belongs; "
    "upgrade vLLM, or start each child through numalaunch"
)


def gpu_workload(vllm: VllmCommand, common: Workload, options: Options) -> Workload:
    asked = _is_asked_to_bind(vllm)
    on_ray = "ray" in backends_of(vllm.flags)  # Ray chooses the GPUs, and one that vLLM starts inherits the mask
    return common._replace(
        binding=Binding(keeps_mask=asked or on_ray, binds_workers=not options.store_cores and _binds_unasked(vllm)),
        memory=MemoryUse(follows_threads=asked or on_ray),
    )


def divides_its_mask(machine: Machine) -> bool:
    """Return whether vllm-ascend binds its workers, as it does on Arm.

    It divides the mask by all the host's NPUs, used or not.
    """
    return machine.has_npus and machine.processor in ("arm", "unknown")


def bind_workers(vllm: VllmCommand, placement: Placement, machine: Machine, options: Options) -> Translation:
    """Add the flags that bind each worker to its GPU's node, where vLLM needs them and they can do no harm."""
    if divides_its_mask(machine):
        return _left_to_ascend(placement)
    if len(machine.nodes) == 1 or not placement.devices:
        return Translation()

    nodes = [device.node for device in placement.devices]
    on_several_nodes = len(set(nodes)) > 1
    has_all_cpus = placement.affinity == machine.all_cpus
    misread = []
    if on_several_nodes and _misreads_lists(vllm):
        misread.append(warning("binding-bypassed", _LISTS_MISREAD, Harm.RANKS_NOT_APART))

    if _is_asked_to_bind(vllm):
        # Multi-port children get their own parts only of a list that is given.
        needs_a_list = vllm.flags.is_on(_MULTI_PORT) and not _misreads_lists(vllm)
        return _completed(vllm, placement, machine, finds_nodes=has_all_cpus and not needs_a_list).noted(*misread)

    is_unrestricted = has_all_cpus and placement.memory.policy == "none" and not options.store_cores
    if is_unrestricted and _binds_unasked(vllm):
        note = info("worker-binding", "vLLM itself binds each worker to its GPU's node", logged=True)
        return Translation(binds_workers=True, notes=(note,))

    chosen_by_user = _has_own_binding(vllm) or options.store_cores or options.mem_nodes or options.mem_policy != "auto"
    if chosen_by_user or not placement.pinned or not on_several_nodes:
        return Translation()
    if misread:
        return Translation(notes=tuple(misread))
    if not (_whole_nodes_fit_the_plan(nodes, placement, machine) and _may_be_bound(vllm)):
        return Translation()
    message = f"added --numa-bind, so that vLLM binds each worker to its GPU's node ({', '.join(map(str, nodes))})"
    args = vllm.flags.extended("--numa-bind", "--numa-bind-nodes", *map(str, nodes))
    return Translation(binds_workers=True, args=args, notes=(info("worker-binding", message, logged=True),))


def _left_to_ascend(placement: Placement) -> Translation:
    """Add nothing for vllm-ascend, and warn if it will divide a narrowed mask."""
    if placement.affinity == placement.allowed:
        return Translation()
    message = f"vllm-ascend divides CPUs {placement.affinity.brief()} by all the NPUs; leave it every CPU"
    return Translation(notes=(warning("binding-bypassed", message),))


def _whole_nodes_fit_the_plan(nodes: list[int], placement: Placement, machine: Machine) -> bool:
    """Return whether binding each worker to the whole of its GPU's node keeps it where the plan has it."""
    at_home = all(rank.nodes == CpuSet([node]) for rank, node in zip(placement.ranks, nodes, strict=True))
    has_cpus = all(machine.reachable([node]) for node in nodes)
    return at_home and has_cpus and machine.reachable(nodes) <= placement.affinity


def with_worker_cores(vllm: VllmCommand, translation: Translation, placement: Placement, layout: Layout) -> Translation:
    """Hold each worker to its compute cores, and so off the store's, or warn that nothing does."""
    obstacle = _binding_obstacle(vllm)
    if _has_own_binding(vllm):
        obstacle = "the command has --numa-bind flags of its own; remove them"
    elif vllm.flags.any_in_use(_OFFLOADED_WEIGHTS):
        obstacle = "--numa-bind would hold the offloaded weights to one node; leave out --store-cores"
    elif not obstacle and _misreads_lists(vllm):
        obstacle = _LISTS_MISREAD
    elif not obstacle and vllm.version < (0, 23) and layout.world > 1:
        # There EngineCore is bound to the first list, and numactl then refuses the other workers' CPUs.
        obstacle = "before 0.23, --numa-bind-cpus fails with several workers in an engine; upgrade vLLM"
    if obstacle:
        message = f"nothing holds the worker threads to their cores: {obstacle}"
        return translation.noted(warning("worker-cores-not-bound", message))
    nodes = [str(min(rank.nodes)) for rank in placement.ranks]
    cpus = [str(rank.cpus) for rank in placement.ranks]
    added = ("--numa-bind", "--numa-bind-nodes", *nodes, "--numa-bind-cpus", *cpus)
    return translation._replace(args=(*(translation.args or vllm.flags.args), *added), enforced_by="engine")


def _has_own_binding(vllm: VllmCommand) -> bool:
    return any(map(vllm.flags.get, ("numa-bind", *_LISTS)))


def _misreads_lists(vllm: VllmCommand) -> bool:
    """Return whether every multi-port child would read the binding lists from their start."""
    return vllm.flags.is_on(_MULTI_PORT) and vllm.version < (0, 36)


def _binding_obstacle(vllm: VllmCommand) -> str:
    """Say why vLLM's per-GPU binding flags would not work here, if they would not."""
    if vllm.version < (0, 20):
        return "vLLM has per-GPU binding flags only from 0.20; upgrade it"
    if vllm.installation.release("vllm_ascend"):
        return "vllm-ascend chooses its own CPUs inside the process mask"
    if not vllm.installation.has_program("numactl"):
        return "vLLM binds workers through numactl; install it"
    if vllm.version < (0, 24) and not vllm.installation.may_set_memory_policy():
        return "before 0.24, vLLM's binding fails without memory-policy calls; add the SYS_NICE capability"
    return ""


def _completed(vllm: VllmCommand, placement: Placement, machine: Machine, finds_nodes: bool) -> Translation:
    """Complete the user's --numa-bind with the nodes. Under a narrowed mask, vLLM raises rather than find them."""
    usable = CpuSet(node for node in machine.usable_nodes if machine.reachable([node]))
    nodes = []
    for rank, device in zip(placement.ranks, placement.devices, strict=True):
        if device.node in usable:
            nodes.append(device.node)
        else:
            nodes.append(min((rank.nodes & usable) or usable or rank.nodes))
    notes = []
    nodes_fit_the_mask = machine.reachable(nodes) <= placement.affinity | machine.isolated
    if not vllm.flags.get("numa-bind-cpus") and not nodes_fit_the_mask:
        message = f"--numa-bind moves each worker to a whole node, beyond CPUs {placement.affinity.brief()}; remove it"
        notes.append(warning("binding-bypassed", message, Harm.RANKS_NOT_APART))
    listed = list(map(str, nodes))
    if finds_nodes or vllm.flags.get("numa-bind-nodes"):
        return Translation(notes=tuple(notes))
    if not vllm.can_edit_command():
        message = f"--numa-bind cannot find the GPUs' nodes here; add --numa-bind-nodes {' '.join(listed)}"
        return Translation(notes=(warning("binding-bypassed", message, Harm.RANKS_NOT_APART),))
    message = f"added --numa-bind-nodes {' '.join(listed)}, which --numa-bind cannot find by itself here"
    args = vllm.flags.extended("--numa-bind-nodes", *listed)
    return Translation(binds_workers=True, args=args, notes=(*notes, info("worker-binding", message, logged=True)))


def _is_asked_to_bind(vllm: VllmCommand) -> bool:
    return vllm.flags.is_on("numa-bind") or any(map(vllm.flags.get, _LISTS))


def _binds_unasked(vllm: VllmCommand) -> bool:
    """Return whether vLLM binds its workers by itself, as from 0.34 under a whole mask and no memory policy."""
    is_turned_off_by_flags = _has_own_binding(vllm) or vllm.flags.get("device-ids") or vllm.flags.is_on(_MULTI_PORT)
    if vllm.version < (0, 34) or is_turned_off_by_flags:
        return False
    return _spawns_its_workers(vllm) and not _binding_obstacle(vllm) and vllm.installation.may_set_memory_policy()


def _may_be_bound(vllm: VllmCommand) -> bool:
    """Return whether the launcher can add --numa-bind unasked, without risk to the server."""
    offloads = vllm.flags.any_in_use(_OFFLOADED_WEIGHTS + _OFFLOADED_CACHE)
    known = vllm.is_known_server() and vllm.can_edit_command()
    return known and not offloads and _spawns_its_workers(vllm) and not _binding_obstacle(vllm)


def _spawns_its_workers(vllm: VllmCommand) -> bool:
    """Return whether vLLM spawns its workers. Only then can it put numactl in front of them."""
    method = vllm.env.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    return backends_of(vllm.flags) <= {"", "mp", "uni"} and method == "spawn"
