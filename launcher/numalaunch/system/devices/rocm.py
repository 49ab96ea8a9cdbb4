"""AMD GPUs, from the KFD topology."""

from __future__ import annotations

from collections.abc import Mapping

from ...model.machine import UNKNOWN_NODE, Device
from ...model.parsers import natural
from ..reader import Reader
from .pci import DIGEST_PREFIX, by_serial, is_granted, pci_device, visible


def rocm_devices(reader: Reader, env: Mapping[str, str], topology: str) -> list[Device]:
    gpus, uuids = [], []
    for index in reader.numbered(topology, ""):
        fields = reader.fields(f"{topology}/{index}/properties", None)
        render = f"renderD{fields.get('drm_render_minor')}"
        if fields.get("simd_count") != "0" and is_granted(reader, f"/dev/dri/{render}"):
            gpus.append(_locate(reader, fields, render))
            uuids.append(uuid_of(fields.get("unique_id", "")))

    def by_name(word: str) -> Device | None:
        return by_serial(uuids, gpus, word) if word.upper().startswith("GPU-") else None

    for_runtime = visible(gpus, env.get("ROCR_VISIBLE_DEVICES"), by_name)
    return visible(for_runtime, env.get("HIP_VISIBLE_DEVICES") or env.get("CUDA_VISIBLE_DEVICES"), by_name)


def uuid_of(unique_id: str) -> str:
    return unique_id if unique_id.startswith(DIGEST_PREFIX) else f"GPU-{natural(unique_id) or 0:016x}"


def _locate(reader: Reader, fields: Mapping[str, str], render: str) -> Device:
    domain, location = (natural(fields.get(name, "")) or 0 for name in ("domain", "location_id"))
    # The partitions of one GPU put their number where the PCI function would be.
    device = pci_device(reader, f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0")
    if device.node == UNKNOWN_NODE and (node := reader.number(f"/sys/class/drm/{render}/device/numa_node")) is not None:
        return Device(render, node)
    return device
