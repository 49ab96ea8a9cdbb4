"""All engines, and the one for a command."""

import re
from collections.abc import Iterator

from ..command.program import Program
from ..command.reading import Command
from ..model.options import OPTIONS, Given
from ..model.parsers import choice
from .base import Engine
from .celery import Celery
from .counted import SERVERS
from .generic import Generic, OpenMp
from .llamacpp import LlamaCpp
from .llamacpp_python import LlamaCppPython
from .ollama import Ollama
from .pools import FastApi, Granian, Gunicorn, Uvicorn
from .ray import Ray
from .sglang import Sglang
from .spyre import Spyre
from .vllm import Vllm
from .whispercpp import WhisperCpp

# The first to recognise a command gets it, so a plugin stands before its host.
_ENGINES: tuple[type[Engine], ...] = (
    Spyre,
    Vllm,
    Sglang,
    LlamaCpp,
    LlamaCppPython,
    Ollama,
    WhisperCpp,
    Ray,
    *SERVERS,
    Gunicorn,
    Uvicorn,
    FastApi,
    Granian,
    Celery,
    OpenMp,
    Generic,
)
_BY_NAME = {engine.name: engine for engine in _ENGINES}
_parse_name = choice(*_BY_NAME, llamaserver=LlamaCpp.name)
# --engine with its values, which the table of options cannot know.
ENGINE_OPTION = OPTIONS["engine"]._replace(parser=_parse_name, choices=tuple(_BY_NAME))
# The names of the engines' programs and top-level modules.
STEMS = tuple(dict.fromkeys(name.partition(".")[0] for engine in _ENGINES for name in engine.programs))


def all_engines() -> tuple[type[Engine], ...]:
    return _ENGINES


def engine_named(name: str) -> type[Engine]:
    """Return the engine of this name, however it is spelt."""
    return _BY_NAME[Given(name, "--engine").parse(_parse_name)]


def engines_mentioned(text: str) -> Iterator[type[Engine]]:
    """Return the engines whose programs this text could name."""
    return (engine for engine in _ENGINES if any(name.partition(".")[0] in text for name in engine.programs))


def is_engine(program: Program) -> bool:
    return any(engine.recognises(program) for engine in _ENGINES)


def engine_for(command: Command, chosen: str | None) -> type[Engine]:
    """Return the engine that the user chose, or else the first that this command starts."""
    if chosen:
        return engine_named(chosen)
    for engine in _ENGINES:
        if engine.recognises(command.program) and engine.is_enabled(command):
            return engine
    scripts = command.scripts
    if scripts.shown(Generic.script_phrases):
        return Generic
    if scripts.is_python and Ray.is_imported_by(scripts.text):
        return Ray
    for server in SERVERS:  # a script that starts one by its path, as LocalAI's image does, meets no hook
        names = "|".join(map(re.escape, server.programs))
        if re.search(rf"""\bexec +\S*/({names})["']?\s""", scripts.text):
            return server
    return Generic
