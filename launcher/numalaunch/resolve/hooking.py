"""Decide whether a command gets the hooks, and say so in its plan."""

import os
import re
from collections.abc import Iterable

from ..command.scripts import Scripts, only_prints
from ..command.sources import statements, words_of
from ..engines.base import Engine
from ..engines.generic import Generic
from ..engines.registry import STEMS
from ..model.notes import Note, info
from ..model.options import Options
from ..model.patterns import lazy_pattern
from ..model.plan import Plan

# Each runs commands, or enters an environment, that the launcher cannot see beforehand.
_RUNNERS = (
    *("uv", "uvx", "poetry", "pipenv", "pdm", "hatch", "pipx", "rye", "tox", "nox", "activate"),
    *("conda", "mamba", "micromamba", "pixi", "make", "gmake", "just", "mise"),
    *("supervisord", "honcho", "foreman", "s6-svscan", "runsvdir"),
)
_PYTHONS = ("python", "python3")
_NAMES_A_PYTHON = lazy_pattern(r"python|pypy|\.py\b")
_MOST_FOLDERS = 16


def gets_hooks(engine: Engine, options: Options, plan: Plan) -> bool:
    """Say whether the options allow hooks, and those can serve the command.

    They serve an engine or a pool that may start. Where the plan has counts, they also keep those as mere defaults in
    any Python. A plan without ranks has none.
    """
    if not engine.wants_hooks(options):
        return False
    if not _is_decided_by_its_files(engine) or _may_start_an_engine(engine):
        return True
    return bool(plan.ranks) and _may_start_a_python(engine.scripts)


def with_hook_notes(plan: Plan, engine: Engine, is_hooked: bool) -> Plan:
    """Return an unknown program's plan with a note of its hooks, or without the promise of hooks that it lacks."""
    if not _is_decided_by_its_files(engine):
        return plan
    if not is_hooked:
        return plan._replace(notes=tuple(note for note in plan.notes if note != engine.hand_over_note()))
    notes = [_untouched_but_hooked(engine) if note.code == "untouched" else note for note in plan.notes]
    notes.append(info("hooks", "where it is safe, hooks are added to PYTHONPATH, PATH and _NUMALAUNCH_HOOK_*"))
    return plan._replace(notes=tuple(notes))


def _is_decided_by_its_files(engine: Engine) -> bool:
    """Say whether this is an unknown program on this machine, where what it may start can be looked up."""
    return type(engine) is Generic and engine.installation.live


def _untouched_but_hooked(engine: Engine) -> Note:
    """Return the note for a bystander with hooks. It must not advise --engine generic, which takes them away."""
    message = (
        f"{engine.program.title} is no known engine and has no CPU limit, so it gets only hooks; "
        "an engine that meets one logs its own ranks"
    )
    return info("untouched", message, logged=True)


def _may_start_an_engine(engine: Engine) -> bool:
    """Say whether an engine or a pool is on PATH, installed or named, or a runner may start one."""
    scripts = engine.scripts
    if any(map(scripts.program.which, STEMS)):
        return True
    commands = [line for line in statements(scripts.all_text) if not only_prints(line)]
    text = "\n".join([*scripts.program.typed[: -len(scripts.program.words) or None], *commands])
    return (
        _names_any(text, (*STEMS, *_RUNNERS))
        or _names_a_folder_with_an_engine(scripts, text)
        or engine.installation.has_any_module(STEMS)
        or any(_names_any(source.text, STEMS) for source in scripts.python_sources())
    )


def _names_any(text: str, names: Iterable[str]) -> bool:
    """Say whether one of these stands in the text as a word, or at the end of a path."""
    return bool(re.search(rf"(?<![\w.-])({'|'.join(map(re.escape, names))})(?![\w/-])", text))


def _names_a_folder_with_an_engine(scripts: Scripts, text: str) -> bool:
    """Say whether an engine lies in a folder that the text puts on PATH or runs a program from."""
    words = (scripts.files.expanded(word) for word in words_of(text) if "bin" in word or "PATH=" in word)
    paths = dict.fromkeys(path for word in words for path in re.split("[=:]", word) if "/" in path)
    folders = [folder for path in list(paths)[:_MOST_FOLDERS] for folder in (path, os.path.dirname(path))]
    return any(scripts.program.which(f"{folder}/{name}") for folder in folders for name in STEMS)


def _may_start_a_python(scripts: Scripts) -> bool:
    """Say whether the command is a Python, names one, or has one on its PATH."""
    is_named = scripts.is_python or bool(_NAMES_A_PYTHON.search(scripts.all_text))
    return is_named or any(map(scripts.program.which, _PYTHONS))
