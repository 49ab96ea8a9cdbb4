"""The suite's own protection of the machine that runs it."""

import mmap
import subprocess
import sys

import pytest

from support.lab import ROOT
from support.limits import MOST_MEMORY

LEAVES_WEIGHTS = """
from conftest import tmp_path

def test_fails(tmp_path):
    (tmp_path / "notes").write_text("small")
    with open(tmp_path / "weights", "wb") as file:
        file.truncate(1 << 34)
    assert False
"""


def test_a_test_and_its_processes_cannot_take_the_machines_memory():
    # The pages are never touched, so this is harmless without the cap too.
    with pytest.raises(OSError, match="Cannot allocate memory"):
        mmap.mmap(-1, MOST_MEMORY, mmap.MAP_PRIVATE)
    code = f"import mmap; mmap.mmap(-1, {MOST_MEMORY}, mmap.MAP_PRIVATE)"
    assert (
        "Cannot allocate memory" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_even_a_failed_test_leaves_no_large_file(tmp_path):
    (tmp_path / "test_inner.py").write_text(LEAVES_WEIGHTS)
    command = [sys.executable, "-m", "pytest", "--basetemp=base", f"-opythonpath={ROOT / 'tests'}", "test_inner.py"]
    subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert [path.name for path in (tmp_path / "base/test_fails0").iterdir()] == ["notes"]
