"""The launch options as keyword arguments."""

import os
from collections.abc import Iterable, Mapping
from itertools import islice
from numbers import Integral, Real
from typing import TypedDict

from ..model.cpuset import MAX_ID
from ..model.errors import LaunchError
from ..model.options import OPTIONS, Given
from ..model.parsers import clean
from ..model.phrases import nearest, quoted

# The options that take a pair, which the command line writes as A/B.
_PAIRS = ("replica", "cores")
_MOST_ITEMS = MAX_ID + 1


class Options(TypedDict, total=False):
    """The keyword arguments of `place` and `plan`. Each also takes the text of its flag, and None leaves it out."""

    engine: str | None
    ranks: int | str | None
    reserve: int | str | None
    span: str | None
    cores: int | tuple[int, int] | str | None
    cpus: Iterable[int] | str | None
    num_cpus: float | str | None
    pin: str | None
    threads_per_core: int | str | None
    core_type: str | None
    mem_policy: str | None
    mem_nodes: Iterable[int] | str | None
    allocator: str | None
    replica: tuple[int, int] | str | None
    device: Iterable[str] | str | None
    store_cores: int | str | None
    hook: str | None
    watch: str | None
    switches: Mapping[str, str] | str | None
    settings: os.PathLike[str] | str | None
    strict: bool | str | None
    quiet: bool | str | None
    verbose: bool | str | None


def as_flags(arguments: Mapping[str, object]) -> dict[str, Given]:
    """Return keyword arguments as the flags that they stand for. It raises LaunchError unless each is valid."""
    flags = {}
    for keyword, value in arguments.items():
        name = keyword.replace("_", "-")
        if name not in OPTIONS:
            meant = str(nearest(name, OPTIONS)).replace("-", "_")
            raise LaunchError(f"unknown option {quoted(keyword)}; the nearest is {meant}")
        if value is None or (isinstance(value, str) and not clean(value)):
            continue
        flags[name] = Given(_text_of(value, keyword), f"the {keyword} argument")
        flags[name].parse(OPTIONS[name].parser)
    return flags


def _text_of(value: object, keyword: str) -> str:
    """Write a value as it would be typed after its flag."""
    if isinstance(value, Mapping):
        return ",".join(f"{name}={setting}" for name, setting in value.items())
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        separator = "/" if keyword in _PAIRS else ","
        items = list(islice(value, _MOST_ITEMS + 1))
        if len(items) > _MOST_ITEMS:
            raise LaunchError(f"the {keyword} argument has more than {_MOST_ITEMS} items; ids end at {MAX_ID}")
        return separator.join(_word_of(item, keyword) for item in items)
    return _word_of(value, keyword)


def _word_of(value: object, keyword: str) -> str:
    if isinstance(value, (str, os.PathLike)) and "\0" not in os.fsdecode(value):
        return os.fsdecode(value)
    if isinstance(value, (Integral, Real)):
        return str(value)
    example = OPTIONS[keyword.replace("_", "-")].metavar or "True or False"
    raise LaunchError(f"the {keyword} argument cannot take this {type(value).__name__}; pass {example}")
