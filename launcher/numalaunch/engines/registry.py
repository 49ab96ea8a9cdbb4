"""Load the engines that model/options.py names, and find the one for a command. Each is loaded only when asked for."""

from __future__ import annotations

from collections.abc import Iterator

from ..command.installation import Installation
from ..command.program import Program
from ..model.options import ENGINES
from .base import Engine


def engine_named(name: str) -> type[Engine]:
    # importlib is not loaded yet, and __import__ needs none of it.
    engine: type[Engine] = __import__(name, globals(), level=1, fromlist=["ENGINE"]).ENGINE
    return engine


def all_engines() -> Iterator[type[Engine]]:
    return map(engine_named, ENGINES)


def engines_mentioned(text: str) -> Iterator[type[Engine]]:
    """Those whose programs this text could name."""
    return (engine_named(name) for name, stem in ENGINES.items() if stem and stem in text)


def is_engine(program: Program) -> bool:
    return any(engine.recognises(program) for engine in engines_mentioned(program.name))


def engine_for(program: Program, installation: Installation, chosen: str | None) -> Engine:
    """The engine that the user chose, or else the first that this command starts."""
    if chosen:
        return engine_named(chosen)(program, installation)
    found = (
        engine
        for engine in engines_mentioned(program.name)
        if engine.recognises(program) and engine.is_enabled(program, installation)
    )
    if engine := next(found, None):
        return engine(program, installation)
    generic = engine_named("generic")(program, installation)
    script = installation.script or ""
    for engine in engines_mentioned(script):
        if engine.is_imported_by(script) and generic.is_python_program() and not generic.phrases_shown():
            return engine(program, installation)
    return generic
