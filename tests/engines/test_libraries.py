"""The table of libraries: what each gets from a launch, and what `check` and the manual say of it."""

import pytest

from numalaunch.engines.libraries import LIBRARIES, variables_of_loaded
from support.lab import ROOT
from support.machines import GPU_HOST, LAPTOP, SMT_VM, TWO_NODES
from support.planning import installed, plan

OPENCV = "OPENCV_FOR_THREADS_NUM"
IMMICH = "MACHINE_LEARNING_MODEL_INTRA_OP_THREADS"
TENSORRT = "TLLM_NUMA_AWARE_WORKER_AFFINITY"
OWN_COUNTS = (
    *(OPENCV, "POLARS_MAX_THREADS", "DOCLING_NUM_THREADS"),
    *("DYN_RUNTIME_NUM_WORKER_THREADS", "PADDLE_PDX_CPU_NUM_THREADS"),
)


@pytest.mark.parametrize(
    ("shape", "line", "count"),
    [
        (TWO_NODES.but(quota=16), "gunicorn --workers=4 ocr:app", "4"),
        (TWO_NODES, "--ranks 4 python3 job.py", "8"),
        (TWO_NODES.but(quota=2), "docling-serve run", "2"),
        (TWO_NODES.but(cpuset="0-5"), "python3 -m dynamo.frontend", "6"),
        (TWO_NODES, "python3 job.py", None),
    ],
)
def test_each_library_gets_its_ranks_part(shape, line, count):
    env = plan(shape, line)["env"]
    assert [env.get(name) for name in OWN_COUNTS] == [count] * len(OWN_COUNTS)


@pytest.mark.parametrize(("line", "cores", "cpus"), [("python3 job.py", "4", "8"), ("uvicorn --workers 2 a", "2", "4")])
def test_a_library_that_uses_smt_siblings_by_default_keeps_them(line, cores, cpus):
    env = plan(SMT_VM.but(cpuset="0-7"), line)["env"]
    assert (env["OMP_NUM_THREADS"], env[OPENCV], env["POLARS_MAX_THREADS"]) == (cores, cpus, cpus)


def test_the_users_openmp_count_holds_only_for_libraries_that_would_follow_it():
    env = plan(LAPTOP.but(quota=6), "python3 job.py", {"OMP_NUM_THREADS": "1"})["env"]
    assert (env["DOCLING_NUM_THREADS"], env[OPENCV], env["RAYON_NUM_THREADS"]) == ("1", "6", "6")


@pytest.mark.parametrize(
    ("quota", "preset", "count"), [(1, "", "1"), (2, "", "2"), (6, "", None), (6, "4", "4"), (6, "16", "6")]
)
def test_a_default_that_is_low_on_purpose_is_never_raised(quota, preset, count):
    assert plan(LAPTOP.but(quota=quota), "python3 -m immich_ml", {IMMICH: preset})["env"].get(IMMICH) == count


@pytest.mark.parametrize(("command", "limit"), [("tesseract page.png out", "2"), ("python3 tesseract_app.py", None)])
def test_only_tesseract_itself_gets_the_limit_that_caps_every_library(command, limit):
    assert plan(LAPTOP.but(quota=2), command)["env"].get("OMP_THREAD_LIMIT") == limit


@pytest.mark.parametrize(
    ("quota", "env", "said"), [(2, {}, True), (2, {"OMP_THREAD_LIMIT": "1"}, False), (4, {}, False)]
)
def test_a_program_that_may_start_tesseract_is_told_the_limit(tmp_path, quota, env, said):
    shape = LAPTOP.but(quota=quota)
    reader, path = installed(shape, tmp_path, "pytesseract-0.3.13")
    got = plan(shape, "python3 app.py", path | env, reader)
    assert "OMP_THREAD_LIMIT" not in got["env"]
    assert any("set OMP_THREAD_LIMIT=2" in note["message"] for note in got["notes"]) == said


@pytest.mark.parametrize(
    ("line", "env", "value"),
    [
        ("--replica 2/4 trtllm-llmapi-launch trtllm-serve m", {}, "0"),
        ("--cpus 0-7 python3 -m dynamo.trtllm", {}, "0"),
        ("--replica 2/4 trtllm-serve m", {TENSORRT: "1"}, None),
        # In a whole mask it binds its workers itself, which the variable would end.
        ("--engine generic trtllm-serve m", {}, None),
        ("--replica 2/4 python3 other.py", {}, None),
    ],
)
def test_tensorrt_llm_is_told_to_keep_a_narrowed_mask(line, env, value):
    assert plan(GPU_HOST, line, env)["env"].get(TENSORRT) == value


def test_the_knobs_that_break_programs_are_left_alone():
    assert (
        plan(LAPTOP.but(quota=2), "python3 job.py")["env"].keys().isdisjoint(["NUMBA_NUM_THREADS", "PYTHON_CPU_COUNT"])
    )


def test_a_remedy_names_each_loaded_librarys_own_variable_once():
    files = ("cv2/cv2.abi3.so", "torch/lib/libtorch_cpu.so", "libmkl_rt.so", "libgomp.so.1", "libtesseract.so.5")
    maps = "".join(f"7f00-7f01 r-xp 0 8:1 7 /site-packages/{file}\n" for file in files)
    assert variables_of_loaded(maps) == ("MKL_NUM_THREADS", OPENCV, "OMP_THREAD_LIMIT")


def test_the_manual_holds_the_table():
    def row(library):
        variable = f"`{library.variable}`" if library.variable else "none"
        scope = library.scope.value if library.variable else ""
        resized = "yes" if library.calls or library.threadpoolctl else ""
        return [library.name, variable, library.value.value, scope, resized, library.checked.value]

    table = (ROOT / "docs/libraries.md").read_text().partition("## The table")[2].partition("\n## ")[0]
    lines = [line for line in table.splitlines() if line.startswith("|")][2:]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] == list(map(row, LIBRARIES))


STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": "33554432", "MALLOC_TRIM_THRESHOLD_": "67108864", "MALLOC_ARENA_MAX": "1"}


def heap_of(folder, shape, line, env=None, module="cv2"):
    """Whether a plan for a Python that has this module notes a steady heap, and its variables for the allocator."""
    reader, path = installed(shape, folder, "numpy-2.3.0")
    (folder / "lib/python3.12/site-packages" / module).touch()
    got = plan(shape, line, path | (env or {}), reader)
    variables = {name: value for name, value in got["env"].items() if name.startswith("MALLOC_")}
    return any(note["code"] == "steady-heap" for note in got["notes"]), variables


@pytest.mark.parametrize("module", ["cv2", "cv2.cpython-312-x86_64-linux-gnu.so"])
@pytest.mark.parametrize(
    "line",
    [
        "python3 -m uvicorn --workers 4 app:app",
        "python3 -m gunicorn -c config.py app:app",
        "python3 -m celery -A tasks worker -c 4",
        "--ranks 4 python3 job.py",
    ],
)
def test_opencv_gets_a_steady_heap_where_it_may_be_cut_to_one_thread(tmp_path, line, module):
    assert heap_of(tmp_path, LAPTOP.but(quota=4), line, module=module) == (True, {})


@pytest.mark.parametrize("line", ["--hook never python3 a.py", "--engine generic python3 a.py", "python3 -I a.py"])
def test_variables_steady_the_heap_where_no_hook_runs(tmp_path, line):
    assert heap_of(tmp_path, LAPTOP.but(quota=4), f"--ranks 4 {line}") == (True, STEADY_HEAP)


def test_the_variables_keep_the_users_limit_on_arenas(tmp_path):
    line = "--ranks 4 --hook never python3 a.py"
    _, variables = heap_of(tmp_path, LAPTOP.but(quota=4), line, {"MALLOC_ARENA_MAX": "2"})
    assert variables.keys() == STEADY_HEAP.keys() - {"MALLOC_ARENA_MAX"}


@pytest.mark.parametrize(
    ("quota", "line", "env", "module"),
    [
        (4, "--ranks 4 python3 job.py", {}, "cv2_extras"),
        (4, "--ranks 2 python3 job.py", {}, "cv2"),
        (1, "python3 job.py", {}, "cv2"),
        (4, "--ranks 4 /bin/true", {}, "cv2"),
        (4, "--ranks 4 python3 job.py", {OPENCV: "1"}, "cv2"),
        (4, "--ranks 4 --allocator default python3 job.py", {}, "cv2"),
        (4, "--ranks 4 python3 job.py", {"MALLOC_TRIM_THRESHOLD_": "100000"}, "cv2"),
        (4, "--ranks 4 python3 job.py", {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}, "cv2"),
        (4, "--ranks 4 python3 job.py", {"LD_PRELOAD": "/usr/lib/libjemalloc.so.2"}, "cv2"),
        (4, "--hook never python3 -m gunicorn -c config.py app:app", {}, "cv2"),
        (4, "--ranks 4 sh -c 'export MALLOC_MMAP_THRESHOLD_=65536; python3 a.py; python3 b.py'", {}, "cv2"),
    ],
)
def test_the_heap_is_left_alone_without_that_reason_or_where_the_user_has_chosen(tmp_path, quota, line, env, module):
    assert heap_of(tmp_path, LAPTOP.but(quota=quota), line, env, module) == (False, {})


def test_the_heap_is_left_to_an_app_that_calls_mallopt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text("import ctypes\nctypes.CDLL(None).mallopt(-1, 0)\n")
    assert heap_of(tmp_path, LAPTOP.but(quota=4), "python3 -m uvicorn --workers 4 app:app") == (False, {})
