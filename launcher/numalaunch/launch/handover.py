"""The launcher's side of the hooks: plan a program that is just starting, and start it whatever happens."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from ..engines.registry import is_engine
from ..model.errors import REFUSED, LaunchError
from ..model.parsers import is_true
from ..resolve.hook_variables import ASKED, without_hooks
from ..resolve.resolution import read_invocation
from .process import execute, say
from .run import launch


def hand_over(hook: str, words: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """From "python", `words` are the command. From a "shim", the real program's path stands before them."""
    command = words
    if hook == "shim":
        command, env = _behind_shim(words[0], words[1], words[2:], env)
    invocation = replace(read_invocation({}, command, env, live=True, forecast=False), handed_over=True)
    if not is_engine(invocation.program) or {"--help", "--version"} & set(command):
        asked = {ASKED: str(os.getpid())} if hook == "python" else {}
        execute(command, {**env, **asked}, without_hooks(env).get("PATH"))
    try:
        launch(invocation)
    except Exception as error:  # it would have started without the launcher
        outer = invocation.before.outer
        strict = is_true(env.get("NUMALAUNCH_STRICT", "")) or (outer and is_true(outer.options.get("strict", "")))
        if isinstance(error, LaunchError) and (strict or error.status != REFUSED):
            raise
        say(f"numalaunch: warning: {invocation.program.title} starts without a plan: {error} [not-planned]")
    execute(command, invocation.before.env)


def _behind_shim(
    real: str, shim: str, args: Sequence[str], env: Mapping[str, str]
) -> tuple[list[str], Mapping[str, str]]:
    """The command as it would have been without the shim, which PATH or a path kept from earlier has led to."""
    folder, name = os.path.split(shim)
    if env.get("_") == shim:  # bash tells a program its path
        env = {**env, "_": real}
    # Python would look for itself on PATH, and find the shim.
    by_name = folder in env.get("PATH", "").split(":") and not name.startswith("python")
    return [name if by_name else real, *args], env
