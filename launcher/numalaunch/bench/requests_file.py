"""Read the user's own requests. No message quotes a body, since it may be private."""

import json
import re
from collections.abc import Iterator, Mapping

from ..model.errors import LaunchError
from ..model.phrases import quoted
from .load import Call

MOST_MEBIBYTES = 64
_FORM = 'write one request on each line, like {"url": "/v1/embeddings", "body": {"input": "text"}}'
_PATH = re.compile(r"/(?!/)[^\s\\#]*")
# Files that were joined have a byte-order mark in the middle.
_NOT_BLANK = re.compile(r"[^\s\ufeff]")


def read_requests(path: str, changes: Mapping[str, object]) -> tuple[Call, ...]:
    """The requests in JSON lines or in a JSON array. `changes` are set in each body, and a null one is removed."""
    origin = f"{quoted(path)} from --requests-from"
    try:
        with open(path, "rb") as file:
            data = file.read((MOST_MEBIBYTES << 20) + 1)
        if len(data) > MOST_MEBIBYTES << 20:
            raise ValueError(f"it is over {MOST_MEBIBYTES} MiB; keep a sample of its lines")
        calls = tuple(_call(place, entry, changes) for place, entry in _entries(data.decode("utf-8-sig")))
    except OSError as error:
        raise LaunchError(f"cannot read {origin}: {error.strerror}; name a file of JSON lines") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LaunchError(f"cannot use {origin}: line {line} is not UTF-8; save the file in that encoding") from None
    except ValueError as error:
        raise LaunchError(f"cannot use {origin}: {error}") from None
    if not calls:
        raise LaunchError(f"{origin} holds no request; {_FORM}")
    return calls


def _entries(text: str) -> Iterator[tuple[str, object]]:
    """Each JSON value, or each item of one that is an array, with its place in the file."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # A line that was cut short shows as an error only in the next one.
            line = getattr(error, "lineno", line) if found[0] == "[" else line
            raise ValueError(f"line {line} is not valid JSON; {_FORM}") from None
        if isinstance(value, list):
            yield from ((f"item {number} of the array at line {line}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _call(place: str, entry: object, changes: Mapping[str, object]) -> Call:
    if not isinstance(entry, dict) or not isinstance(entry.get("url"), str):
        raise ValueError(f'{place} has no "url"; {_FORM}')
    url, body, method = entry["url"], entry.get("body"), str(entry.get("method") or "POST").strip().upper()
    if not (_PATH.fullmatch(url) and url.isprintable()):
        raise ValueError(f'the "url" of {place} is not a path; write one like /v1/embeddings, without a host or spaces')
    if method not in ("POST", "PUT", "GET"):
        raise ValueError(f'the "method" of {place} is not POST, PUT or GET; write one of those')
    if not (isinstance(body, dict | list) or (body is None and method == "GET")):
        raise ValueError(f'{place} has no "body" that is a JSON object or array; {_FORM}')
    if isinstance(body, dict):
        body = {name: value for name, value in {**body, **changes}.items() if value is not None or name not in changes}
    try:
        data = None if body is None else json.dumps(body, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise ValueError(f"{place} is not valid JSON; {_FORM}") from None
    streams = isinstance(body, dict) and body.get("stream") is True and url.partition("?")[0].endswith("/completions")
    return Call(url, data, streams, method, place=place)
