"""How much memory a release of SGLang takes on CPU, by running its own budget code on a made-up host.

SGLang's code counts the nodes and finds each rank's free memory. This file supplies the host and the default
fraction, and subtracts the slack from that figure as SGLang's model runner does.
"""

import collections
import functools
from types import SimpleNamespace
from unittest.mock import MagicMock

from support.foreign import ForeignProcess, source_of
from support.machines import ids

GIB = 1 << 30
# The module with the budget code, and the fraction that a server with a bind list takes.
RELEASES = {"0.5.9": ("sglang.srt.utils.common", 0.88), "1.0.1": ("sglang.srt.utils.device", 0.95)}
_FUNCTIONS = (
    "get_available_gpu_memory",
    "get_free_cpu_memory",
    "get_cpu_ids_by_node",
    "get_physical_cpus_by_numa",
    "get_physical_cpus_by_numa_or_block",
    "parse_lscpu_topology",
)


def free_bytes(shape, node):
    return shape.gib.get(node, 64) * GIB * 3 // 4


def cpu_groups(version, shape, mask):
    """The lists that its ranks take in turn when it is given none."""
    return _functions(version, shape, mask, used=0)["get_cpu_ids_by_node"]()


def cache_bytes(version, shape, mask, weights, fraction=None):
    """Of each rank, on a host where all the ranks together have loaded `weights`."""
    before, after = (
        _functions(version, shape, mask, used)["get_available_gpu_memory"]("cpu", 0) * GIB for used in (0, weights)
    )
    return after - before * (1 - (fraction or RELEASES[version][1]))


def _functions(version, shape, mask, used):
    free = sum(free_bytes(shape, node) for node in shape.nodes) - used
    cgroup = {"/sys/fs/cgroup/memory.max": shape.memory_limit_gib * GIB or None, "/sys/fs/cgroup/memory.current": used}
    scope = {
        "psutil": SimpleNamespace(
            virtual_memory=lambda: SimpleNamespace(available=free),
            Process=lambda: SimpleNamespace(cpu_affinity=lambda: list(mask)),
        ),
        "subprocess": SimpleNamespace(check_output=lambda command, **_: _lscpu(shape, "Cache" in command[1])),
        "get_instance_memory_status": cgroup.get,
        "defaultdict": collections.defaultdict,
        "lru_cache": functools.lru_cache,
        "torch": MagicMock(),
    }
    return ForeignProcess(source_of("sglang", version), {}).lift(RELEASES[version][0], _FUNCTIONS, **scope)


def _lscpu(shape, with_caches):
    caches = list(map(ids, shape.l3 or shape.nodes.values()))
    lines = []
    for node, cpus in shape.nodes.items():
        for cpu in ids(cpus):
            cache = next(index for index, group in enumerate(caches) if cpu in group)
            lines.append(
                f"{cpu},{min(shape.siblings(cpu))},{node},{node}" + (f",,0:0:0:{cache}" if with_caches else "")
            )
    return "\n".join(lines)
