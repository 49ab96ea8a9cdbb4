"""Load this package's modules straight from their cached bytecode, which takes a seventh off a launch.

A launch loads some fifty small modules, and Python's general search and loader cost more than running them does.
Whatever is not cached, or not current, is left to Python.
"""

from __future__ import annotations

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_SPEC: Any = type(__spec__)  # importing ModuleSpec by its name would cost more than is saved
_LARGEST_BYTECODE = 1 << 16


class QuickImports:
    """A finder for sys.meta_path, and the loader of what it finds."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not path or not name.startswith("numalaunch."):
            return None
        folder, stem = path[0], name.rpartition(".")[2]
        is_layer = name.count(".") == 1 and os.path.isdir(f"{folder}/{stem}")
        if is_layer:
            folder, stem = f"{folder}/{stem}", "__init__"
        code = b"" if is_layer else _current_bytecode(folder, stem)  # a layer's __init__ holds no code
        if code is None:
            return None
        spec: ModuleSpec = _SPEC(name, self, origin=f"{folder}/{stem}.py", loader_state=code)
        spec.submodule_search_locations = [folder] if is_layer else None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own kind."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__file__ = module.__spec__.origin
        if module.__spec__.loader_state:
            exec(marshal.loads(module.__spec__.loader_state), vars(module))


def _current_bytecode(folder: str, stem: str) -> bytes | None:
    """After its magic number, a .pyc file holds flags and its source's time and size (PEP 552)."""
    try:
        source = os.stat(f"{folder}/{stem}.py")
        descriptor = os.open(f"{folder}/__pycache__/{stem}.{sys.implementation.cache_tag}.pyc", os.O_RDONLY)
        try:
            data = os.read(descriptor, _LARGEST_BYTECODE)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    stamp = (source.st_size << 64 | int(source.st_mtime) % (1 << 32) << 32).to_bytes(12, "little")
    return data[16:] if data[4:16] == stamp and len(data) < _LARGEST_BYTECODE else None
