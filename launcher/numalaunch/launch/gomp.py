"""Recover the CPU mask that a preloaded libgomp narrowed while it was being loaded."""

import contextlib
import ctypes
import os

from ..system.cgroup import Cgroups
from ..system.reader import LiveReader
from ..system.topology import CPU_DIR


def restore_mask() -> None:
    """Set the mask that the process probably had before libgomp narrowed it.

    libgomp remembers only how many CPUs that had, so the first likely mask of that size is taken.
    """
    runtime = ctypes.CDLL(None)
    if not hasattr(runtime, "omp_get_num_places") or hasattr(runtime, "__kmpc_fork_call"):
        return  # no libgomp; LLVM's and Intel's runtimes bind only once they are used
    places: set[int] = set()
    for place in range(runtime.omp_get_num_places()):
        ids = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, ids)
        places.update(ids)
    if not places:
        return
    reader = LiveReader()
    cpuset = Cgroups(reader).cpuset("cpus")
    parents = reader.mask(os.getppid()) if os.getppid() else None
    candidates = (places, parents, cpuset[0] if cpuset else None, reader.ids(f"{CPU_DIR}/online"))
    count = runtime.omp_get_num_procs()
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, next((mask for mask in candidates if mask and len(mask) == count), places))
