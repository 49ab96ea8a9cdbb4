"""Real OpenCV on one thread must not fault its images in again for each job."""

import ast
import os
import shutil
import subprocess

import pytest

from support import library_work
from support.lab import NUMALAUNCH, need_path
from support.placed import on_two_cpus, printed
from support.pools import pool

# A job touches about 2,500 pages. With a steady heap it takes no fault at all.
FEW = 100
MANY = 500
ONE_HEAP_MIB = 64
PRINT_FAULTS = "import library_work; print(library_work.opencv_faults())"
WEB_APP = """
import library_work

def post_worker_init(worker):
    library_work.report(library_work.opencv_faults)

def wsgi(environ, start_response):
    raise NotImplementedError
"""


@pytest.fixture
def servers(pypi_servers, tmp_path):
    need_path(pypi_servers.prefix / "finished-libraries", "run scripts/install-servers")
    shutil.copy(library_work.__file__, tmp_path)
    return pypi_servers


def launched(servers, folder, *words, env=None):
    command = [*on_two_cpus(), *NUMALAUNCH, "--device=cpu", *words]
    return ast.literal_eval(subprocess.check_output(command, env=servers.env | (env or {}), cwd=folder, text=True))


def faults(servers, folder, *options, env=None):
    return launched(servers, folder, "--ranks=2", *options, "python", "-c", PRINT_FAULTS, env=env)


@pytest.mark.parametrize("hook", ["auto", "never"])
@pytest.mark.parametrize("env", [{}, {"MALLOC_ARENA_MAX": "2"}])
def test_a_rank_with_one_thread_keeps_its_images(servers, tmp_path, env, hook):
    assert faults(servers, tmp_path, f"--hook={hook}", env=env) < FEW


@pytest.mark.parametrize("first", ["", '[ -z "$EXTRA" ] || . "$(cat name)"'])
def test_so_does_a_python_that_only_a_start_script_finds(servers, tmp_path, first):
    (tmp_path / "start.sh").write_text(f"{first}\n. {servers.prefix}/bin/activate\npython -c '{PRINT_FAULTS}'\n")
    assert launched(servers, tmp_path, "--num-cpus=1", "sh", "start.sh", env={"PATH": os.defpath}) < FEW


def test_so_does_one_on_a_leased_core(servers, tmp_path):
    assert launched(servers, tmp_path, "--cores=1", "python", "-c", PRINT_FAULTS) < FEW


@pytest.mark.parametrize("hook", ["auto", "never"])
def test_threads_do_not_each_keep_their_own_freed_memory(servers, tmp_path, hook):
    code = "import cv2, library_work; print(library_work.kept_after_a_burst())"
    assert launched(servers, tmp_path, "--ranks=2", f"--hook={hook}", "python", "-c", code) < ONE_HEAP_MIB


def test_nor_do_those_of_a_placed_process(servers, tmp_path):
    code = """
    import cv2, library_work
    numalaunch.place(num_cpus=1)
    print(library_work.kept_after_a_burst())
    """
    assert printed(tmp_path, code, python=servers.program("python")) < ONE_HEAP_MIB


@pytest.mark.parametrize(
    "start",
    [
        "import os",
        "import os; os.environ['OPENCV_FOR_THREADS_NUM'] = '2'; import cv2",
        "import os; os.environ['MALLOC_' + 'TRIM_THRESHOLD_'] = '100000'; import cv2",
    ],
)
def test_a_program_that_does_not_import_it_or_chooses_for_itself_keeps_nothing(servers, tmp_path, start):
    code = f"{start}; import library_work; print(library_work.kept_after_a_burst(1))"
    assert launched(servers, tmp_path, "--ranks=2", "python", "-c", code) < 12


def test_glibc_by_itself_gives_them_back(servers, tmp_path):
    assert faults(servers, tmp_path, "--allocator=default") > MANY


@pytest.mark.parametrize(("flags", "config"), [("--workers 2", ""), ("", "workers = 2\n")])
def test_a_pools_workers_keep_theirs(servers, tmp_path, flags, config):
    with pool(servers, tmp_path, "gunicorn", flags, config=config, app=WEB_APP, options=["--num-cpus=2"]) as running:
        assert max(running.workers(2).values()) < FEW


def test_a_placed_process_keeps_its_own_and_is_not_told_that_it_came_too_late(servers, tmp_path):
    code = """
    import cv2, library_work
    notes = late(numalaunch.place(num_cpus=1, mem_policy="none", strict=True))
    print((library_work.opencv_faults(), notes))
    """
    count, notes = printed(tmp_path, code, python=servers.program("python"))
    assert count < FEW
    assert notes == []


def test_place_leaves_the_thresholds_that_the_program_has_set(servers, tmp_path):
    code = """
    import ctypes, library_work
    ctypes.CDLL(None).mallopt(-1, 100_000)
    numalaunch.place(num_cpus=1)
    print(library_work.opencv_faults())
    """
    assert printed(tmp_path, code, python=servers.program("python")) > MANY
