"""Mapped weights stay on whichever node read them first. If that was another, have the server read its own copy."""

import mmap
import os

from ..model.cpuset import CpuSet, union
from ..model.machine import Machine
from ..model.parsers import natural
from ..model.plan import Plan, Workload, info, warning
from ..placement.allowance import holds_a_copy
from ..system.reader import LiveReader

_SAMPLES = 32
_TOLERATED = 0.15


def with_local_weights(plan: Plan, machine: Machine, workload: Workload) -> Plan:
    """Call it under the plan's mask and policy. It moves and drops no page, since another server may be using it."""
    nodes = union(rank.nodes for rank in plan.ranks)
    if workload.memory.unmapping.keys() <= plan.env.keys() or not (plan.pinned or plan.memory.nodes):
        return plan
    if nodes >= machine.usable_nodes and plan.memory.policy != "interleave":
        return plan
    try:
        pages = _sampled_pages(max(workload.memory.mapped_files, key=os.path.getsize))
    except (OSError, ValueError):  # the server says what is wrong with its model
        return plan
    # Interleaved weights must also be spread, if only roughly.
    fair = sum(pages.values()) * (1.5 / len(nodes) if plan.memory.policy == "interleave" else 1)
    misplaced = sum(max(0, count - fair) if node in nodes else count for node, count in pages.items())
    if misplaced <= _TOLERATED * sum(pages.values()):
        return plan
    problem = f"the page cache holds the weights on node {CpuSet(pages)}, where they would stay, and not on {nodes}"
    if not holds_a_copy(plan.placement, machine, workload):
        note = warning("remote-memory", f"{problem}; a copy would not fit, so drop them from the cache, or allow more")
        return plan.noted(note)
    note = info("own-weights", f"the weights are read, not mapped, since {problem}", logged=True)
    return plan._replace(env={**plan.env, **workload.memory.unmapping}).noted(note)


def _sampled_pages(path: str) -> dict[int, int]:
    """Count some of a file's pages by node. One that is not cached is read to where the server would put it."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        mapped.madvise(mmap.MADV_RANDOM)  # no reading ahead
        for sample in range(_SAMPLES):
            # The header is skipped: every tool that names the model reads that.
            mapped[len(mapped) * (2 * sample + 1) // (2 * _SAMPLES)]
        reader = LiveReader()
        name = os.path.realpath(path).split()[-1]  # under overlayfs the inode would not match
        regions = (line.split() for line in (reader.text("/proc/self/maps") or "").splitlines())
        starts = {region[0].partition("-")[0] for region in regions if (region[1], region[-1]) == ("r--s", name)}
        lines = (line.split() for line in (reader.text("/proc/self/numa_maps") or "").splitlines())
        counts = (word[1:].partition("=") for line in lines if line[0] in starts for word in line if word[0] == "N")
        return {int(node): natural(count) or 0 for node, _, count in counts}
