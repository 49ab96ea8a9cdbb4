"""Memory-policy calls through libnuma, or through libc's syscall() where libnuma is absent.

Only libnuma's thin system-call wrappers are used: its numa_* helpers return nothing on failure, and
numa_available() can say yes under a seccomp filter that refuses every call. Each failure is an OSError.
"""

import ctypes
import errno
import os
import sys
from collections.abc import Callable, Iterable
from ctypes import POINTER, c_int, c_long, c_ulong, c_void_p

# The kernel's modes by number. The second "preferred" is MPOL_PREFERRED_MANY, which takes several nodes.
_MODES = ("default", "preferred", "bind", "interleave", "local", "preferred", "weighted-interleave")
_PREFERRED_MANY = 5
_MODE_BITS = 0xFF  # the rest are flags such as MPOL_F_STATIC_NODES
_WORD_BITS = 8 * ctypes.sizeof(c_ulong)
_MASK_BITS = 4096  # get_mempolicy wants room for every possible node; kernels allow 1,024
_MAXNODE = _MASK_BITS + 1  # the kernel reads one bit fewer than it is told

_Mask = c_ulong * (_MASK_BITS // _WORD_BITS)
_SIGNATURES: dict[str, list[type]] = {
    "set_mempolicy": [c_int, POINTER(c_ulong), c_ulong],
    "get_mempolicy": [POINTER(c_int), POINTER(c_ulong), c_ulong, c_void_p, c_ulong],
    "migrate_pages": [c_int, c_ulong, POINTER(c_ulong), POINTER(c_ulong)],
}
_GENERIC_NUMBERS = (237, 236, 238)
# System-call numbers of 64-bit processes, in the order of _SIGNATURES.
_NUMBERS = {
    "x86_64": (238, 239, 256),
    "aarch64": _GENERIC_NUMBERS,
    "riscv64": _GENERIC_NUMBERS,
    "loongarch64": _GENERIC_NUMBERS,
    "ppc64": (261, 260, 258),
    "ppc64le": (261, 260, 258),
    "s390x": (270, 269, 287),
}


class Numa:
    """The calling thread's memory policy, which exec and new threads inherit, and page migration."""

    def __init__(self, library: str = "libnuma.so.1") -> None:
        try:
            self._library = ctypes.CDLL(library, use_errno=True)
            self.backend = "libnuma"
        except OSError:
            self._library = ctypes.CDLL(None, use_errno=True)
            self.backend = "syscall"

    def get_policy(self) -> tuple[str, frozenset[int]]:
        """Return the mode and the nodes that the kernel holds."""
        mode = c_int()
        mask = _Mask()
        self._call("get_mempolicy", ctypes.byref(mode), mask, _MAXNODE, None, 0)
        number = mode.value & _MODE_BITS
        name = _MODES[number] if number < len(_MODES) else f"mode-{number}"
        return name, decode_mask(mask)

    def set_policy(self, mode: str, nodes: Iterable[int] = ()) -> frozenset[int]:
        """Set default, bind, preferred or interleave, and return the nodes read back.

        The kernel silently drops nodes outside the cpuset, so these can be fewer than were asked for.
        """
        wanted = frozenset(nodes)
        number = _PREFERRED_MANY if mode == "preferred" and len(wanted) > 1 else _MODES.index(mode)
        self._call("set_mempolicy", number, encode_mask(wanted), _MAXNODE)
        held_mode, held_nodes = self.get_policy()
        if held_mode != mode:
            raise OSError(errno.ENOTSUP, f"set_mempolicy: the kernel accepted {mode} but holds {held_mode}")
        return held_nodes

    def migrate_pages(self, pid: int, source: Iterable[int], target: Iterable[int]) -> int:
        """Move a process's pages between nodes, and return how many could not be moved."""
        return self._call("migrate_pages", pid, _MAXNODE, encode_mask(source), encode_mask(target))

    def _call(self, name: str, *arguments: object) -> int:
        result = self._bind(name)(*arguments)
        if result < 0:
            code = ctypes.get_errno()
            raise OSError(code, f"{name}: {os.strerror(code)}")
        return result

    def _bind(self, name: str) -> Callable[..., int]:
        """Return a function that makes a system call, through libnuma's wrapper or by the call's number."""
        if self.backend == "libnuma":
            function = self._library[name]
            function.argtypes = _SIGNATURES[name]
            function.restype = c_long
            return function
        machine = os.uname().machine
        if sys.platform != "linux" or _WORD_BITS != 64 or machine not in _NUMBERS:
            raise OSError(errno.ENOSYS, f"{name}: needs libnuma on {sys.platform} {machine}")
        number = _NUMBERS[machine][list(_SIGNATURES).index(name)]
        syscall = self._library["syscall"]
        # syscall() fetches every argument as a long.
        syscall.argtypes = [c_long, *(c_long if kind is c_int else kind for kind in _SIGNATURES[name])]
        syscall.restype = c_long
        return lambda *arguments: int(syscall(number, *arguments))


def encode_mask(nodes: Iterable[int]) -> ctypes.Array[c_ulong]:
    mask = _Mask()
    for node in nodes:
        if not 0 <= node < _MASK_BITS:
            raise OSError(errno.EINVAL, f"node {node} is outside 0-{_MASK_BITS - 1}")
        mask[node // _WORD_BITS] |= 1 << node % _WORD_BITS
    return mask


def decode_mask(mask: ctypes.Array[c_ulong]) -> frozenset[int]:
    nodes = []
    for index, word in enumerate(mask):
        for bit in range(word.bit_length()):
            if word & (1 << bit):
                nodes.append(index * _WORD_BITS + bit)
    return frozenset(nodes)
