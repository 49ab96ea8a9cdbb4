"""Read the user's own requests. No message quotes a path, a header's value or a body, since they may be private."""

import hashlib
import json
import re
from array import array
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from ..model.errors import LaunchError
from ..model.phrases import quoted
from .json_values import JsonValues, NotJson, NotUtf8
from .load import Call, LongBody
from .long_json import Long, LongArray, LongObject, pieces_of, whole

MOST_MEBIBYTES = 64
_FORM = 'write one request on each line, like {"url": "/v1/embeddings", "body": {"input": "text"}}'
_PATH = re.compile(r"/(?!/)[^\s\\#]*")
_ENCODER = json.JSONEncoder(allow_nan=False)
# Spaces and escapes would make a long body up to three times as large as it is in the file.
_COMPACT_ENCODER = json.JSONEncoder(allow_nan=False, ensure_ascii=False, separators=(",", ":"))
_METHODS = ("POST", "PUT", "GET")
_FIELDS = {"url", "method", "body", "headers", "params"}
# What other tools call the parts of a request. Any other field, such as a batch file's custom_id, is only a label.
_OTHER_NAME_FOR_A_PART = re.compile(
    r"url|method|body|(extra_?|request_?)?headers?|(query_?)?param(eter)?s?|(extra_?)?query(_?string)?"
    r"|cookies?|auth(orization)?|api_?key|content_?type|json|data|payload|form|files",
    re.IGNORECASE,
)
# nginx drops a header whose name has any other character.
_HEADER_NAME = re.compile(r"[A-Za-z0-9-]+")
# These describe the connection or the coding of the bytes, which are the client's to decide.
_HEADERS_OF_THE_CLIENT = {
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "expect",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
}


class RequestsFile:
    """The requests of a file, all checked. It holds the file's bytes, and makes a short Call when asked for it."""

    def __init__(self, data: bytes, changes: Mapping[str, object]) -> None:
        self._values = JsonValues(data)
        self._changes = changes
        self._starts = array("I")
        self._lines = array("I")
        self._items = array("I")
        # Making one of these again would take seconds, and could leave two copies of it in memory.
        self._long_calls: dict[int, Call] = {}
        for index, value in enumerate(self._values):
            call = _call(_place(value.line, value.item), value.content, changes)
            if isinstance(call.body, LongBody):
                self._long_calls[index] = call
            self._starts.append(value.start)
            self._lines.append(value.line)
            self._items.append(value.item)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Call:
        if index in self._long_calls:
            return self._long_calls[index]
        place = _place(self._lines[index], self._items[index])
        return _call(place, self._values.content_at(self._starts[index]), self._changes)


def read_requests(path: str, changes: Mapping[str, object]) -> RequestsFile:
    """Read the requests in JSON lines or a JSON array. `changes` are set in each body, and a null one is removed."""
    origin = f"{quoted(path)} from --requests-from"
    try:
        with open(path, "rb") as file:
            data = file.read((MOST_MEBIBYTES << 20) + 1)
        if len(data) > MOST_MEBIBYTES << 20:
            raise ValueError(f"it is over {MOST_MEBIBYTES} MiB; keep a sample of its lines")
        requests = RequestsFile(data, changes)
    except OSError as error:
        raise LaunchError(f"cannot read {origin}: {error.strerror}; name a file of JSON lines") from None
    except NotUtf8 as error:
        problem = f"line {error.line} is not UTF-8; save the file in that encoding"
        raise LaunchError(f"cannot use {origin}: {problem}") from None
    except NotJson as error:
        raise LaunchError(f"cannot use {origin}: line {error.line} is not valid JSON; {_FORM}") from None
    except ValueError as error:
        raise LaunchError(f"cannot use {origin}: {error}") from None
    if not requests:
        raise LaunchError(f"{origin} holds no request; {_FORM}")
    return requests


def _place(line: int, item: int) -> str:
    return f"item {item} of the array at line {line}" if item else f"line {line}"


def _call(place: str, entry: object, changes: Mapping[str, object]) -> Call:
    """Turn an entry of the file into a request, or raise a ValueError that says what to correct."""
    if isinstance(entry, LongObject):
        entry = _parts_of(entry)
    if not isinstance(entry, dict) or not isinstance(entry.get("url"), str):
        raise ValueError(f'{place} has no "url"; {_FORM}')
    path = _path_of(entry, place)
    method = _method_of(entry, place)
    body = _body_of(entry, method, changes, place)
    _refuse_unsent_parts(entry, place)
    asks_for_a_stream = isinstance(body, dict | LongObject) and body.get("stream") is True
    streams = asks_for_a_stream and path.partition("?")[0].endswith("/completions")
    return Call(path, _encoded(body, place), streams, method, place=place, headers=_headers_of(entry, place))


def _parts_of(entry: LongObject) -> dict[str, Any]:
    """Return the fields of a long entry that are no labels. Of those that are sent, only the body may stay long."""
    parts = {name: value for batch in entry.batches() for name, value in batch.items() if _names_a_part(name)}
    for name in parts.keys() & (_FIELDS - {"body"}):
        parts[name] = whole(parts[name])
    return parts


def _names_a_part(name: str) -> bool:
    return bool(_OTHER_NAME_FOR_A_PART.fullmatch(name.strip().replace("-", "_")))


def _refuse_unsent_parts(entry: dict[str, Any], place: str) -> None:
    for name, value in entry.items():
        if name not in _FIELDS and value and _names_a_part(name):
            raise ValueError(
                f'{place} has {quoted(name)}, which would not be sent; move it into "headers", "params" or "body"'
            )


def _path_of(entry: dict[str, Any], place: str) -> str:
    """Return the entry's path, with its "params" added to the query."""
    url: str = entry["url"]
    if not (_PATH.fullmatch(url) and url.isprintable()):
        raise ValueError(f'the "url" of {place} is not a path; write one like /v1/embeddings, without a host or spaces')
    if entry.get("params") is None:
        return url
    try:
        query = urlencode(_query_pairs(entry["params"]))
    except ValueError:
        raise ValueError(
            f'the "params" of {place} are not an object of texts and numbers; write them like {{"q": "a", "n": [1, 2]}}'
        ) from None
    separator = "&" if "?" in url else "?"
    return url + separator + query if query else url


def _query_pairs(params: object) -> list[tuple[str, str]]:
    """Return the names and values of a query. A list repeats its name."""
    if not isinstance(params, dict):
        raise ValueError("it is no object")
    pairs = []
    for name, given in params.items():
        values = given if isinstance(given, list) else [given]
        pairs += [(name, _as_text(value)) for value in values]
    return pairs


def _as_text(value: object) -> str:
    """Return a text as it is, and a number or a boolean as JSON spells it."""
    if isinstance(value, str):
        return value
    if not isinstance(value, int | float):
        raise ValueError("it is no text or number")
    return _ENCODER.encode(value)


def _method_of(entry: dict[str, Any], place: str) -> str:
    method = str(entry.get("method") or "POST").strip().upper()
    if method not in _METHODS:
        raise ValueError(f'the "method" of {place} is not POST, PUT or GET; write one of those')
    return method


def _body_of(entry: dict[str, Any], method: str, changes: Mapping[str, object], place: str) -> object:
    body = entry.get("body")
    if isinstance(body, LongObject):
        return replace(body, changes=changes)
    if isinstance(body, dict):
        changed = {**body, **changes}
        return {name: value for name, value in changed.items() if value is not None or name not in changes}
    needs_none = body is None and method == "GET"
    if not (isinstance(body, list | LongArray) or needs_none):
        raise ValueError(f'{place} has no "body" that is a JSON object or array; {_FORM}')
    return body


def _encoded(body: object, place: str) -> bytes | LongBody | None:
    if body is None:
        return None
    try:
        if isinstance(body, Long):
            return _long_body(body)
        return _ENCODER.encode(body).encode()
    except (ValueError, RecursionError):
        raise ValueError(f"{place} is not valid JSON; {_FORM}") from None


def _long_body(body: Long) -> LongBody:
    pieces = list(pieces_of(body, _COMPACT_ENCODER))
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return LongBody(digest.digest(), pieces, lambda: pieces_of(body, _ENCODER))


def _headers_of(entry: dict[str, Any], place: str) -> tuple[tuple[str, str], ...]:
    headers = entry.get("headers")
    if headers is None:
        return ()
    if not isinstance(headers, dict):
        raise ValueError(f'the "headers" of {place} are not an object; write them like {{"X-Tenant": "a"}}')
    if len({name.lower() for name in headers}) < len(headers):
        raise ValueError(f'the "headers" of {place} have a name twice; keep one of them')
    return tuple(_header(name, value, place) for name, value in headers.items())


def _header(name: str, value: object, place: str) -> tuple[str, str]:
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError(
            f'a name in the "headers" of {place} would not pass nginx; write it with letters, digits and hyphens only'
        )
    header = f'{quoted(name)} in the "headers" of {place}'
    if name.lower() in _HEADERS_OF_THE_CLIENT:
        raise ValueError(f"{header} cannot be sent, since bench makes the connection and codes the body; remove it")
    is_plain_text = isinstance(value, str) and value.isascii() and value.isprintable()
    if not (is_plain_text or isinstance(value, int)):
        raise ValueError(f"{header} is not one line of ASCII text; write it as one")
    return name, _as_text(value)
