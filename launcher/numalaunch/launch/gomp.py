"""Recover the CPU mask that a preloaded libgomp narrowed while it was being loaded."""

import contextlib
import ctypes
import os

from ..system.cgroup import Cgroups
from ..system.reader import LiveReader
from ..system.topology import CPU_DIR


def restore_mask() -> None:
    """libgomp remembers only how many CPUs the mask had, so take the first likely mask of that size."""
    runtime = ctypes.CDLL(None)
    if not hasattr(runtime, "omp_get_num_places") or hasattr(runtime, "__kmpc_fork_call"):
        return  # no libgomp; LLVM's and Intel's runtimes bind only once they are used
    places = _places(runtime)
    if not places:
        return
    reader = LiveReader()
    cpuset = Cgroups(reader).cpuset("cpus")
    candidates = (places, _parent_mask(), cpuset[0] if cpuset else None, reader.ids(f"{CPU_DIR}/online"))
    count = _call(runtime, "omp_get_num_procs")
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, next((mask for mask in candidates if mask and len(mask) == count), places))


def _places(runtime: ctypes.CDLL) -> frozenset[int]:
    read_ids = runtime.omp_get_place_proc_ids
    read_ids.argtypes, read_ids.restype = [ctypes.c_int, ctypes.POINTER(ctypes.c_int)], None
    cpus: set[int] = set()
    for place in range(_call(runtime, "omp_get_num_places")):
        ids = (ctypes.c_int * _call(runtime, "omp_get_place_num_procs", place))()
        read_ids(place, ids)
        cpus.update(ids)
    return frozenset(cpus)


def _call(runtime: ctypes.CDLL, name: str, *numbers: int) -> int:
    function = runtime[name]
    function.argtypes, function.restype = [ctypes.c_int] * len(numbers), ctypes.c_int
    return int(function(*numbers))


def _parent_mask() -> frozenset[int] | None:
    try:
        return frozenset(os.sched_getaffinity(os.getppid())) if os.getppid() else None
    except OSError:
        return None
