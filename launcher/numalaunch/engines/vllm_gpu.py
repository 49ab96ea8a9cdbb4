"""vLLM on GPUs: each worker goes to its GPU's node by vLLM's own means, which the plan must not get in the way of."""

from __future__ import annotations

from dataclasses import replace

from ..model.cpuset import CpuSet
from ..model.machine import Machine
from ..model.options import Options
from ..model.plan import Binding, Harm, MemoryUse, Placement, Translation, Workload, info, warning
from .vllm_flags import VllmCommand, backends_of

_LISTS = ("numa-bind-nodes", "numa-bind-cpus")
# These keep large data in host memory, which need not fit the one node that --numa-bind allows.
_OFFLOADING = ("cpu-offload-gb", "kv-offloading-size", "kv-transfer-config", "enable-sleep-mode")


def gpu_workload(vllm: VllmCommand, common: Workload, options: Options) -> Workload:
    asked = _is_asked_to_bind(vllm)
    on_ray = "ray" in backends_of(vllm.flags)  # Ray chooses the GPUs, and one that vLLM starts inherits the mask
    return replace(
        common,
        binding=Binding(keeps_mask=asked or on_ray, binds_workers=not options.store_cores and _binds_unasked(vllm)),
        memory=MemoryUse(follows_threads=asked or on_ray),
    )


def bind_workers(vllm: VllmCommand, placement: Placement, machine: Machine, options: Options) -> Translation:
    """The nodes are listed in the order of the workers, as vLLM looks them up."""
    if len(machine.nodes) == 1 or not placement.devices:
        return Translation()
    nodes = [device.node for device in placement.devices]
    whole_mask = placement.affinity == machine.all_cpus
    if _is_asked_to_bind(vllm):
        return _completed(vllm, placement, machine, whole_mask)
    if whole_mask and placement.memory.policy == "none" and not options.store_cores and _binds_unasked(vllm):
        note = info("worker-binding", "vLLM itself binds each worker to its GPU's node", logged=True)
        return Translation(binds_workers=True, notes=(note,))
    chosen_by_user = has_own_binding(vllm) or options.store_cores or options.mem_nodes or options.mem_policy != "auto"
    if chosen_by_user or not placement.pinned or len(set(nodes)) == 1:
        return Translation()
    at_home = all(rank.nodes == CpuSet([node]) for rank, node in zip(placement.ranks, nodes, strict=True))
    has_cpus = all(machine.reachable([node]) for node in nodes)
    if not (at_home and has_cpus and machine.reachable(nodes) <= placement.affinity and _may_be_bound(vllm)):
        return Translation()
    message = f"added --numa-bind, so that vLLM binds each worker to its GPU's node ({', '.join(map(str, nodes))})"
    args = vllm.flags.extended("--numa-bind", "--numa-bind-nodes", *map(str, nodes))
    return Translation(binds_workers=True, args=args, notes=(info("worker-binding", message, logged=True),))


def has_own_binding(vllm: VllmCommand) -> bool:
    return any(map(vllm.flags.get, ("numa-bind", *_LISTS)))


def binding_obstacle(vllm: VllmCommand) -> str:
    """Why vLLM's per-GPU binding flags would not work here, if they would not."""
    if vllm.version < (0, 20):
        return "vLLM has per-GPU binding flags only from 0.20; upgrade it"
    if vllm.installation.release("vllm_ascend"):
        return "vllm-ascend chooses its own CPUs inside the process mask"
    if not vllm.installation.has_program("numactl"):
        return "vLLM binds workers through numactl; install it"
    if vllm.version < (0, 24) and not vllm.installation.may_set_memory_policy():
        return "before 0.24, vLLM's binding fails without memory-policy calls; add the SYS_NICE capability"
    return ""


def _completed(vllm: VllmCommand, placement: Placement, machine: Machine, whole_mask: bool) -> Translation:
    """Under a narrowed mask, vLLM refuses to find the nodes itself, and raises."""
    usable = CpuSet(node for node in machine.usable_nodes if machine.reachable([node]))
    nodes = [
        device.node if device.node in usable else min(rank.nodes & usable or usable or rank.nodes)
        for rank, device in zip(placement.ranks, placement.devices, strict=True)
    ]
    notes = []
    if not vllm.flags.get("numa-bind-cpus") and not machine.reachable(nodes) <= placement.affinity | machine.isolated:
        message = f"--numa-bind moves each worker to a whole node, beyond CPUs {placement.affinity.brief()}; remove it"
        notes.append(warning("binding-bypassed", message, Harm.RANKS_NOT_APART))
    listed = list(map(str, nodes))
    if whole_mask or vllm.flags.get("numa-bind-nodes"):
        return Translation(notes=tuple(notes))
    if not vllm.can_edit_command():
        message = f"with only some of the CPUs, --numa-bind fails to start; add --numa-bind-nodes {' '.join(listed)}"
        return Translation(notes=(warning("binding-bypassed", message, Harm.RANKS_NOT_APART),))
    message = f"added --numa-bind-nodes {' '.join(listed)}, which --numa-bind needs with only some of the CPUs"
    args = vllm.flags.extended("--numa-bind-nodes", *listed)
    return Translation(binds_workers=True, args=args, notes=(*notes, info("worker-binding", message, logged=True)))


def _is_asked_to_bind(vllm: VllmCommand) -> bool:
    return vllm.flags.is_on("numa-bind") or any(map(vllm.flags.get, _LISTS))


def _binds_unasked(vllm: VllmCommand) -> bool:
    """From 0.34, and only under a whole mask and no memory policy."""
    if vllm.version < (0, 34) or has_own_binding(vllm) or vllm.flags.get("device-ids"):
        return False
    return _spawns_its_workers(vllm) and not binding_obstacle(vllm) and vllm.installation.may_set_memory_policy()


def _may_be_bound(vllm: VllmCommand) -> bool:
    offloads = any(map(vllm.flags.is_on, _OFFLOADING)) or bool(vllm.flags.dotted.intersection(_OFFLOADING))
    known = vllm.is_known_server() and vllm.can_edit_command()
    return known and not offloads and _spawns_its_workers(vllm) and not binding_obstacle(vllm)


def _spawns_its_workers(vllm: VllmCommand) -> bool:
    """Only then can it put numactl in front of them."""
    method = vllm.env.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    return backends_of(vllm.flags) <= {"", "mp", "uni"} and method == "spawn"
