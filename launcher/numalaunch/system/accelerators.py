"""Find the accelerators that this container has, in the order that the engine sees them. No driver is loaded."""

from __future__ import annotations

from collections.abc import Mapping

from ..model.errors import LaunchError
from ..model.machine import Device
from ..model.options import Options
from .devices.ascend import ascend_devices
from .devices.cuda import cuda_devices
from .devices.pci import PCI_DIR, pci_device
from .devices.rocm import rocm_devices
from .reader import Reader

NVIDIA_DIR = "/proc/driver/nvidia/gpus"
KFD_DIRS = ("/sys/class/kfd/kfd/topology/nodes", "/sys/devices/virtual/kfd/kfd/topology/nodes")
ASCEND_MANAGER = "/dev/davinci_manager"


def find_devices(reader: Reader, options: Options, env: Mapping[str, str]) -> list[Device]:
    if isinstance(options.device, tuple):
        for address in options.device:
            if not reader.exists(f"{PCI_DIR}/{address}"):
                raise LaunchError(
                    f"{options.given['device']}: there is no {address} in {PCI_DIR}; `lspci -D` lists them"
                )
        return [pci_device(reader, address) for address in options.device]
    found: list[Device] = []
    if options.device in ("auto", "cuda") and reader.exists(NVIDIA_DIR):
        found = cuda_devices(reader, env, NVIDIA_DIR)
    if not found and options.device in ("auto", "rocm") and (kfd := next(filter(reader.exists, KFD_DIRS), None)):
        found = rocm_devices(reader, env, kfd)
    if not found and (options.device == "ascend" or (options.device == "auto" and reader.exists(ASCEND_MANAGER))):
        found = ascend_devices(reader, env)
    return found
