"""How to run a module of this very installation in a new Python."""

from __future__ import annotations

import functools
import subprocess
import sys

import psutil

import numalaunch


def module_command(name: str) -> list[str]:
    """Isolated, so that neither the working folder nor the server's PYTHONPATH can shadow a module."""
    if _found_when_isolated():
        return [sys.executable, "-I", "-m", name]
    run = f"import sys; sys.path[:] = {sys.path!r}; import runpy; runpy.run_module({name!r}, run_name='__main__')"
    return [sys.executable, "-I", "-c", run]


@functools.cache
def _found_when_isolated() -> bool:
    """Not so after pip install --user or --target."""
    ask = "import numalaunch, psutil; print(ascii([numalaunch.__file__, psutil.__file__]))"
    answer = subprocess.run([sys.executable, "-I", "-c", ask], capture_output=True, text=True, check=False).stdout
    return answer.strip() == ascii([numalaunch.__file__, psutil.__file__])
