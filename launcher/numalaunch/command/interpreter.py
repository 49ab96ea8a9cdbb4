"""Find the Python that runs a program, and its version, without running either."""

import os
import re

from ..model.patterns import lazy_pattern
from .program import Program, head_of

_VERSIONED_NAME = lazy_pattern(r"python(\d)\.(\d{1,2})")
_VENV_VERSION = lazy_pattern(r"^version(?:_info)? *= *(\d)\.(\d{1,2})", re.MULTILINE)


def interpreter_of(program: Program, script: str | None) -> str | None:
    """Return the Python that a script's first lines name, also behind env or pip's /bin/sh trampoline."""
    head = head_of(script, 1024) or ""
    if not head.startswith("#!"):
        return None
    first_lines = head[2:].split("\n")[:2]
    names = (word.strip("'\"") for word in " ".join(first_lines).split())
    return next((program.which(name) for name in names if os.path.basename(name).startswith("python")), None)


def python_version(program: Program) -> tuple[int, int] | None:
    """Return the version of the program's Python, where its file's name or its virtual environment shows that."""
    if program.python:
        python = program.which(program.python)
    elif program.kind == "program" and program.words:
        python = interpreter_of(program, program.which(program.words[0]))
    else:
        return None
    if not python:
        return None
    prefix = os.path.dirname(os.path.dirname(os.path.abspath(python)))
    found = _VERSIONED_NAME.match(os.path.basename(os.path.realpath(python)))
    found = found or _VENV_VERSION.search(head_of(f"{prefix}/pyvenv.cfg") or "")
    return (int(found[1]), int(found[2])) if found else None
