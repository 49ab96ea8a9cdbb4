"""JSON values that are too long to decode at once. They stay in the file's bytes, and are decoded a part at a time."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from .load import Piece

_HASH_GROUPS = 256


@dataclass(frozen=True)
class Long:
    """A value at the `span` of a file's `data`.

    A slice in `parts` is a run of whole characters, items or fields. An item or a field that is long itself stands
    there in a list or a dict of its own.
    """

    brackets: ClassVar[str]
    data: memoryview = field(repr=False)
    span: slice
    parts: list[Any]

    def __bool__(self) -> bool:
        return bool(self.parts)

    def batches(self) -> Iterator[Any]:
        """Yield each part as a new text, list or dict."""
        for part in self.parts:
            if isinstance(part, slice):
                yield json.loads(self.brackets[0] + str(self.data[part], "utf-8") + self.brackets[1])
            else:
                yield part.copy()


class LongText(Long):
    brackets = '""'


class LongArray(Long):
    brackets = "[]"


@dataclass(frozen=True)
class LongObject(Long):
    """`changes` are set in the object, and a null one is removed."""

    brackets = "{}"
    changes: Mapping[str, object] = field(default_factory=dict)

    def get(self, name: str) -> object:
        """Return a field's value, or None."""
        found = None
        for batch in self.batches():
            found = batch.get(name, found)
        return self.changes.get(name, found)

    def fields(self) -> Iterator[dict[str, object]]:
        """Yield the changed fields in batches. As in a dict, a repeated name has its first place and its last value."""
        settled = {**self._repeated_fields, **self.changes}
        removed = {name for name, value in self.changes.items() if value is None}
        unplaced = {name: value for name, value in settled.items() if name not in removed}
        for batch in self.batches():
            for name in batch.keys() & settled.keys():
                if name in unplaced:
                    batch[name] = unplaced.pop(name)
                else:
                    del batch[name]
            yield batch
        yield unplaced

    @cached_property
    def _repeated_fields(self) -> dict[str, object]:
        """Hold the last value of each name that may be in several parts. A set of all names would be too large."""
        groups: dict[int, array[int]] = defaultdict(lambda: array("q"))
        for batch in self.batches():
            for code in map(hash, batch):
                groups[code % _HASH_GROUPS].append(code)
        repeated = {code for group in groups.values() for code, count in Counter(group).items() if count > 1}
        if not repeated:
            return {}
        return {name: value for batch in self.batches() for name, value in batch.items() if hash(name) in repeated}


def whole(value: object) -> Any:
    """Return a value fully decoded, however much memory that takes."""
    if isinstance(value, Long):
        return json.loads(str(value.data[value.span], "utf-8"))
    return value


def pieces_of(value: object, encoder: json.JSONEncoder) -> Iterator[Piece]:
    """Yield a value's JSON in the encoder's style. Unless that is ASCII, a long text is the file's own bytes."""
    if not isinstance(value, Long):
        yield _encoded(value, encoder)
        return
    yield value.brackets[0].encode()
    if isinstance(value, LongObject):
        yield from _joined(_field_runs(value, encoder), encoder)
    elif isinstance(value, LongArray):
        yield from _joined(_item_runs(value, encoder), encoder)
    elif encoder.ensure_ascii:
        yield from (_encoded(text, encoder)[1:-1] for text in value.batches())
    else:
        yield from (value.data[part] for part in value.parts)
    yield value.brackets[1].encode()


def _item_runs(value: LongArray, encoder: json.JSONEncoder) -> Iterator[Iterable[Piece]]:
    for items in value.batches():
        if isinstance(items[0], Long):
            yield pieces_of(items[0], encoder)
        else:
            yield [_encoded(items, encoder)[1:-1]]


def _field_runs(value: LongObject, encoder: json.JSONEncoder) -> Iterator[Iterable[Piece]]:
    for fields in value.fields():
        if any(isinstance(each, Long) for each in fields.values()):
            yield from (_field(name, each, encoder) for name, each in fields.items())
        elif fields:
            yield [_encoded(fields, encoder)[1:-1]]


def _field(name: str, value: object, encoder: json.JSONEncoder) -> Iterator[Piece]:
    yield _encoded(name, encoder) + encoder.key_separator.encode()
    yield from pieces_of(value, encoder)


def _joined(runs: Iterable[Iterable[Piece]], encoder: json.JSONEncoder) -> Iterator[Piece]:
    for number, run in enumerate(runs):
        if number:
            yield encoder.item_separator.encode()
        yield from run


def _encoded(value: object, encoder: json.JSONEncoder) -> bytes:
    """Return a short value's JSON. Half of a surrogate pair has no UTF-8, and Python escapes it just as JSON does."""
    return encoder.encode(value).encode(errors="backslashreplace")
