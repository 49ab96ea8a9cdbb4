"""The command line with which a container engine calls its runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# Those of runc and crun that take a value, before and after `create` or `run`.
_FLAGS_WITH_VALUES = (
    *("root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"),
    *("bundle", "b", "console-socket", "pid-file", "preserve-fds"),
)


class Call(NamedTuple):
    creates_a_container: bool
    bundle: Path
    # The JSON log in which containerd and Docker look for the reason of a failure, or "".
    log: str


def parse_call(arguments: Sequence[str]) -> Call:
    """Return what these arguments of runc ask for."""
    flags: dict[str, str] = {}
    operands = []
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            operands.append(word)
            continue
        name, equals, value = word.lstrip("-").partition("=")
        if name in _FLAGS_WITH_VALUES and not equals:
            value = next(words, "")
        flags[name] = value
    return Call(
        creates_a_container=operands[:1] in (["create"], ["run"]),
        bundle=Path(flags.get("bundle") or flags.get("b", "")),
        log=flags.get("log", ""),
    )
