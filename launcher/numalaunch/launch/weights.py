"""Mapped weights stay on whichever node read them first. If that was another, have the server read its own copy."""

import mmap
import os

from ..model.cpuset import CpuSet, union
from ..model.machine import Machine
from ..model.notes import info, warning
from ..model.parsers import natural
from ..model.plan import Plan, Policy
from ..model.workload import Workload
from ..placement.allowance import holds_a_copy
from ..system.reader import LiveReader

# So many pages, spread evenly over the largest file, stand for all of the weights.
_SAMPLES = 32
# Up to this part of them may lie on the wrong node, since a copy costs memory and time.
_TOLERATED = 0.15
# Interleaved weights need only be spread roughly: a node may hold this many times its even part.
_UNEVENNESS = 1.5


def with_local_weights(plan: Plan, machine: Machine, workload: Workload) -> Plan:
    """Have the server read a copy of its weights if the page cache holds them on the wrong nodes.

    Call it under the plan's mask and policy. It moves and drops no page, since another server may be using it.
    """
    nodes = union(rank.nodes for rank in plan.ranks)
    reads_a_copy_already = workload.memory.unmapping.keys() <= plan.env.keys()
    is_placed = plan.pinned or plan.memory.nodes
    any_node_will_do = nodes >= machine.usable_nodes and plan.memory.policy != "interleave"
    if reads_a_copy_already or not is_placed or any_node_will_do:
        return plan
    try:
        pages = _sampled_pages(max(workload.memory.mapped_files, key=os.path.getsize))
    except (OSError, ValueError):  # the server says what is wrong with its model
        return plan
    if _count_misplaced(pages, nodes, plan.memory.policy) <= _TOLERATED * sum(pages.values()):
        return plan

    problem = f"the page cache holds the weights on node {CpuSet(pages)}, where they would stay, and not on {nodes}"
    if not holds_a_copy(plan.placement, machine, workload):
        note = warning("remote-memory", f"{problem}; a copy would not fit, so drop them from the cache, or allow more")
        return plan.noted(note)
    note = info("own-weights", f"the weights are read, not mapped, since {problem}", logged=True)
    return plan._replace(env={**plan.env, **workload.memory.unmapping}).noted(note)


def _count_misplaced(pages: dict[int, int], nodes: CpuSet, policy: Policy) -> float:
    """Count the pages outside the planned nodes, and under interleaving those that crowd one of them."""
    most_on_a_node: float = sum(pages.values())
    if policy == "interleave":
        most_on_a_node *= _UNEVENNESS / len(nodes)
    outside = sum(count for node, count in pages.items() if node not in nodes)
    crowding = sum(max(0, count - most_on_a_node) for node, count in pages.items() if node in nodes)
    return outside + crowding


def _sampled_pages(path: str) -> dict[int, int]:
    """Count some of a file's pages by node. One that is not cached is read to where the server would put it."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        mapped.madvise(mmap.MADV_RANDOM)  # no reading ahead
        for sample in range(_SAMPLES):
            # Touch the middle of each slice. That skips the header, which every tool that names the model reads.
            mapped[len(mapped) * (2 * sample + 1) // (2 * _SAMPLES)]
        return _mapped_pages(path)


def _mapped_pages(path: str) -> dict[int, int]:
    """Ask the kernel on which nodes this process's shared mapping of a file has pages."""
    reader = LiveReader()
    # The mapping is found by the last word of its path, since under overlayfs the inode would not match.
    name = os.path.realpath(path).split()[-1]
    starts = set()
    for line in (reader.text("/proc/self/maps") or "").splitlines():
        addresses, permissions, *_, last_word = line.split()
        if permissions == "r--s" and last_word == name:
            starts.add(addresses.partition("-")[0])

    pages = {}
    for line in (reader.text("/proc/self/numa_maps") or "").splitlines():
        start, *words = line.split()
        if start not in starts:
            continue
        for word in words:
            if word.startswith("N"):  # N1=20 means 20 pages on node 1
                node, _, count = word[1:].partition("=")
                pages[int(node)] = natural(count) or 0
    return pages
