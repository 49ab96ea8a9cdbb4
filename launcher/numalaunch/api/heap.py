"""Give this process the plan's steady heap. glibc has read the variables for that only as the process started."""

from collections.abc import Mapping
from contextlib import suppress

from ..command.allocator import ARENA_LIMIT, STEADY_HEAP

_M_ARENA_MAX = -8
# A little below the largest block whose size glibc takes as its threshold, since malloc adds a header.
_BLOCK_SIZE = 31 << 20


def has_steady_heap(variables: Mapping[str, str | None]) -> bool:
    return STEADY_HEAP.items() <= variables.items()


def steady_the_heap(variables: Mapping[str, str | None]) -> None:
    """Limit the arenas, and free one large untouched block so that glibc raises its thresholds by itself.

    Unlike mallopt, the block leaves alone any thresholds that the program has set.
    """
    with suppress(ImportError, OSError, AttributeError, MemoryError):  # no ctypes, no glibc, or no address space
        if variables.get(ARENA_LIMIT):
            import ctypes

            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
        bytes(_BLOCK_SIZE)
