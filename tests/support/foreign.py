"""Run parts of an engine's source as a process on a made-up host would, without installing the engine.

The code is not edited. It gets its own imports, environment and affinity mask, so nothing global is patched.
"""

import __future__

import ast
import builtins
import functools
import importlib.util
import os
import re
import sys
import types
from unittest.mock import MagicMock

from support.lab import LAB, need_path


def source_of(name, version):
    remedy = "run scripts/fetch-sources"
    return need_path(need_path(LAB / "sources", remedy) / f"{name}-{version}", remedy)


class ForeignProcess:
    """Imports of the `real` modules load from `root`, dotted names in `fakes` give those, and the rest are mocks.

    The standard library is real, but for `os.environ`, `os.getenv` and `os.sched_getaffinity`.
    """

    def __init__(self, root, env, *, real=(), affinity=()):
        self.root, self.real = root, set(real)
        self.env, self.affinity = dict(env), set(affinity)
        own = {"environ": self.env, "getenv": self.env.get, "sched_getaffinity": lambda pid: self.affinity}
        self.fakes = {"os": types.SimpleNamespace(**vars(os) | own), "regex": re}
        self.builtins = vars(builtins) | {"__import__": self._import}

    def get(self, name):
        """The module, class or function with this dotted name."""
        if name not in self.fakes:
            self.fakes[name] = self._make(name)
        return self.fakes[name]

    def has(self, module):
        return self._path(module).exists()

    def lift(self, module, names, **scope):
        """Define the named functions, methods or constants of a module, if it has them, and run no more of it."""
        scope = {"__builtins__": self.builtins, "os": self.get("os"), "logger": MagicMock()} | scope
        for name in names:
            if code := _compile_definition(self._path(module), name):
                exec(code, scope)
        return {name: scope[name] for name in names if name in scope}

    def _path(self, module):
        return self.root / f"{module.replace('.', '/')}.py"

    def _make(self, name):
        if name in self.real:
            module = self.fakes[name] = types.ModuleType(name)
            vars(module).update(__builtins__=self.builtins, __package__=name.rpartition(".")[0])
            exec(_compile_module(self._path(name)), vars(module))
            return module
        if any(known.startswith(f"{name}.") for known in (*self.real, *self.fakes)):
            return _Package(self, name)
        return MagicMock(name=name)

    def _import(self, name, scope=None, _locals=None, fromlist=(), level=0):
        name = importlib.util.resolve_name("." * level + name, scope["__package__"]) if level else name
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names and top not in self.fakes:
            return __import__(name, fromlist=fromlist)
        return self.get(name if fromlist else top)


class _Package:
    def __init__(self, process, name):
        self._process, self._name = process, name

    def __getattr__(self, name):
        return self._process.get(f"{self._name}.{name}")


@functools.cache
def _compile_module(path):
    return compile(path.read_bytes(), path, "exec", dont_inherit=True)


@functools.cache
def _parse(path):
    return ast.parse(path.read_bytes())


@functools.cache
def _compile_definition(path, name):
    for node in ast.walk(_parse(path)):
        is_function = isinstance(node, ast.FunctionDef) and node.name == name
        if is_function or (isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == name):
            lazy_annotations = __future__.annotations.compiler_flag
            return compile(ast.Module([node], []), path, "exec", lazy_annotations)
    return None
