"""Parse the /proc files that only `check` and `repin` read."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from ...model.cpuset import CpuSet, union
from ..observation import Pages

_NODE_PAGES = re.compile(r" N(\d+)=(\d+)")
_FIELDS = re.compile(r" (anon|mapmax|kernelpagesize_kB)=(\d+)")
_POLICY = re.compile(r"\w+ (?:weighted )?(interleave|bind|prefer)(?: \(many\))?(?:=[\w|]+)?:([\d,-]+)")
# A GGUF file, by its name. Hugging Face's cache and Ollama's store keep it under a hash, among other things.
_NAMED_WEIGHTS = re.compile(r" file=\S*\.gguf(?:\\040\(deleted\))? ")
_HASHED_WEIGHTS = re.compile(r" file=\S*/blobs/(?:sha256-)?[0-9a-f]{64}")
_DEVICE = re.compile(r"/dev/(nvidia|kfd|dri/render|davinci|accel|neuron|vfio)|\[vfio-device\]")


class Schedule(NamedTuple):
    """Seconds on a CPU, and seconds waiting for one."""

    run: float
    wait: float


def parse_schedstat(text: str) -> Schedule | None:
    """Some kernels lack the file, and some fill it with zeros."""
    fields = text.split()
    if len(fields) < 3 or fields[2] == "0":
        return None
    return Schedule(int(fields[0]) / 1e9, int(fields[1]) / 1e9)


def parse_numa_maps(text: str, maps_only_gguf: bool = False) -> Pages:
    """The kernel escapes spaces and `=` in file names, so no name can pass for a field."""
    private, interleaved, shared = Counter[int](), Counter[int](), Counter[int]()
    named, weights, weights_are_shared = set(), Counter[int](), False
    for line in text.splitlines():
        policy = _POLICY.match(line)
        interleaves = policy is not None and policy[1] == "interleave"
        if policy and not interleaves:
            named.add(policy[2])
        counts = {int(node): int(count) for node, count in _NODE_PAGES.findall(line)}
        fields = {name: int(value) for name, value in _FIELDS.findall(line)}
        own = "mapmax" not in fields and fields.get("anon") == sum(counts.values())
        kind = (interleaved if interleaves else private) if own else shared
        sizes = {node: count * fields.get("kernelpagesize_kB", 4) << 10 for node, count in counts.items()}
        kind.update(sizes)
        if not own and (_NAMED_WEIGHTS.search(line) or (maps_only_gguf and _HASHED_WEIGHTS.search(line))):
            weights.update(sizes)
            weights_are_shared |= "mapmax" in fields
    policy_nodes = union(map(CpuSet.parse, named))
    return Pages(dict(private), dict(interleaved), dict(shared), policy_nodes, dict(weights), weights_are_shared)


def maps_accelerator(maps: str) -> bool:
    return _DEVICE.search(maps) is not None


def assists_a_pool(cmdline: str) -> bool:
    return "multiprocessing.resource_tracker" in cmdline or "multiprocessing.forkserver" in cmdline
