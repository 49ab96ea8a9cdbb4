"""Read users' YAML files within limits. Messages give line numbers but never content, which may be secret."""

import unicodedata
from json import detect_encoding
from typing import Any

import yaml
from yaml.reader import ReaderError

from ..model.errors import LaunchError
from ..model.phrases import unopened

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_LOADER: type[yaml.SafeLoader] = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULL = "tag:yaml.org,2002:null"


def load_mapping(path: str, source: str) -> dict[Any, Any]:
    """Return an engine's file, with the types that the engine's own yaml.safe_load gives."""
    data = _read(path, source)
    try:
        _check_size(data, path)
        document = yaml.load(data, _LOADER)
        repr(document)  # raises for a number too long to print
    # A tag such as !!bool raises its own kind of error, whose traceback would quote the value.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, ArithmeticError) as error:
        raise _invalid(path, source, error) from None
    if not isinstance(document, dict | None):
        raise _not_a_mapping(path, source)
    return document or {}


def load_text_pairs(path: str, source: str) -> list[tuple[str, str | None, int]]:
    """Return each top-level key, its value as text (None if it is nested), and its line.

    Values stay text because YAML's own types misread them: `no` as false, `010` as 8 and `1:30` as 90.
    """
    data = _read(path, source)
    # Keys and values are ASCII, so a byte of another code page can only spoil a comment.
    text = data.decode(detect_encoding(data), "replace")
    text = unicodedata.normalize("NFKC", text).replace("\t", " ")
    try:
        _check_size(text, path)
        documents = [node for node in yaml.compose_all(text, _LOADER) if node.tag != _NULL]
    except yaml.YAMLError as error:
        raise _invalid(path, source, error) from None
    if not all(isinstance(document, yaml.MappingNode) for document in documents):
        raise _not_a_mapping(path, source)
    return [
        (_text(key) or "", _text(value), key.start_mark.line + 1)
        for document in documents
        for key, value in document.value
    ]


def dump(document: object) -> str:
    return yaml.safe_dump(document, sort_keys=False)


def _text(node: yaml.Node) -> str | None:
    """Return a scalar as it was written, a flat list with commas, and None for anything deeper."""
    if isinstance(node, yaml.ScalarNode):
        return "" if node.tag == _NULL else str(node.value)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return ",".join(item.value for item in node.value)
    return None


def _read(path: str, source: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LaunchError(f"cannot read {unopened(path)} from {source}: {reason}; check the path") from None
    if len(data) > MAX_BYTES:
        raise LaunchError(f"{path} from {source} is over 1 MiB; name a YAML file that holds only settings")
    return data


def _check_size(text: str | bytes, path: str) -> None:
    """Measure the document as if its aliases were written out, before anything is built from it."""
    values = 0
    open_collections: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            if event.anchor:
                anchored[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchored[anchor] = values - start
        if isinstance(event, yaml.AliasEvent):
            values += anchored.get(event.anchor, 1)
        else:
            values += 1
        if len(open_collections) > MAX_DEPTH:
            raise LaunchError(f"{path} is nested more than {MAX_DEPTH} levels deep; flatten it")
        if values > MAX_VALUES:
            raise LaunchError(f"{path} holds over {MAX_VALUES} values once its aliases are expanded; shorten it")


def _invalid(path: str, source: str, error: Exception) -> LaunchError:
    if isinstance(error, ReaderError):
        return LaunchError(f"{path} from {source} is not UTF-8 text at byte {error.position}; save it as UTF-8")
    mark = getattr(error, "problem_mark", None)
    where = f" at line {mark.line + 1}" if mark else ""
    return LaunchError(f"{path} from {source} is not valid YAML{where}; write one `key: value` on each line")


def _not_a_mapping(path: str, source: str) -> LaunchError:
    return LaunchError(f"{path} from {source} holds no keys; write one `key: value` on each line, with that space")
