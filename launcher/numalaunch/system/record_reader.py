"""Turn the JSON of a launch record back into values. Most launches find no record, and never load this."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..model.codec import choice_field, field, ids_field, plan_from, variables_field, workload_from
from ..model.cpuset import MAX_ID
from ..model.machine import UNKNOWN_NODE, Device
from ..model.options import OPTIONS, SPANS, Given
from ..model.parsers import clean
from ..model.plan import Binding, OwnList, Plan, Workload
from .devices.pci import pci_device
from .reader import LiveReader


def fields_of(document: Any) -> dict[str, Any]:
    """The stored fields of a LaunchRecord. It raises ValueError."""
    plan = plan_from(field(document, "plan", dict))
    options = field(document, "options", dict)
    if "workload" in document:
        workload = workload_from(field(document, "workload", dict))
        devices = tuple(map(_device_from, field(document, "devices", list)))
    else:
        devices = tuple(_inferred_devices(plan))
        workload = _inferred_workload(document, plan, devices)
    texts = {name: field(options, name, str) for name in options}
    _require_sense(plan, workload, texts)
    return {
        "plan": plan,
        "workload": workload,
        "options": texts,
        "devices": devices,
        "cpuset": None if document.get("cpuset") is None else ids_field(document, "cpuset"),
        "affinity_before": ids_field(document, "affinity_before"),
        "flags": tuple(name for name in options if name in field(document, "flags", list)),
        "env_before": variables_field(document, "env_before"),
        "quota": _quota(document, plan),
    }


def _require_sense(plan: Plan, workload: Workload, options: dict[str, str]) -> None:
    """Values of the right types that no launch could have written, and that the planner does not expect."""
    if workload.span not in SPANS or workload.ranks != len(plan.ranks):
        raise ValueError("its workload does not fit its plan")
    if workload.binding.own_list and (
        len(workload.binding.own_list.groups) != workload.ranks or not all(workload.binding.own_list.groups)
    ):
        raise ValueError("its bind list does not fit its ranks")
    if max(plan.replica[1] * max(1, workload.ranks), workload.reserve) > MAX_ID:
        raise ValueError("it counts more ranks or cores than there can be")
    if not "".join((plan.engine, plan.enforced_by, plan.memory.policy, *(r.device for r in plan.ranks))).isprintable():
        raise ValueError("a name in its plan is not text")
    for name in options.keys() & OPTIONS.keys():
        try:
            value = OPTIONS[name].parser(clean(options[name]))
            options[name].encode(errors="surrogateescape")
        except ValueError:
            raise ValueError(f"its option {name} is invalid") from None
        if (name, value) == ("replica", "auto") or "\0" in options[name]:
            raise ValueError(f"its option {name} is invalid")


def _quota(document: dict[str, Any], plan: Plan) -> float | None:
    """Release 0.1.0 wrote it only in words."""
    if "quota" not in document:
        return next((float(limit.value.partition(" ")[0]) for limit in plan.limits if limit.name == "quota"), None)
    if document["quota"] is None:
        return None
    return field(document, "quota", int if isinstance(document["quota"], int) else float)


def _device_from(document: Any) -> Device:
    name = field(document, "name", str)
    return Device(name) if document.get("node") == UNKNOWN_NODE else Device(name, field(document, "node", int))


def _inferred_workload(document: dict[str, Any], plan: Plan, devices: tuple[Device, ...]) -> Workload:
    """For a record without `workload`, as release 0.1.0 wrote it."""
    groups = tuple(rank.cpus | rank.store | rank.reserved for rank in plan.ranks)
    return Workload(
        len(plan.ranks),
        field(document, "reserve", int),
        choice_field(document, "span", SPANS),
        accelerated=bool(devices),
        binding=Binding(
            own_list=OwnList(groups, Given("", "the launch")) if field(document, "own_list", bool) else None,
            uses_all_devices=len(devices) > len(plan.ranks),
        ),
    )


def _inferred_devices(plan: Plan) -> Iterator[Device]:
    """A device that has no PCI address for a name is taken to be where its rank was put."""
    for rank in plan.ranks:
        if rank.device and len(rank.nodes) > 1 and len(plan.ranks) == 1:
            yield from (Device(rank.device, node) for node in rank.nodes)
        elif rank.device:
            known = pci_device(LiveReader(), rank.device)
            yield known if known.node != UNKNOWN_NODE else Device(rank.device, min(rank.nodes, default=UNKNOWN_NODE))
