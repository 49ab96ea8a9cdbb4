"""What a program gets when nothing is known of it."""

import pytest

from support.machines import GPU_HOST, LAPTOP, SMT_VM, TWO_SOCKETS_SMT
from support.planning import plan

LIMITED = LAPTOP.but(cpuset="0-5")
OWN_POOLS = ("ORT_INTRA_OP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "LLAMA_ARG_THREADS")


@pytest.mark.parametrize("shape", [LAPTOP.but(cpuset="0-2"), LAPTOP.but(quota=3)])
@pytest.mark.parametrize("env", [{}, {"OMP_NUM_THREADS": "1"}])
def test_libraries_with_pools_of_their_own_get_the_whole_share(shape, env):
    got = plan(shape, "python3 main.py", env)["env"]
    assert ([got[name] for name in OWN_POOLS], "N_THREADS" in got) == (["3"] * 4, False)


@pytest.mark.parametrize(
    ("shape", "line", "env", "jax", "joblib"),
    [
        (TWO_SOCKETS_SMT.but(quota=12), "python3 serve.py", {}, "12", "12"),
        (SMT_VM, "python3 serve.py", {}, "8", "16"),
        (SMT_VM, "uvicorn --workers 2 app:app", {}, "4", "8"),
        (LAPTOP, "python3 serve.py", {"NPROC": "2", "LOKY_MAX_CPU_COUNT": "3"}, "2", "3"),
        (LAPTOP, "python3 serve.py", {"NPROC": "64", "OMP_NUM_THREADS": "1"}, "8", "8"),
        (LAPTOP, "sh -c 'NPROC=2 ./server; true'", {}, None, "8"),
    ],
)
def test_jax_and_joblib_get_their_counts(shape, line, env, jax, joblib):
    got = plan(shape, f"--pin auto {line}", env)["env"]
    assert (got.get("PJRT_NPROC"), got["LOKY_MAX_CPU_COUNT"]) == (jax, joblib)


def test_a_lower_count_that_is_kept_is_named():
    got = plan(LIMITED, "./server", {"RAYON_NUM_THREADS": "2", "MKL_NUM_THREADS": "64"})
    assert got.note("own-count") == "kept the lower RAYON_NUM_THREADS=2"


@pytest.mark.parametrize(
    ("shape", "line", "affinity"),
    [
        (LAPTOP.but(quota=2), "--pin always python3 serve.py", "0-1"),
        (LAPTOP, "--pin always --num-cpus 3 ovms", "0-2"),
        (LAPTOP.but(quota=2), "--pin always uvicorn app:app", "0-1"),
        (SMT_VM.but(quota=2), "--pin always python3 serve.py", "0,2"),
        (SMT_VM, "--pin always python3 serve.py", "0-15"),
        (LAPTOP.but(quota=2), "python3 serve.py", "0-7"),
        (LAPTOP.but(quota=2), "--pin always vllm serve m", "0-7"),
    ],
)
def test_pin_always_narrows_the_mask_of_a_program_that_may_follow_nothing_else(shape, line, affinity):
    assert plan(shape, line)["affinity"] == affinity


@pytest.mark.parametrize("command", ["tritonserver", "python3 front_end.py", "./start.sh"])
def test_it_keeps_the_nodes_of_all_its_devices(command):
    got = plan(GPU_HOST, command)
    assert (got["affinity"], got.memory) == ("0-31", "none")


@pytest.mark.parametrize("command", ["./server", "bash start.sh", "uvicorn app:app"])
@pytest.mark.parametrize(
    ("options", "affinity", "memory"), [("", "0-31", "none"), ("--device cuda", "16-31", "preferred:1")]
)
def test_only_the_user_draws_it_to_the_node_of_its_devices(command, options, affinity, memory):
    got = plan(GPU_HOST, f"{options} {command}", {"CUDA_VISIBLE_DEVICES": "2,3"})
    assert (got["affinity"], got.memory) == (affinity, memory)


FOLLOWERS = {f"{name}_NUM_THREADS" for name in ("MKL", "OPENBLAS", "BLIS", "NUMEXPR", "DOCLING")}
OPENMP = {"OMP_NUM_THREADS", *FOLLOWERS}


@pytest.mark.parametrize(
    ("text", "left_to_it"),
    [
        ("export OMP_NUM_THREADS=1", OPENMP),
        ('export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"', OPENMP),
        (": ${MKL_NUM_THREADS:=2}", {"MKL_NUM_THREADS"}),
        ('[ -z "$OMP_NUM_THREADS" ] && export OMP_NUM_THREADS=$N', OPENMP),
        ("unset FOO RAYON_NUM_THREADS", {"RAYON_NUM_THREADS"}),
        ("set -a; . ./settings", OPENMP),
        ("exec dotenv -f app.env run ./server", OPENMP),
        ("exec /app/llama-server -m m.gguf -t 6", {"LLAMA_ARG_THREADS"}),
        ("exec /app/llama-server -m m.gguf # -t 6", set()),
        ("# export OMP_NUM_THREADS=1", set()),
        ('echo "OMP_NUM_THREADS=$OMP_NUM_THREADS"; ./server --threads "${OMP_NUM_THREADS}"', set()),
        ("export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$(nproc)}", set()),
    ],
)
def test_a_count_that_a_script_or_its_env_file_chooses_is_left_to_it(tmp_path, text, left_to_it):
    for name, content in {"start.sh": text, "settings": "OMP_NUM_THREADS=1", "app.env": "OMP_NUM_THREADS=1"}.items():
        (tmp_path / name).write_text(f"{content}\n")
    got = plan(LIMITED, f"env -C {tmp_path} bash start.sh")
    assert plan(LIMITED, "./server")["env"].keys() - got["env"].keys() == left_to_it
    assert ("own-count" in [note["code"] for note in got["notes"]]) == bool(left_to_it)


@pytest.mark.parametrize(
    ("first", "ranks"),
    [('"""Not vllm serve."""', 1), ("x = 1  # import vllm", 1), ("url = 'a #b'; import vllm", 0), ("import vllm", 0)],
)
def test_an_engine_in_a_comment_or_a_docstring_is_none(tmp_path, first, ranks):
    (tmp_path / "app.py").write_text(f"{first}\n")
    assert len(plan(LIMITED, f"python3 {tmp_path}/app.py")["ranks"]) == ranks


@pytest.mark.parametrize(
    ("command", "warnings"),
    [
        ("opentelemetry-instrument uvicorn app:app", []),
        ("opentelemetry-instrument /venv/bin/uvicorn app:app", ["opaque-command"]),
        ("gdb --args llama-server -m m.gguf", ["opaque-command"]),
        ("strace llama-server -m m.gguf", []),
    ],
)
def test_a_wrapper_that_costs_a_placement_is_a_warning(command, warnings):
    assert plan(LAPTOP, command).warnings == warnings
