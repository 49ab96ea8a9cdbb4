"""An immutable set of CPU or node ids, read and written in the kernel's forms."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Set

MAX_ID = 65535
_RANGE = re.compile(r"([0-9]+)(?:\s*-\s*([0-9]+)(?:\s*:\s*0*([1-9][0-9]*))?)?")
_LIST_FORM = "write ids and ranges such as 0-3,8 or, with a stride, 0-14:2"


class CpuSet(frozenset[int]):
    """Iterates in ascending order and prints as a kernel list."""

    __slots__ = ()

    @classmethod
    def parse(cls, text: str) -> CpuSet:
        """Read `0-3, 8` or `0-14:2`. The ValueError says what to write instead."""
        ids: set[int] = set()
        work = 0
        for part in dict.fromkeys(text.split(",")):
            if part.strip():
                span = _parse_range(part)
                work += len(span)
                if work > 16 * MAX_ID:
                    raise ValueError("it repeats the same ids beyond reason; name each once")
                ids.update(span)
        return cls(ids)

    @classmethod
    def from_mask(cls, text: str) -> CpuSet:
        """Read a hex mask such as `00000000,00000101`."""
        bits = f"{int(text.replace(',', ''), 16):b}"
        if len(bits) > MAX_ID + 1 or bits[0] == "-":
            raise ValueError("not a CPU mask")
        return cls(index for index, bit in enumerate(reversed(bits)) if bit == "1")

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(super().__iter__()))

    def __and__(self, other: Set[object]) -> CpuSet:
        return CpuSet(super().__and__(other))

    def __or__(self, other: Set[int]) -> CpuSet:  # type: ignore[override]
        return CpuSet(super().__or__(other))

    def __sub__(self, other: Set[object]) -> CpuSet:
        return CpuSet(super().__sub__(other))

    def __str__(self) -> str:
        runs: list[list[int]] = []
        for number in self:
            if runs and runs[-1][1] == number - 1:
                runs[-1][1] = number
            else:
                runs.append([number, number])
        return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)

    def __repr__(self) -> str:
        return f"CpuSet({self})"

    def strides(self) -> list[range]:
        """Cover the set with arithmetic progressions, taken greedily from the lowest id."""
        ids, found, start = list(self), [], 0
        while start < len(ids):
            end = start + 1
            step = ids[end] - ids[start] if end < len(ids) else 1
            while end < len(ids) and ids[end] - ids[end - 1] == step:
                end += 1
            if end - start == 2 and step > 1:
                end, step = start + 1, 1
            found.append(range(ids[start], ids[end - 1] + 1, step))
            start = end
        return found

    def brief(self) -> str:
        """The list for people: with strides, which `parse` also reads, where they shorten it much."""
        plain = str(self)
        strided = ",".join(
            str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" + (f":{run.step}" if run.step > 1 else "")
            for run in self.strides()
        )
        return strided if len(strided) + 12 < len(plain) else plain


NO_CPUS = CpuSet()


def union(sets: Iterable[CpuSet]) -> CpuSet:
    return CpuSet(frozenset[int]().union(*set(sets)))


def _parse_range(part: str) -> range:
    found = _RANGE.fullmatch(part.strip())
    if not found:
        raise ValueError(_LIST_FORM)
    texts = found[1], found[2] or found[1], found[3] or "1"
    if any(len(text) > 20 or int(text) > MAX_ID for text in texts):
        raise ValueError(f"ids end at {MAX_ID}; name only ids that exist")
    start, stop, step = map(int, texts)
    if stop < start:
        raise ValueError(f"the range {start}-{stop} runs backwards; write {stop}-{start}")
    return range(start, stop + 1, step)
