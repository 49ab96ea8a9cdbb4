"""Give this process the plan's steady heap. glibc has read the variables for that only as the process started."""

from collections.abc import Mapping

from ..command.allocator import STEADY_HEAP

# A little below the largest block whose size glibc takes as its threshold, since malloc adds a header.
_BLOCK_SIZE = 31 << 20


def has_steady_heap(variables: Mapping[str, str | None]) -> bool:
    return STEADY_HEAP.items() <= variables.items()


def steady_the_heap() -> None:
    """Free one large block, whose pages are never touched, so that glibc raises its thresholds by itself.

    Unlike mallopt, that leaves alone any thresholds that the program has set.
    """
    bytes(_BLOCK_SIZE)
