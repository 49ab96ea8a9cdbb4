"""An unknown Python program gets our thread counts only where it chooses none, as the C libraries see it."""

import sys

import pytest

from support.lab import need_cpus
from support.launcher import run
from support.starts import Folder

# Behind a module, where the launcher reads no source, so that only the hook can tell.
SHOW = """
import ctypes
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
print(*((getenv(name) or b"-").decode() for name in (b"OMP_NUM_THREADS", b"MKL_NUM_THREADS", b"RAYON_NUM_THREADS")))
"""
CHILD = "sys.exit(subprocess.call([sys.executable, '-m', 'show'], env=%s))"


@pytest.mark.parametrize(
    ("first", "preset", "seen"),
    [
        ("", {}, "2 2 2"),
        ("os.environ.setdefault(OMP, '1')", {}, "1 - 2"),
        ("os.environ[OMP] = os.getenv(OMP, '1')", {}, "1 - 2"),
        ("if OMP not in os.environ: os.environ.update({OMP: '1'})", {}, "1 - 2"),
        ("os.environ.setdefault('MKL_NUM_THREADS', '1')", {}, "2 1 2"),
        ("os.environ.pop(OMP, None)", {}, "- - 2"),
        ("assert os.environ[OMP] == os.environ.get('NUMEXPR_NUM_THREADS') == '2'", {}, "2 2 2"),
        ("os.environ.setdefault(OMP, '1')", {"OMP_NUM_THREADS": "2"}, "2 2 2"),
        (CHILD % "None", {}, "2 2 2"),
        (CHILD % "os.environ.copy()", {}, "2 2 2"),
        (CHILD % "{OMP: '1', **os.environ}", {}, "1 - 2"),
    ],
)
def test_our_counts_are_defaults(tmp_path, first, preset, seen):
    need_cpus(2)
    (tmp_path / "show.py").write_text(SHOW)
    (tmp_path / "app.py").write_text(f"import os, subprocess, sys\nOMP = 'OMP_NUM_THREADS'\n{first}\nimport show\n")
    done = run("--num-cpus=2", "--device=cpu", "env", "-C", tmp_path, sys.executable, "-m", "app", env=preset)
    assert done.stdout.strip() == seen


def test_a_count_that_a_parent_chose_is_no_default_to_its_child(tmp_path):
    need_cpus(2)
    (tmp_path / "show.py").write_text(f"import os; os.environ.setdefault('OMP_NUM_THREADS', '1')\n{SHOW}")
    (tmp_path / "app.py").write_text(f"import os, subprocess, sys\nos.environ['OMP_NUM_THREADS'] = '2'\n{CHILD % None}")
    done = run("--num-cpus=2", "--device=cpu", "env", "-C", tmp_path, sys.executable, "-m", "app")
    assert done.stdout.split()[0] == "2"


def seen_behind(tmp_path, line, files=None, cpus=2):
    """Return what `os.environ.get` gives for OpenMP's count, in a Python that a script starts after this line."""
    need_cpus(2)
    show = "import os; print(os.environ.get('OMP_NUM_THREADS'))"
    files = {"start.sh": f"#!/bin/bash\n{line}\nexec python3 app.py\n", "app.py": show, **(files or {})}
    return Folder(tmp_path, files).launched(["./start.sh"], options=f"--num-cpus {cpus}").output.split()[-1]


@pytest.mark.parametrize(
    "line",
    [
        "export OMP_NUM_THREADS=$(nproc)",
        "read OMP_NUM_THREADS < <(nproc)",
        "for library in OMP MKL; do export ${library}_NUM_THREADS=$(nproc); done",
        'source "$(dirname "$0")/lib/counts"',
        "cd lib; . ./counts; cd ..",
        "export $(cat lib/plain | xargs)",
        'name=$(echo lib/counts); . "$name"',
    ],
)
def test_a_count_that_a_script_assigns_is_never_hidden_though_it_equals_ours(tmp_path, line):
    files = {"lib/counts": "export OMP_NUM_THREADS=$(nproc)", "lib/plain": "OMP_NUM_THREADS=1"}
    assert seen_behind(tmp_path, line, files, cpus=1) == "1"


@pytest.mark.parametrize("line", ["", 'echo "OMP_NUM_THREADS=$OMP_NUM_THREADS"', "threads=${OMP_NUM_THREADS}"])
def test_a_count_that_a_script_only_reads_stays_hidden(tmp_path, line):
    assert seen_behind(tmp_path, line) == "None"


def test_a_count_that_a_parent_puts_in_a_copy_of_its_environment_is_not_hidden(tmp_path):
    child = "[sys.executable, '-c', 'import os; print(os.getenv(\"OMP_NUM_THREADS\"))']"
    parent = f"import os, subprocess, sys\nsubprocess.run({child}, env={{**os.environ, 'OMP_NUM_THREADS': '2'}})"
    assert seen_behind(tmp_path, "", {"app.py": parent}) == "2"


def test_a_count_that_a_script_assigns_reaches_the_pool_that_it_starts(tmp_path):
    pool = f"#!{sys.executable}\nimport os; print(os.environ.get('OMP_NUM_THREADS'))"
    assert seen_behind(tmp_path, "export OMP_NUM_THREADS=$(nproc); exec gunicorn app", {"bin/gunicorn": pool}, 1) == "1"


def test_a_finder_that_fails_when_asked_for_opencv_does_not_stop_the_hook():
    code = """if True:
        import os, sys

        class Broken:
            def find_spec(self, name, *_):
                if name == "cv2":
                    raise RuntimeError

        sys.meta_path.insert(0, Broken())
        sys.modules["_numalaunch_counts"].set_defaults({"POLARS_MAX_THREADS": "7"})
        print(os.environ["POLARS_MAX_THREADS"])
    """
    assert run("--num-cpus=1", sys.executable, "-c", code).stdout == "7\n"
