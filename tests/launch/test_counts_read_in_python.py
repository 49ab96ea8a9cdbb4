"""A library that is written in Python finds its count in `os.environ`, where the hook hides the other counts."""

import sys

import pytest

from support.lab import need_cpus
from support.launcher import run

# pydantic, and so docling and immich, read a copy of the whole environment.
SHOW = "print(*(dict(os.environ).get(name, '-') for name in (DOCLING, PADDLE, OMP)))"
NAMES = "DOCLING, PADDLE, OMP = 'DOCLING_NUM_THREADS', 'PADDLE_PDX_CPU_NUM_THREADS', 'OMP_NUM_THREADS'"


@pytest.mark.parametrize(
    ("first", "seen"),
    [
        ("", "2 2 -"),
        ("os.environ.setdefault(PADDLE, '1')", "2 1 -"),
        ("os.environ.setdefault(OMP, '1')", "- 2 1"),
        ("del os.environ[DOCLING]", "- 2 -"),
    ],
)
def test_it_is_in_a_copy_of_the_environment_and_still_only_a_default(tmp_path, first, seen):
    need_cpus(2)
    (tmp_path / "app.py").write_text(f"import os\n{NAMES}\n{first}\n{SHOW}\n")
    done = run("--num-cpus=2", "--device=cpu", "env", "-C", tmp_path, sys.executable, "-m", "app")
    assert done.stdout.strip() == seen
