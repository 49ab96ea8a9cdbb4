"""Read users' YAML files within limits. Messages give line numbers but never content, which may be secret."""

from __future__ import annotations

import codecs
import unicodedata
from typing import Any

import yaml

from ..model.errors import LaunchError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_LOADER: type[yaml.SafeLoader] = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULL = "tag:yaml.org,2002:null"


def load_mapping(path: str, source: str) -> dict[Any, Any]:
    """An engine's file, with the types that the engine's own yaml.safe_load gives."""
    text = _read(path, source)
    try:
        _check_size(text, path)
        document = yaml.load(text, _LOADER)
        repr(document)  # raises for a number too long to print
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # tags such as !!bool raise their own
        raise _invalid(path, source, error) from None
    if not isinstance(document, dict | None):
        raise _not_a_mapping(path, source)
    return document or {}


def load_text_pairs(path: str, source: str) -> list[tuple[str, str | None, int]]:
    """Each top-level key, its value as text (None if it is nested), and its line.

    Values stay text because YAML's own types misread them: `no` as false, `010` as 8 and `1:30` as 90.
    """
    text = unicodedata.normalize("NFKC", _read(path, source)).replace("\t", " ")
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
    if isinstance(node, yaml.ScalarNode):
        return "" if node.tag == _NULL else str(node.value)
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return ",".join(item.value for item in node.value)
    return None


def _read(path: str, source: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise LaunchError(f"cannot read {path} from {source}: {reason}; check the path") from None
    if len(data) > MAX_BYTES:
        raise LaunchError(f"{path} from {source} is over 1 MiB; name a YAML file that holds only settings")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _check_size(text: str, path: str) -> None:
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
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise LaunchError(f"{path} is nested more than {MAX_DEPTH} levels deep; flatten it")
        if values > MAX_VALUES:
            raise LaunchError(f"{path} holds over {MAX_VALUES} values once its aliases are expanded; shorten it")


def _invalid(path: str, source: str, error: Exception) -> LaunchError:
    mark = getattr(error, "problem_mark", None)
    where = f" at line {mark.line + 1}" if mark else ""
    return LaunchError(f"{path} from {source} is not valid YAML{where}; write one `key: value` on each line")


def _not_a_mapping(path: str, source: str) -> LaunchError:
    return LaunchError(f"{path} from {source} holds no keys; write one `key: value` on each line, with that space")
