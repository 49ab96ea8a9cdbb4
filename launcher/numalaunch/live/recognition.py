"""Tell which engine a running process is, from its command line or its title. No path in a command is opened."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from ..command.wrappers import past_wrappers
from ..engines.base import Engine
from ..engines.registry import all_engines, engines_mentioned
from ..model.errors import LaunchError
from ..model.parsers import natural
from ..system.tasks import NAME_BYTES
from .observation import Identity

_TITLES = {engine.process_title[:NAME_BYTES]: engine.name for engine in all_engines() if engine.process_title}


def recognised(line: str, name: str) -> Identity | None:
    """Return the engine that a process's command line, with NUL between its words, or else its name shows."""
    with suppress(LaunchError, RecursionError):
        if any(engines_mentioned(line)) and (identity := _by_command(line.split("\0"), name)):
            return identity
    return next((Identity(engine) for title, engine in _TITLES.items() if name.startswith(title)), None)


def _by_command(words: list[str], process_name: str) -> Identity | None:
    program = past_wrappers(words, {})
    if program.inner_flags is not None:  # a launcher that has yet to become the server
        return None
    # A wrapper such as tini or sh -c has the engine's words too. Only an interpreter is the program that it runs.
    has_no_wrapper = len(program.words) == len(words)
    is_its_interpreter = words[0] == program.python
    has_its_name = process_name == program.name[:NAME_BYTES]
    if not (has_no_wrapper or is_its_interpreter or has_its_name):
        return None
    engines = [engine for engine in engines_mentioned(program.name) if engine.recognises(program)]
    if not engines:
        return None
    # A plugin stands before its host, and only the installation tells them apart.
    return _with_thread_count(engines[-1], program.words)


def _with_thread_count(engine: type[Engine], words: Sequence[str]) -> Identity:
    """Return an engine's identity, with the last thread count in its command."""
    flags = {flag.replace("_", "-"): flag for flag in engine.threads_flags}
    for word, following in reversed(list(pairwise([*words, ""]))):
        typed, equals, value = word.replace("_", "-").partition("=")
        if typed in flags:
            count = natural(value or following) or 0
            return Identity(engine.name, count, flags[typed] + (equals or " "))
    return Identity(engine.name)
