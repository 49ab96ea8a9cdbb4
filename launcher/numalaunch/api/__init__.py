"""The public Python interface, which `numalaunch` exports and docs/python.md describes."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..model.errors import LaunchError
from ..resolve.resolution import resolve
from ..resolve.subject import read_subject
from ..system.snapshot import open_machine
from .options import Options, as_flags
from .placing import place_this_process
from .result import Memory, Note, Plan, Rank, public_plan

if sys.version_info >= (3, 11):
    from typing import Unpack
elif TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["LaunchError", "Memory", "Note", "Options", "Plan", "Rank", "place", "plan"]


def place(**options: Unpack[Options]) -> Plan:
    """Place the calling process as a launch would, and return the plan that then holds.

    It sets the masks of all the process's threads, the memory policy and the variables, and resizes the pools that
    are already loaded. The plan has a `too-late` note for whatever it could no longer change. A second call replaces
    the first.

    The options are the launch options, with underscores for dashes. `engine="vllm"` prepares an offline `vllm.LLM`.
    It raises LaunchError for a bad option, or for a warning under `strict=True`, and has then changed nothing.
    """
    return public_plan(*place_this_process(as_flags(options)))


def plan(
    command: str | Sequence[str | os.PathLike[str]],
    *,
    machine: str | os.PathLike[str] | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Return the plan that a launch of the command would follow, and change nothing.

    The command is a list of words, or a text that is split as a shell would split it. `machine` names a file from
    `numalaunch snapshot`, to plan for another host. It raises LaunchError where `numalaunch plan` would refuse.
    """
    flags = as_flags(options)
    words = _words_of(command)
    reader = open_machine(None if machine is None else _text_of(machine, "the machine argument"))
    resolution = resolve(read_subject(flags, words, dict(os.environ), live=reader.live), reader)
    return public_plan(resolution.plan, resolution.machine)


def _words_of(command: object) -> list[str]:
    if isinstance(command, str):
        try:
            command = shlex.split(command)
        except ValueError as error:
            raise LaunchError(f"the command cannot be split ({error}); pass a list of words") from None
    if not isinstance(command, Sequence):
        raise LaunchError(f"the command is of type {type(command).__name__}; pass a text, or a list of words")
    return [_text_of(word, f"word {index} of the command") for index, word in enumerate(command)]


def _text_of(value: object, source: str) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise LaunchError(f"{source} is of type {type(value).__name__}; pass a text or a path")
    text = os.fsdecode(value)
    if "\0" in text:
        raise LaunchError(f"{source} holds a null character; remove it")
    return text
