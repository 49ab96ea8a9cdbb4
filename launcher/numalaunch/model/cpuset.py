"""An immutable set of CPU or node ids, read and written in the kernel's forms."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Set

MAX_ID = 65535
_RANGE = re.compile(r"([0-9]+)(?:\s*-\s*([0-9]+)(?:\s*:\s*0*([1-9][0-9]*))?)?")
_LIST_FORM = "write ids and ranges such as 0-3,8 or, with a stride, 0-14:2"
# Overlapping ranges may name this many ids in all. More would only keep the parser busy.
_MOST_NAMED_IDS = 16 * MAX_ID
# Strides are less familiar than plain lists, so they are shown only where they save more characters than this.
_WORTHWHILE_SAVING = 12


class CpuSet(frozenset[int]):
    """This set iterates in ascending order and prints as a kernel list."""

    __slots__ = ()

    @classmethod
    def parse(cls, text: str) -> CpuSet:
        """Read `0-3, 8` or `0-14:2`. The ValueError says what to write instead."""
        ids: set[int] = set()
        named = 0
        for part in dict.fromkeys(text.split(",")):
            if not part.strip():
                continue
            span = _parse_range(part)
            named += len(span)
            if named > _MOST_NAMED_IDS:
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
        ids = list(self)
        found = []
        start = 0
        while start < len(ids):
            end = start + 1
            step = ids[end] - ids[start] if end < len(ids) else 1
            while end < len(ids) and ids[end] - ids[end - 1] == step:
                end += 1
            # Any two ids make a progression, but the second may begin a longer one.
            if end - start == 2 and step > 1:
                end = start + 1
                step = 1
            found.append(range(ids[start], ids[end - 1] + 1, step))
            start = end
        return found

    def brief(self) -> str:
        """Write the list for people, with strides where they shorten it much. `parse` reads those too."""
        plain = str(self)
        strided = ",".join(map(_format_range, self.strides()))
        return strided if len(plain) - len(strided) > _WORTHWHILE_SAVING else plain


NO_CPUS = CpuSet()


def union(sets: Iterable[CpuSet]) -> CpuSet:
    return CpuSet(frozenset[int]().union(*set(sets)))


def _format_range(ids: range) -> str:
    if len(ids) == 1:
        return str(ids[0])
    if ids.step == 1:
        return f"{ids[0]}-{ids[-1]}"
    return f"{ids[0]}-{ids[-1]}:{ids.step}"


def _parse_range(part: str) -> range:
    found = _RANGE.fullmatch(part.strip())
    if not found:
        raise ValueError(_LIST_FORM)
    first, last, stride = found.groups()
    texts = (first, last or first, stride or "1")
    # The length is checked first, since int() refuses a very long number with an error of its own.
    if any(len(text) > 20 or int(text) > MAX_ID for text in texts):
        raise ValueError(f"ids end at {MAX_ID}; name only ids that exist")
    start, stop, step = map(int, texts)
    if stop < start:
        raise ValueError(f"the range {start}-{stop} runs backwards; write {stop}-{start}")
    return range(start, stop + 1, step)
