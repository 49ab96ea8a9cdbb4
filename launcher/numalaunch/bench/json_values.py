"""Walk the values in JSON lines or JSON arrays, and decode only a little at a time, so that a file stays small."""

import codecs
import json
import re
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from .long_json import Long, LongArray, LongObject, LongText, whole

_DECODER = json.JSONDecoder()
_FIRST_WINDOW = 512
# Decoded JSON takes up to 30 times its bytes. A value over this window becomes a Long, which is decoded in runs.
_LAST_WINDOW = 256 << 10
_LONGEST_RUN = 32 << 10
# A value that lies deeper is decoded whole, since each level of a Long takes several frames of Python's stack.
_DEEPEST_LONG = 32
# Files that were joined have a byte-order mark in the middle.
_NOT_BLANK = re.compile(r"[^\s\ufeff]")
_SPACE = re.compile(rb"[ \t\r\n]*")
_WORD_OR_NUMBER = re.compile(rb"-?[A-Za-z]{1,8}|[-+.0-9eE]*")
_WHOLE_ESCAPES = re.compile(rb'[^"\\]*(?:\\(?:u....|[^u])[^"\\]*)*')


def _balanced(depth: int) -> bytes:
    """Return a pattern for bytes whose quotes and brackets all close. It finds where to cut, and checks no JSON."""
    plain = rb'[^"\[\]{}]*'
    closed = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
    if depth:
        closed += rb"|[\[{]" + _balanced(depth - 1) + rb"[\]}]"
    return b"%s(?:(?:%s)%s)*" % (plain, closed, plain)


_UP_TO_THE_LAST_COMMA = re.compile(_balanced(_DEEPEST_LONG) + b"(?=,)")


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
    """The values in some bytes. An array at the top stands for its items, and a long value is a Long."""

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

    def _decode(self, start: int, depth: int = 0) -> tuple[object, int]:
        """Return the value that begins at `start` and where it ends, from a window that grows until it holds all."""
        if not self._data.startswith((b"{", b"[", b'"'), start):
            end = self._end_of(_WORD_OR_NUMBER, start)
            return self._decode_run(slice(start, end), "[]")[0], end
        size = _FIRST_WINDOW
        while size <= _LAST_WINDOW or depth > _DEEPEST_LONG:
            text = self._text(start, size)
            try:
                content, length = _DECODER.raw_decode(text)
                return content, start + len(text[:length].encode())
            except json.JSONDecodeError as error:
                if start + size >= len(self._data):
                    raise NotJson(self._line_at(start) + error.lineno - 1) from None
            except (ValueError, RecursionError):
                raise NotJson(self._line_at(start)) from None
            size *= 8
        long = self._long_text(start) if self._data.startswith(b'"', start) else self._long_container(start, depth)
        return long, long.span.stop

    def _long_text(self, start: int) -> Long:
        """Check the text that begins at `start`, and cut it into runs of whole characters."""
        parts = []
        position = start + 1
        while not self._data.startswith(b'"', position):
            size = len(self._text(position, _LONGEST_RUN).encode())
            run = slice(position, self._end_of(_WHOLE_ESCAPES, position, size))
            self._decode_run(run, LongText.brackets)
            parts.append(run)
            position = run.stop
        return LongText(memoryview(self._data), slice(start, position + 1), parts)

    def _long_container(self, start: int, depth: int) -> Long:
        """Check the array or object that begins at `start`, and cut it at commas."""
        kind = LongArray if self._data.startswith(b"[", start) else LongObject
        parts: list[object] = []
        position = self._end_of(_SPACE, start + 1)
        while not self._data.startswith(kind.brackets[1].encode(), position):
            if parts:
                position = self._after(b",", position)
            part, end = self._part(position, kind, depth)
            parts.append(part)
            position = self._end_of(_SPACE, end)
        return kind(memoryview(self._data), slice(start, position + 1), parts)

    def _part(self, start: int, kind: type[Long], depth: int) -> tuple[object, int]:
        """Return a run of the items or fields from `start` on, or else the first alone, and where that part ends."""
        if found := _UP_TO_THE_LAST_COMMA.match(self._data, start, start + _LONGEST_RUN):
            run = slice(start, found.end())
            self._decode_run(run, kind.brackets)
            return run, run.stop
        name = None
        position = start
        if kind is LongObject:
            if not self._data.startswith(b'"', start):
                raise NotJson(self._line_at(start))
            name, end = self._decode(start)
            position = self._after(b":", end)
        value, end = self._decode(position, depth + 1)
        if not isinstance(value, Long):
            return slice(start, end), end
        return ({whole(name): value} if kind is LongObject else [value]), end

    def _decode_run(self, run: slice, brackets: str) -> Any:
        """Return what a run holds once it is put in brackets, which must not be nothing."""
        text = self._text(run.start, run.stop - run.start, is_whole=True)
        try:
            content = _DECODER.decode(f"{brackets[0]}{text}{brackets[1]}")
        except json.JSONDecodeError as error:
            raise NotJson(self._line_at(run.start) + error.lineno - 1) from None
        except (ValueError, RecursionError):
            raise NotJson(self._line_at(run.start)) from None
        if not content:
            raise NotJson(self._line_at(run.start))
        return content

    def _after(self, mark: bytes, start: int) -> int:
        """Return the position behind a mark that must come next, and behind the space around it."""
        position = self._end_of(_SPACE, start)
        if not self._data.startswith(mark, position):
            raise NotJson(self._line_at(position))
        return self._end_of(_SPACE, position + 1)

    def _end_of(self, pattern: re.Pattern[bytes], start: int, most: int | None = None) -> int:
        """Return where a match of at most so many bytes ends, or `start` without one."""
        found = pattern.match(self._data, start, len(self._data) if most is None else start + most)
        return found.end() if found else start

    def _skip_blanks(self, start: int) -> int:
        """Return the first position from `start` on that is not blank, or the end."""
        while start < len(self._data):
            text = self._text(start, _FIRST_WINDOW)
            if found := _NOT_BLANK.search(text):
                return start + len(text[: found.start()].encode())
            start += len(text.encode())
        return start

    def _text(self, start: int, size: int, is_whole: bool = False) -> str:
        """Return the whole characters among `size` bytes from `start`. Unless `is_whole`, the last may be cut."""
        is_last = is_whole or start + size >= len(self._data)
        try:
            text, _ = codecs.utf_8_decode(memoryview(self._data)[start : start + size], "strict", is_last)
        except UnicodeDecodeError as error:
            raise NotUtf8(self._line_at(start + error.start)) from None
        return text

    def _line_at(self, position: int) -> int:
        return self._data.count(b"\n", 0, position) + 1
