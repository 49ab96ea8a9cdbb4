"""What the accelerator families share: PCI locality, and the grammar of *_VISIBLE_DEVICES."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import sha256

from ...model.machine import Device
from ...model.parsers import clean, natural
from ..reader import Reader

PCI_DIR = "/sys/bus/pci/devices"
DIGEST_PREFIX = "sha256:"


def is_granted(reader: Reader, path: str) -> bool:
    """A container has only its own device files. Slurm leaves them all in place, and denies the others by cgroup."""
    return reader.exists(path) and not reader.forbids(path)


def granted_numbers(reader: Reader, prefix: str) -> list[int]:
    return [number for number in reader.numbered("/dev", prefix) if is_granted(reader, f"/dev/{prefix}{number}")]


def pci_device(reader: Reader, address: str) -> Device:
    node = reader.number(f"{PCI_DIR}/{address}/numa_node")
    return Device(address, doubt="the firmware names none") if node is None else Device(address, node)


def one_of(candidates: Sequence[Device], name: str, doubt: str) -> Device:
    """A device that cannot be told from the others still has a known node when they all share it."""
    nodes = {device.node for device in candidates}
    return replace(candidates[0], name=name) if len(nodes) == 1 else Device(name, doubt=doubt)


def visible(devices: Sequence[Device], text: str | None, by_name: Callable[[str], Device | None]) -> list[Device]:
    """Indices or names, kept in order up to the first bad one. An empty list hides every device."""
    if text is None:
        return list(devices)
    chosen = []
    for word in map(clean, clean(text).split(",")):
        index = natural(word)
        device = by_name(word) if index is None else devices[index] if index < len(devices) else None
        if device is None:
            break
        chosen.append(device)
    return chosen


def by_serial(serials: Sequence[str], devices: Sequence[Device], word: str) -> Device | None:
    """The one device whose serial starts with the word. A snapshot keeps only digests, which match whole serials."""
    word = word.lower()
    if any(serial.startswith(DIGEST_PREFIX) for serial in serials):
        whole = [device for serial, device in zip(serials, devices, strict=True) if serial == digest(word)]
        return whole[0] if whole else one_of(devices, word[:12], "a snapshot matches only whole UUIDs")
    matches = [device for serial, device in zip(serials, devices, strict=True) if serial.lower().startswith(word)]
    return matches[0] if len(matches) == 1 else None


def digest(serial: str) -> str:
    return DIGEST_PREFIX + sha256(serial.lower().encode(errors="replace")).hexdigest()[:16]
