"""The launch's own loader gives what Python's would, or leaves the module to it."""

import ast
import os
import py_compile
import types

import pytest

from numalaunch.quick_imports import QuickImports
from support.lab import ROOT


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.pycache_prefix", None)
    path = tmp_path / "part.py"
    path.write_text("ANSWER = 42\n")
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    return path


def found(source):
    return QuickImports().find_spec("numalaunch.model.part", [str(source.parent)])


def test_current_bytecode_is_run(source):
    module = types.ModuleType("part")
    module.__spec__ = found(source)
    module.__spec__.loader.exec_module(module)
    assert (module.ANSWER, module.__file__) == (42, str(source))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: os.utime(path, (1, 1)),
        lambda path: path.write_text("ANSWER = 4321\n"),
        lambda path: next(path.parent.glob("__pycache__/*")).unlink(),
    ],
)
def test_anything_else_is_left_to_python(source, change):
    change(source)
    assert found(source) is None


def test_the_layers_init_files_hold_only_a_docstring():
    trees = {path.parent.name: ast.parse(path.read_text()) for path in ROOT.glob("launcher/numalaunch/*/__init__.py")}
    assert (
        len(trees) > 10
        and [name for name, tree in trees.items() if len(tree.body) > bool(ast.get_docstring(tree))] == []
    )
