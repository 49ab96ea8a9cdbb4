"""Count a process's resident pages by node and kind, from /proc/PID/numa_maps."""

import re
from collections import Counter

from ..model.cpuset import CpuSet, union
from ..system.reader import Reader
from .observation import Pages

# The kernel escapes spaces and `=` in file names, so no name can pass for a field.
_NODE_PAGES = re.compile(r" N(\d+)=(\d+)")
_FIELDS = re.compile(r" (anon|mapmax|kernelpagesize_kB)=(\d+)")
_POLICY = re.compile(r"\w+ (?:weighted )?(?P<mode>interleave|bind|prefer)(?: \(many\))?(?:=[\w|]+)?:(?P<nodes>[\d,-]+)")
# A GGUF file, by its name. Hugging Face's cache and Ollama's store keep it under a hash, among other things.
_NAMED_WEIGHTS = re.compile(r" file=\S*\.gguf(?:\\040\(deleted\))? ")
_HASHED_WEIGHTS = re.compile(r" file=\S*/blobs/(?:sha256-)?[0-9a-f]{64}")


def read_pages(reader: Reader, pid: int, name: str) -> Pages | None:
    """Return a process's pages, or None if they may not be read. Without NUMA, or once it has exited, it has none."""
    path = f"/proc/{pid}/numa_maps"
    text = reader.text(path)
    if text is None and reader.forbids(path):
        return None
    return parse_numa_maps(text or "", maps_only_gguf="llama" in name)


def parse_numa_maps(text: str, maps_only_gguf: bool = False) -> Pages:
    """Add up the mappings. In a program that `maps_only_gguf`, a file that is named by its hash is a model too."""
    private = Counter[int]()
    interleaved = Counter[int]()
    shared = Counter[int]()
    weights = Counter[int]()
    weights_are_shared = False
    policy_lists = set()
    for line in text.splitlines():
        policy = _POLICY.match(line)
        interleaves = policy is not None and policy["mode"] == "interleave"
        if policy and not interleaves:
            policy_lists.add(policy["nodes"])
        counts = {int(node): int(count) for node, count in _NODE_PAGES.findall(line)}
        fields = {name: int(value) for name, value in _FIELDS.findall(line)}
        page_bytes = fields.get("kernelpagesize_kB", 4) << 10
        sizes = {node: count * page_bytes for node, count in counts.items()}
        others_map_it = "mapmax" in fields
        is_anonymous = fields.get("anon") == sum(counts.values())
        if others_map_it or not is_anonymous:
            shared.update(sizes)
            if _NAMED_WEIGHTS.search(line) or (maps_only_gguf and _HASHED_WEIGHTS.search(line)):
                weights.update(sizes)
                weights_are_shared |= others_map_it
        elif interleaves:
            interleaved.update(sizes)
        else:
            private.update(sizes)
    policy_nodes = union(map(CpuSet.parse, policy_lists))
    return Pages(dict(private), dict(interleaved), dict(shared), policy_nodes, dict(weights), weights_are_shared)
