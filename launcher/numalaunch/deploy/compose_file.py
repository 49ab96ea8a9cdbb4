"""How a Compose file is spelt, and the mark by which `bench` knows one that `compose` wrote."""

import math
import os
from typing import Any

import yaml

SCHEMA = 1
MARK = "x-numalaunch"
COMPOSE = "compose.yaml"
Document = dict[str, Any]
_LONGEST_ON_ONE_LINE = 100


def read_only_mount(source: str, target: str) -> Document:
    """Return a bind mount in the long form, since the short one makes a folder in place of a missing file."""
    return {"type": "bind", "source": os.path.join(".", source), "target": target, "read_only": True}


def escaped(text: str) -> str:
    """Double each $, which Compose would expand."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    """Quotes every string value, since Compose and PyYAML disagree on which bare words are numbers."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        node = super().represent_sequence(tag, sequence)
        holds_only_words = all(isinstance(item, str) for item in sequence)
        node.flow_style = holds_only_words and len(repr(sequence)) < _LONGEST_ON_ONE_LINE
        for item in node.value:
            _quote(item)
        return node

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        node = super().represent_mapping(tag, mapping)
        for _, value in node.value:
            _quote(value)
        return node

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _quote(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and node.tag.endswith(":str"):
        node.style = '"'


def dump(document: Document) -> str:
    return str(yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=math.inf, default_flow_style=False))
