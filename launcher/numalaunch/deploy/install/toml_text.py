"""Edit a TOML text by whole tables, so that every other line stays as it is.

tomlkit reads, writes and judges. Its own deletion is not used, since that takes the comments above the next table too.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from .config_file import NotUnderstood

Table = dict[str, Any]
Keys = Sequence[str]


def parse(text: str) -> Table:
    try:
        return tomlkit.parse(text).unwrap()
    except (TOMLKitError, RecursionError) as error:
        raise NotUnderstood(f"it is not TOML ({error})") from None


def table_at(document: Table, keys: Keys) -> Table:
    """Return the table under these keys, or an empty one if there is none."""
    table = document
    for key in keys:
        table = table.get(key, {})
        if not isinstance(table, dict):
            raise NotUnderstood(f"its {key!r} is not a table")
    return table


def merged(below: Table, above: Table) -> Table:
    """Return both tables as one, at every depth. Where both have a value, that of `above` wins."""
    result = dict(below)
    for key, value in above.items():
        if isinstance(value, dict) and isinstance(result.get(key), dict):
            value = merged(result[key], value)
        result[key] = value
    return result


def render(keys: Keys, table: Mapping[str, Any], comment: str = "") -> str:
    """Return one table as text, with a comment at the end of its header."""
    header, _, body = tomlkit.dumps(_nested(keys, table)).strip().partition("\n")
    if comment:
        header += f"  # {comment}"
    return "".join(f"{line}\n" for line in (header, *body.splitlines()) if line)


def with_table(text: str, keys: Keys, table: Table, comment: str = "") -> str:
    """Return the text with a new table at its end."""
    ended = text if text.endswith("\n") else f"{text}\n"
    edited = f"{ended}\n{render(keys, table, comment)}"
    _require_meaning(edited, merged(parse(text), _nested(keys, table)))
    return edited


def with_value(text: str, keys: Keys, value: object) -> str:
    """Return the text with another value for a key that it has."""
    document = tomlkit.parse(text)
    table: Any = document
    for key in keys[:-1]:
        table = table[key]
    table[keys[-1]] = value
    edited = tomlkit.dumps(document)
    _require_meaning(edited, merged(parse(text), _nested(keys, value)))
    return edited


def without_table(text: str, keys: Keys) -> str:
    """Return the text without a table and those below it. Comments on lines of their own stay."""
    kept: list[str] = []
    inside = False
    for line in text.splitlines(keepends=True):
        if header := _header(line):
            inside = header[: len(keys)] == tuple(keys)
            if inside and kept and not kept[-1].strip():
                kept.pop()
        is_setting = bool(line.strip()) and not line.lstrip().startswith("#")
        if not (inside and is_setting):
            kept.append(line)
    expected = parse(text)
    del table_at(expected, keys[:-1])[keys[-1]]
    edited = "".join(kept)
    _require_meaning(edited, expected)
    return edited


def header_line(text: str, keys: Keys) -> str:
    """Return the line that opens a table, or an empty text."""
    return next((line for line in text.splitlines() if _header(line) == tuple(keys)), "")


def _header(line: str) -> tuple[str, ...]:
    """Return the keys of a table's header, and none for any other line."""
    if not line.lstrip().startswith("["):
        return ()
    try:
        table: Any = parse(line)
    except NotUnderstood:
        return ()
    keys = []
    while table and isinstance(table, dict):
        [(key, table)] = table.items()
        keys.append(key)
    return tuple(keys)


def _nested(keys: Keys, value: Any) -> Table:
    inner = _nested(keys[1:], value) if keys[1:] else value
    return {keys[0]: inner}


def _require_meaning(text: str, expected: Table) -> None:
    """Refuse an edit that did not give exactly the settings that it was meant to give."""
    try:
        as_meant = _without_empty_tables(parse(text)) == _without_empty_tables(expected)
    except NotUnderstood:
        as_meant = False
    if not as_meant:
        raise NotUnderstood("its runtimes are in an inline table or under dotted keys; give each a [header]")


def _without_empty_tables(table: Table) -> Table:
    result = {}
    for key, value in table.items():
        if isinstance(value, dict):
            value = _without_empty_tables(value)
        if value != {}:
            result[key] = value
    return result
