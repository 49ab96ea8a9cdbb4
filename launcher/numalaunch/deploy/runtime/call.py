"""The command line with which a container engine calls its runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# Those of runc and crun that take a value: before the verb, and after `create` or `run`.
_FLAGS_WITH_VALUES = (
    *("root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"),
    *("bundle", "b", "console-socket", "pid-file", "preserve-fds"),
)
# Those that name a container. Any other word before the verb is the value of another runtime's flag, as in the
# `"runtimeArgs": ["--platform", "kvm"]` that an entry has copied from gVisor's.
_VERBS = (
    *("create", "run", "start", "exec", "update", "pause", "resume", "kill", "delete"),
    *("state", "ps", "events", "checkpoint", "restore"),
)


class Call(NamedTuple):
    # The flags before the verb, which say where the runtime keeps its containers.
    global_flags: Sequence[str]
    verb: str
    container: str
    bundle: Path
    # The JSON log in which containerd and Docker look for the reason of a failure, or "".
    log: str


def parse_call(arguments: Sequence[str]) -> Call:
    """Return what these arguments of runc ask for."""
    flags: dict[str, str] = {}
    operands: dict[int, str] = {}
    words = enumerate(arguments)
    for index, word in words:
        if not word.startswith("-"):
            operands[index] = word
            continue
        name, equals, value = word.lstrip("-").partition("=")
        if name in _FLAGS_WITH_VALUES and not equals:
            _, value = next(words, (0, ""))
        flags[name] = value
    verb_index = next((index for index, word in operands.items() if word in _VERBS), 0)
    return Call(
        global_flags=arguments[:verb_index],
        verb=operands.get(verb_index, ""),
        container=operands.get(max(operands, default=0), ""),
        bundle=Path(flags.get("bundle") or flags.get("b", "")),
        log=flags.get("log", ""),
    )
