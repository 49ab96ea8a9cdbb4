"""Read and write a stream of manifests so that every value keeps its meaning.

Readers of YAML disagree on what `0644`, `on`, `1e3` or `12:30` is. So no scalar is given a type here: each stays
text, and is written back with quotes exactly if it had them. A document that was not changed is copied as it was.
"""

import io
import json
import re
import sys
from dataclasses import dataclass
from typing import Any

import yaml
from yaml.reader import ReaderError

from ...model.errors import LaunchError

Fields = dict[str, Any]

MERGE_KEY = "<<"
_MOST_VALUES = 1_000_000
_DEEPEST = 200

_UNQUOTED = "tag:numalaunch,2026:unquoted"
_TEXT = "tag:yaml.org,2002:str"
_NULL_WORDS = ("", "~", "null", "Null", "NULL")
_DOCUMENT_START = re.compile(r"^(?=---(?:\s|$))", re.MULTILINE)
_HEADING = re.compile(r"(?:---(?=\s)[ \t]*)?(?:[ \t]*(?:#.*)?\n)*")


class Scalar(str):
    """A scalar's text, with the tag and the style that it was written in."""

    tag: str
    style: str | None


def _scalar(text: str, tag: str, style: str | None = None) -> Scalar:
    scalar = Scalar(text)
    scalar.tag = tag
    scalar.style = style
    return scalar


def is_null(value: object) -> bool:
    """Return whether a field is missing or null."""
    return value is None or (_is_unquoted(value) and value in _NULL_WORDS)


def _is_unquoted(value: object) -> bool:
    return isinstance(value, Scalar) and value.tag == _UNQUOTED


def field(value: object, *keys: str) -> Any:
    """Return the value that these keys lead to, or None if it is missing or null."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return None if is_null(value) else value


def entries(value: object, *keys: str) -> list[Fields]:
    """Return the mappings in the list that these keys lead to."""
    found = field(value, *keys)
    if not isinstance(found, list):
        return []
    return [entry for entry in found if isinstance(entry, dict)]


def from_python(value: Any) -> Any:
    """Return plain Python values in the form of a document's content."""
    if isinstance(value, Scalar):
        return value
    if isinstance(value, dict):
        return {from_python(key): from_python(item) for key, item in value.items()}
    if isinstance(value, list):
        return [from_python(item) for item in value]
    if not isinstance(value, str):
        return _scalar(json.dumps(value), _UNQUOTED)
    is_word = re.fullmatch(r"(?:--)?[A-Za-z/][\w./-]*", value, re.ASCII)
    is_keyword = value.lower() in ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
    if is_word and not is_keyword:
        return _scalar(value, _UNQUOTED)
    return _scalar(value, _TEXT, '"')


@dataclass
class Document:
    """One document. `content` is made of dicts, lists and Scalars, shares nothing, and may be changed in place."""

    text: str
    content: Any
    original: Any

    def written(self) -> str:
        """Return the document's text. A changed one keeps only the comments above its first line."""
        if self.content == self.original:
            return self.text
        heading = _HEADING.match(self.text)
        assert heading
        lines = [heading[0].rstrip(), _dump(self.content)]
        return "\n".join(filter(None, lines))


def read_documents(data: bytes, source: str) -> list[Document]:
    """Split YAML or JSON into its documents. Their texts, joined, are the whole stream."""
    text = _decode(data, source)
    documents = []
    first_line = 1
    try:
        for part in _DOCUMENT_START.split(_json_as_yaml(text) or text):
            documents.append(_read_document(part, source, first_line))
            first_line += part.count("\n")
    except RecursionError:
        raise LaunchError(f"{source} is nested too deeply from line {first_line} on; flatten it") from None
    return documents


def _decode(data: bytes, source: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LaunchError(f"{source} is not UTF-8 text at line {line}; save it as UTF-8") from None
    text = re.sub(r"\r\n?", "\n", text)
    # Templates that trim white space write `---# Source`. kubectl splits there, and YAML alone would join two objects.
    text = re.sub(r"(?m)^---#", "--- #", text)
    # Files that were joined with `cat` each bring their own byte-order mark.
    return re.sub(r"(?m)^\ufeff", "", text)


def _json_as_yaml(text: str) -> str | None:
    """Return a stream of JSON objects as YAML, or None if it is not one. kubectl and jq write such streams."""
    decoder = json.JSONDecoder()
    documents = []
    rest = text.lstrip()
    while rest.startswith("{"):
        try:
            value, end = decoder.raw_decode(rest)
        except ValueError:
            return None
        documents.append(_dump(from_python(value)))
        rest = rest[end:].lstrip()
    return None if rest else "---\n".join(documents)


def _read_document(text: str, source: str, first_line: int) -> Document:
    try:
        node = _Loader(text).get_single_node()
        if node is None:
            return Document(text, None, None)
        return Document(text, _Expander().expand(node), _Expander().expand(node))
    except ReaderError as error:
        lines_before = text.partition(chr(int(error.character)))[0].count("\n")
        problem = "it holds a control character"
    except yaml.MarkedYAMLError as error:
        lines_before = error.problem_mark.line if error.problem_mark else 0
        problem = str(error.problem)
        if error.context_mark and error.context_mark.line != lines_before:
            problem += f", {error.context} from line {first_line + error.context_mark.line}"
    remedy = _remedy(text, lines_before)
    raise LaunchError(f"{source} is not valid YAML at line {first_line + lines_before}: {problem}; {remedy}")


def _remedy(text: str, lines_before: int) -> str:
    """Name what cannot be seen, or came with a paste, in the faulty line or the one above. Lines may be secret."""
    lines = "\n".join(text.split("\n")[max(0, lines_before - 1) : lines_before + 1])
    if "```" in lines:
        return "remove the ``` that came with the text"
    if "{{" in lines:
        return "if it is a template that has not been rendered, pass the output of `helm template`"
    if "\t" in lines or "\xa0" in lines:
        return "replace the tabs or no-break spaces there with plain spaces"
    return "correct it there"


def _fault(place: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=place.start_mark)


class _Expander:
    """Turns nodes into content. Each alias becomes a copy, so that a change to one container reaches no other."""

    def __init__(self) -> None:
        self.values = 0

    def expand(self, node: yaml.Node, depth: int = 0) -> Any:
        self.values += 1
        if self.values > _MOST_VALUES or depth > _DEEPEST:
            raise _fault(node, "its aliases never end, or expand to too many values")
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node.value, node.tag, node.style or None)
        if isinstance(node, yaml.SequenceNode):
            return [self.expand(item, depth + 1) for item in node.value]

        mapping: Fields = {}
        for key_node, value_node in node.value:
            key = self.expand(key_node, depth + 1)
            value = self.expand(value_node, depth + 1)
            if not isinstance(key, Scalar):
                raise _fault(key_node, "a key is not text")
            if key == MERGE_KEY and _is_unquoted(key):
                _merge(mapping, value, key_node)
                continue
            mapping[key] = value
            if isinstance(disputed := mapping.get(MERGE_KEY), dict):
                disputed.pop(key, None)
        return mapping


def _merge(mapping: Fields, value: Any, key_node: yaml.Node) -> None:
    """Add the keys that `<<` brings.

    Where it brings another value for a key above it, kubectl takes that value, and the YAML standard takes the one
    above. Such keys stay under `<<`, so that each reader still sees what it saw.
    """
    sources = value if isinstance(value, list) else [value]
    if not all(isinstance(source, dict) for source in sources):
        raise _fault(key_node, "`<<` takes only mappings")
    merged: Fields = {}
    for source in reversed(sources):
        merged.update(source)
    disputed = {key: item for key, item in merged.items() if mapping.get(key, item) != item}
    for key, item in merged.items():
        mapping.setdefault(key, item)
    if disputed:
        mapping.setdefault(_scalar(MERGE_KEY, _UNQUOTED), {}).update(disputed)


class _Untyped(yaml.resolver.BaseResolver):
    """Gives all unquoted scalars one tag, which is also how the writer knows to leave them unquoted."""

    def resolve(self, kind: type, value: str, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return _UNQUOTED
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


class _Composer(yaml.composer.Composer):
    """Builds the nodes in Python, since PyYAML's C code overflows its stack on deep nesting."""

    depth = 0
    peek_event: Any

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if self.depth > _DEEPEST:
            raise _fault(event, f"it is nested more than {_DEEPEST} levels deep")
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML and kubectl allow an anchor's name again, and PyYAML does not
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


# The C parser is many times as fast, but the zipapp and the standalone launcher lack it.
_Parser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class _Loader(_Composer, _Untyped, _Parser):  # type: ignore[misc]
    def __init__(self, text: str) -> None:
        _Parser.__init__(self, text)
        _Composer.__init__(self)


class _Dumper(_Untyped, yaml.BaseDumper):
    def node(self, content: Any) -> yaml.Node:
        """Return the content as nodes in block style, since flow style would need more scalars quoted."""
        if isinstance(content, dict):
            pairs = [(self.node(from_python(key)), self.node(value)) for key, value in content.items()]
            return yaml.MappingNode(self.DEFAULT_MAPPING_TAG, pairs, flow_style=False)
        if isinstance(content, list):
            return yaml.SequenceNode(self.DEFAULT_SEQUENCE_TAG, list(map(self.node, content)), flow_style=False)
        text = str(content)
        needs_quotes = _is_unquoted(content) and not self.analyze_scalar(text).allow_block_plain
        if needs_quotes or re.search("[\x85\u2028\u2029]", text):  # it is text to every reader
            return yaml.ScalarNode(_TEXT, text, style='"')
        return yaml.ScalarNode(content.tag, text, style=content.style)


def _dump(content: Any) -> str:
    stream = io.StringIO()
    dumper = _Dumper(stream, allow_unicode=True, width=sys.maxsize)
    dumper.open()
    dumper.serialize(dumper.node(content))
    dumper.close()
    return stream.getvalue()
