"""Move a process's own pages between nodes, and none that it shares."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from numalaunch_native import Numa

from ...model.cpuset import CpuSet

_CAPABILITY_VERSION = 0x20080522
_SYS_NICE = 1 << 23
_Header = ctypes.c_uint32 * 2  # the version, and 0 for this thread
_Sets = ctypes.c_uint32 * 6  # effective, permitted and inheritable: the low words, then the high


def migrate_private_pages(pid: int, source: CpuSet, target: CpuSet) -> None:
    """With CAP_SYS_NICE the kernel would also move the libraries and weights that other servers have mapped."""
    with _without_sys_nice():
        Numa().migrate_pages(pid, source, target)


@contextmanager
def _without_sys_nice() -> Iterator[None]:
    held = _Sets()
    _call("capget", held)
    if not held[0] & _SYS_NICE:
        yield
        return
    _call("capset", _Sets(held[0] & ~_SYS_NICE, *held[1:]))
    try:
        yield
    finally:
        _call("capset", held)


def _call(name: str, sets: ctypes.Array[ctypes.c_uint32]) -> None:
    function = ctypes.CDLL(None, use_errno=True)[name]
    function.argtypes, function.restype = [ctypes.POINTER(ctypes.c_uint32)] * 2, ctypes.c_int
    if function(_Header(_CAPABILITY_VERSION, 0), sets):
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
