"""Walk the values in JSON lines or JSON arrays, and decode only one at a time, so that a large file stays small."""

import codecs
import json
import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

_DECODER = json.JSONDecoder()
_FIRST_WINDOW = 512
# Files that were joined have a byte-order mark in the middle.
_NOT_BLANK = re.compile(r"[^\s\ufeff]")


class Value(NamedTuple):
    """A value at the byte `start`. `item` is its number in an array that begins at `line`, or 0 outside an array."""

    content: object
    start: int
    line: int
    item: int


class NotJson(Exception):
    """The file stops being JSON at this line."""

    def __init__(self, line: int) -> None:
        self.line = line


class NotUtf8(Exception):
    """The file stops being UTF-8 at this line."""

    def __init__(self, line: int) -> None:
        self.line = line


class JsonValues:
    """The values in some bytes. An array at the top stands for its items."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __iter__(self) -> Iterator[Value]:
        line = 1
        start = 0
        end = 0
        while (found := self._skip_blanks(end)) < len(self._data):
            line += self._data.count(b"\n", start, found)
            start = found
            if self._data.startswith(b"[", start):
                end = yield from self._items(start, line)
                continue
            try:
                content, end = self._decode(start)
            except NotJson:
                raise NotJson(line) from None  # a line that was cut short shows as an error only in the next one
            yield Value(content, start, line, item=0)

    def content_at(self, start: int) -> object:
        """Return the content of the value that iteration found at this byte."""
        content, _ = self._decode(start)
        return content

    def _items(self, start: int, line: int) -> Generator[Value, None, int]:
        """Yield the items of the array that begins at `start`, and return where it ends."""
        position = self._skip_blanks(start + 1)
        if self._data.startswith(b"]", position):
            return position + 1
        number = 0
        while True:
            number += 1
            content, end = self._decode(position)
            yield Value(content, position, line, number)
            position = self._skip_blanks(end)
            if self._data.startswith(b"]", position):
                return position + 1
            if not self._data.startswith(b",", position):
                raise NotJson(self._line_at(position))
            position = self._skip_blanks(position + 1)

    def _decode(self, start: int) -> tuple[object, int]:
        """Return the value that begins at `start` and where it ends, from a window that grows until it holds all."""
        size = _FIRST_WINDOW
        while True:
            text = self._text(start, size)
            try:
                content, length = _DECODER.raw_decode(text)
                return content, start + len(text[:length].encode())
            except json.JSONDecodeError as error:
                if start + size >= len(self._data):
                    raise NotJson(self._line_at(start) + error.lineno - 1) from None
            except (ValueError, RecursionError):
                raise NotJson(self._line_at(start)) from None
            size *= 4

    def _skip_blanks(self, start: int) -> int:
        """Return the first position from `start` on that is not blank, or the end."""
        while start < len(self._data):
            text = self._text(start, _FIRST_WINDOW)
            if found := _NOT_BLANK.search(text):
                return start + len(text[: found.start()].encode())
            start += len(text.encode())
        return start

    def _text(self, start: int, size: int) -> str:
        """Return the whole characters among `size` bytes from `start`."""
        is_last = start + size >= len(self._data)
        try:
            text, _ = codecs.utf_8_decode(memoryview(self._data)[start : start + size], "strict", is_last)
        except UnicodeDecodeError as error:
            raise NotUtf8(self._line_at(start + error.start)) from None
        return text

    def _line_at(self, position: int) -> int:
        return self._data.count(b"\n", 0, position) + 1
