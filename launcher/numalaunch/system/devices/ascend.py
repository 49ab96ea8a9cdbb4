"""Ascend NPUs. Their numbers do not follow PCI order, so npu-smi is asked, in a process of its own."""

from __future__ import annotations

from collections.abc import Mapping

from ...model.machine import Device
from ...model.parsers import clean
from ..reader import Reader
from .pci import PCI_DIR, granted_numbers, one_of, pci_device, visible

_VENDOR, _ACCELERATOR_CLASS = "0x19e5", "0x1200"


def ascend_devices(reader: Reader, env: Mapping[str, str]) -> list[Device]:
    granted = granted_numbers(reader, "davinci")
    if not granted:
        return []
    addresses = (reader.ask("npu-addresses") or "").split()
    if len(addresses) > max(granted):  # npu-smi listed the whole host
        addresses = [addresses[number] for number in granted]
    npus: list[Device] = [pci_device(reader, address) for address in addresses]
    if len(npus) != len(granted):
        on_bus = [
            pci_device(reader, address)
            for address in reader.names(PCI_DIR)
            if reader.text(f"{PCI_DIR}/{address}/vendor") == _VENDOR
            and (reader.text(f"{PCI_DIR}/{address}/class") or "").startswith(_ACCELERATOR_CLASS)
        ]
        npus = [one_of(on_bus, f"davinci{number}", "npu-smi gave no PCI address") for number in granted]
    return visible(npus, clean(env.get("ASCEND_RT_VISIBLE_DEVICES", "")) or None, lambda word: None)
