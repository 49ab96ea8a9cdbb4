"""NVIDIA GPUs, from the driver's files in /proc."""

from __future__ import annotations

from collections.abc import Mapping

from ...model.machine import Device
from ..reader import Reader
from .pci import by_serial, granted_numbers, is_granted, one_of, pci_device, visible


def cuda_devices(reader: Reader, env: Mapping[str, str], folder: str) -> list[Device]:
    described = {address: reader.fields(f"{folder}/{address}/information") for address in reader.names(folder)}
    # /proc can list all the host's GPUs.
    granted = {
        address: fields
        for address, fields in described.items()
        if is_granted(reader, f"/dev/nvidia{fields.get('Device Minor', '?')}")
    }
    if any("Device Minor" not in fields for fields in described.values()):
        minors = granted_numbers(reader, "nvidia")
        if len(minors) > len(granted):
            on_host = [pci_device(reader, address.lower()) for address in described]
            unknown = [one_of(on_host, f"nvidia{minor}", "the driver's files are damaged") for minor in minors]
            return visible(unknown, env.get("CUDA_VISIBLE_DEVICES"), lambda word: unknown[0] if word else None)
    gpus = [pci_device(reader, address.lower()) for address in granted]
    uuids = [fields.get("GPU UUID", "") for fields in granted.values()]

    def by_name(word: str) -> Device | None:
        parent = word.upper().removeprefix("MIG-").partition("/")[0]
        if parent.startswith("GPU-"):
            return by_serial(uuids, gpus, parent)
        if gpus and word.upper().startswith("MIG-"):
            return one_of(gpus, word[:12], "only the driver knows which GPU holds a MIG device")
        return None

    indexed = gpus
    if len({fields.get("Model") for fields in granted.values()}) > 1 and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        doubt = "CUDA orders GPUs of different models by speed; set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        indexed = [one_of(gpus, f"GPU {index}", doubt) for index in range(len(gpus))]
    return visible(indexed, env.get("CUDA_VISIBLE_DEVICES"), by_name)
