"""Find the accelerators that this container has, in the order that the engine sees them. No driver is loaded."""

from collections.abc import Callable, Mapping, Sequence

from ..model.cpuset import MAX_ID
from ..model.errors import LaunchError
from ..model.machine import UNKNOWN_NODE, Device
from ..model.options import Options
from ..model.parsers import clean, natural
from .reader import Reader

PCI_DIR = "/sys/bus/pci/devices"
NVIDIA_DIR = "/proc/driver/nvidia/gpus"
KFD_DIRS = ("/sys/class/kfd/kfd/topology/nodes", "/sys/devices/virtual/kfd/kfd/topology/nodes")
ASCEND_MANAGER = "/dev/davinci_manager"
DIGEST_PREFIX = "sha256:"
_ASCEND_VENDOR = "0x19e5"
_ACCELERATOR_CLASS = "0x1200"


def find_devices(reader: Reader, options: Options, env: Mapping[str, str]) -> list[Device]:
    """Return the devices that `--device` names, or else those of the first kind that this container has."""
    kind = options.device
    if isinstance(kind, tuple):
        return [_named_device(reader, address, options) for address in kind]
    if kind in ("auto", "cuda") and (found := _cuda_devices(reader, env)):
        return found
    if kind in ("auto", "rocm") and (found := _rocm_devices(reader, env)):
        return found
    if kind == "ascend":
        return _ascend_devices(reader, env)
    if kind == "auto" and reader.exists(ASCEND_MANAGER) and (found := _ascend_devices(reader, env)):
        return found
    return _wsl2_devices(reader, env)


def _named_device(reader: Reader, address: str, options: Options) -> Device:
    if not reader.exists(f"{PCI_DIR}/{address}"):
        raise LaunchError(f"{options.given['device']}: there is no {address} in {PCI_DIR}; `lspci -D` lists them")
    return pci_device(reader, address)


def _wsl2_devices(reader: Reader, env: Mapping[str, str]) -> list[Device]:
    """Return WSL2's GPUs. One device file stands for them all, so any index may be valid."""
    if not is_granted(reader, "/dev/dxg"):
        return []
    gpus = [Device("dxg", doubt="WSL2 hides it")] * MAX_ID
    return _visible_alike(gpus, env.get("CUDA_VISIBLE_DEVICES", "0"))


def _cuda_devices(reader: Reader, env: Mapping[str, str]) -> list[Device]:
    """Return the NVIDIA GPUs, from the driver's files in /proc. gVisor has only the device files."""
    described = {address: reader.fields(f"{NVIDIA_DIR}/{address}/information") for address in reader.names(NVIDIA_DIR)}
    # /proc can list all the host's GPUs.
    granted = {
        address: fields
        for address, fields in described.items()
        if is_granted(reader, f"/dev/nvidia{fields.get('Device Minor', '?')}")
    }
    describes_every_gpu = described and all("Device Minor" in fields for fields in described.values())
    if not describes_every_gpu:
        minors = _granted_numbers(reader, "nvidia")
        if len(minors) > len(granted):
            on_host = [pci_device(reader, address.lower()) for address in described]
            doubt = f"the driver's files are {'damaged' if described else 'hidden'}"
            unknown = [_one_of(on_host, f"nvidia{minor}", doubt) for minor in minors]
            return _visible_alike(unknown, env.get("CUDA_VISIBLE_DEVICES"))
    gpus = [pci_device(reader, address.lower()) for address in granted]
    uuids = [fields.get("GPU UUID", "") for fields in granted.values()]

    def by_name(word: str) -> Device | None:
        parent = word.upper().removeprefix("MIG-").partition("/")[0]
        if parent.startswith("GPU-"):
            return _by_serial(reader, uuids, gpus, parent)
        if gpus and word.upper().startswith("MIG-"):
            return _one_of(gpus, word[:12], "only the driver knows which GPU holds a MIG device")
        return None

    indexed = gpus
    models = {fields.get("Model") for fields in granted.values()}
    if len(models) > 1 and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        doubt = "CUDA orders GPUs of different models by speed; set CUDA_DEVICE_ORDER=PCI_BUS_ID"
        indexed = [_one_of(gpus, f"GPU {index}", doubt) for index in range(len(gpus))]
    return _visible(indexed, env.get("CUDA_VISIBLE_DEVICES"), by_name)


def _rocm_devices(reader: Reader, env: Mapping[str, str]) -> list[Device]:
    """Return the AMD GPUs, from the KFD topology."""
    topology = next(filter(reader.exists, KFD_DIRS), None)
    if topology is None:
        return []
    gpus = []
    uuids = []
    for index in reader.numbered(topology, ""):
        fields = reader.fields(f"{topology}/{index}/properties", None)
        render = f"renderD{fields.get('drm_render_minor')}"
        is_gpu = fields.get("simd_count") != "0"
        if is_gpu and is_granted(reader, f"/dev/dri/{render}"):
            gpus.append(_locate(reader, fields, render))
            uuids.append(uuid_of(fields.get("unique_id", "")))

    def by_name(word: str) -> Device | None:
        return _by_serial(reader, uuids, gpus, word) if word.upper().startswith("GPU-") else None

    for_runtime = _visible(gpus, env.get("ROCR_VISIBLE_DEVICES"), by_name)
    return _visible(for_runtime, env.get("HIP_VISIBLE_DEVICES") or env.get("CUDA_VISIBLE_DEVICES"), by_name)


def uuid_of(unique_id: str) -> str:
    """Return the name that ROCm gives a GPU with this unique id. A snapshot's digest stays as it is."""
    return unique_id if unique_id.startswith(DIGEST_PREFIX) else f"GPU-{natural(unique_id) or 0:016x}"


def _locate(reader: Reader, fields: Mapping[str, str], render: str) -> Device:
    """Find an AMD GPU's node by its PCI address, or else by its render device."""
    domain = natural(fields.get("domain", "")) or 0
    location = natural(fields.get("location_id", "")) or 0
    bus = location >> 8
    slot = (location >> 3) & 31
    # The partitions of one GPU put their number where the PCI function would be.
    device = pci_device(reader, f"{domain:04x}:{bus:02x}:{slot:02x}.0")
    if device.node == UNKNOWN_NODE and (node := reader.number(f"/sys/class/drm/{render}/device/numa_node")) is not None:
        return Device(render, node)
    return device


def _ascend_devices(reader: Reader, env: Mapping[str, str]) -> list[Device]:
    """Return the Ascend NPUs. Their numbers do not follow PCI order, so npu-smi is asked."""
    granted = _granted_numbers(reader, "davinci")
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
            if reader.text(f"{PCI_DIR}/{address}/vendor") == _ASCEND_VENDOR
            and (reader.text(f"{PCI_DIR}/{address}/class") or "").startswith(_ACCELERATOR_CLASS)
        ]
        npus = [_one_of(on_bus, f"davinci{number}", "npu-smi gave no PCI address") for number in granted]
    return _visible(npus, clean(env.get("ASCEND_RT_VISIBLE_DEVICES", "")) or None, lambda word: None)


def is_granted(reader: Reader, path: str) -> bool:
    """Tell whether a device file is there and may be opened. Slurm leaves all in place, and denies some."""
    return reader.exists(path) and not reader.forbids(path)


def _granted_numbers(reader: Reader, prefix: str) -> list[int]:
    return [number for number in reader.numbered("/dev", prefix) if is_granted(reader, f"/dev/{prefix}{number}")]


def pci_device(reader: Reader, address: str) -> Device:
    node = reader.number(f"{PCI_DIR}/{address}/numa_node")
    return Device(address, doubt="the firmware names none") if node is None else Device(address, node)


def _one_of(candidates: Sequence[Device], name: str, doubt: str) -> Device:
    """Return a device that cannot be told from the other candidates. Its node is known if they all share it."""
    nodes = {device.node for device in candidates}
    return candidates[0]._replace(name=name) if len(nodes) == 1 else Device(name, doubt=doubt)


def _visible(devices: Sequence[Device], text: str | None, by_name: Callable[[str], Device | None]) -> list[Device]:
    """Read a *_VISIBLE_DEVICES list: indices or names, up to the first bad one. An empty list hides every device."""
    if text is None:
        return list(devices)
    chosen = []
    for word in map(clean, clean(text).split(",")):
        index = natural(word)
        if index is not None and index >= len(devices):
            break
        device = by_name(word) if index is None else devices[index]
        if device is None:
            break
        chosen.append(device)
    return chosen


def _visible_alike(gpus: Sequence[Device], text: str | None) -> list[Device]:
    """Read such a list for GPUs whose serials are unknown, so that any may be the one that a serial names."""
    return _visible(gpus, text, lambda word: gpus[0] if word.upper().startswith(("GPU-", "MIG-")) else None)


def _by_serial(reader: Reader, serials: Sequence[str], devices: Sequence[Device], word: str) -> Device | None:
    """Return the one device whose serial starts with the word. A snapshot's digests match only whole serials."""
    word = word.lower()
    if any(serial.startswith(DIGEST_PREFIX) for serial in serials):
        whole = [
            device for serial, device in zip(serials, devices, strict=True) if serial == reader.recorded_serial(word)
        ]
        return whole[0] if whole else _one_of(devices, word[:12], "a snapshot matches only whole UUIDs")
    matches = [device for serial, device in zip(serials, devices, strict=True) if serial.lower().startswith(word)]
    return matches[0] if len(matches) == 1 else None
