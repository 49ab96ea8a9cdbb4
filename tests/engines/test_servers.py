"""What Ollama, llama-cpp-python, whisper.cpp and Ray are given, and what is said where a program has no knob."""

import json

import pytest

from numalaunch.engines.ray import Ray
from support.machines import GPU_HOST, LAPTOP, SMT_VM, TWO_NODES
from support.planning import installed, plan, resolved

LLAMA_CPP_PYTHON = "python3 -m llama_cpp.server --model m.gguf"


def said(got, code="no-thread-knob"):
    return [note["message"] for note in got["notes"] if note["code"] == code]


def claimed(shape, line, env=None, reader=None):
    """What the launch line says of threads."""
    got = resolved(shape, line, env, reader)
    return got.job.engine.describe_threads(got.plan, got.plan.ranks[0], got.job.workload)


@pytest.mark.parametrize(
    ("shape", "env", "threads"),
    [
        (LAPTOP.but(quota=4), {}, "4"),
        (SMT_VM.but(cpuset="0-7"), {}, "4"),
        (TWO_NODES, {}, "32"),
        (LAPTOP, {"LLAMA_ARG_THREADS": "3"}, "3"),
    ],
)
def test_ollama_gets_the_count_of_its_llama_server(shape, env, threads):
    got = plan(shape, "/bin/ollama serve", env)
    assert (got["engine"], got["env"], said(got)) == ("ollama", {"LLAMA_ARG_THREADS": threads}, [])


@pytest.mark.parametrize("line", ["ollama run m", "ray job submit -- python start.py", "ray status"])
def test_a_client_is_no_server(line):
    assert plan(LAPTOP, line)["engine"] == "generic"


@pytest.mark.parametrize(
    "line", ["ollama serve", "whisper-server", "ray start --head", f"{LLAMA_CPP_PYTHON} --n_gpu_layers -1"]
)
def test_it_keeps_the_nodes_of_all_its_gpus(line):
    got = plan(GPU_HOST, line)
    assert (got["affinity"], got.memory) == ("0-31", "none")


def ollama_with(library, shape, prefix):
    reader, env = installed(shape, prefix)
    (prefix / "bin/ollama").write_bytes(b"\0")
    (prefix / "bin/ollama").chmod(0o755)
    (prefix / "lib/ollama").mkdir(parents=True)
    (prefix / "lib/ollama" / library).touch()
    return shape, "ollama serve", env, reader


@pytest.mark.parametrize(
    ("library", "quota", "claim", "notes"),
    [("llama-server", 4, "4 threads", 0), ("libggml-base.so", 4, "", 1), ("libggml-base.so", 0, "", 0)],
)
def test_an_ollama_without_llama_server_is_promised_no_count(tmp_path, library, quota, claim, notes):
    launch = ollama_with(library, LAPTOP.but(quota=quota), tmp_path)
    assert claimed(*launch) == claim
    assert ["num_thread 4" in message for message in said(plan(*launch))] == [True] * notes


@pytest.mark.parametrize(
    ("shape", "options", "warns"),
    [
        (SMT_VM, "--cpus 0", True),
        (SMT_VM, "--replica 0/2", True),
        (SMT_VM.but(cpuset="0-7"), "", True),
        (SMT_VM.but(quota=4), "", True),
        (SMT_VM.but(quota=8), "", False),
        (SMT_VM, "", False),
    ],
)
def test_an_ollama_without_a_knob_is_warned_of_fewer_cores_than_its_threads(tmp_path, shape, options, warns):
    _, line, env, reader = ollama_with("libggml-base.so", shape, tmp_path)
    (tmp_path / "bin/llama-server").touch()  # of another package
    assert plan(None, f"{options} {line}", env, reader).warnings == ["no-thread-knob"] * warns


@pytest.mark.parametrize(("library", "affinity"), [("llama-server", "16-31"), ("libggml-base.so", "0-31")])
def test_ollama_is_held_near_a_kind_of_device_only_if_it_takes_a_count(tmp_path, library, affinity):
    shape, line, env, reader = ollama_with(library, TWO_NODES.but(gpus=(1,)), tmp_path)
    assert plan(shape, f"--device cuda {line}", env, reader)["affinity"] == affinity


@pytest.mark.parametrize(
    "line",
    [
        "ollama serve",
        "whisper-server",
        "ray start --head",
        "llama-server -m m.gguf",
        f"{LLAMA_CPP_PYTHON} --n_gpu_layers 10",
        f"{LLAMA_CPP_PYTHON} --n_gpu_layers -1 --offload_kqv false",
        f"{LLAMA_CPP_PYTHON} --n_gpu_layers -1 --config_file models.json",
        "python3 -m sglang.launch_server --model m --kt-weight-path w --kt-cpuinfer 64 --kt-threadpool-count 2",
        "sglang serve m --kt-max-deferred-experts-per-token 2",
    ],
)
@pytest.mark.parametrize(
    ("option", "expected"),
    [("", ("0-31", "none")), ("--device cuda", ("16-31", "preferred:1")), ("--replica 1/2", ("24-31", "preferred:1"))],
)
def test_what_may_compute_on_the_cpu_beside_a_gpu_is_narrowed_only_on_request(line, option, expected):
    got = plan(TWO_NODES.but(gpus=(1,)), f"{option} -- {line}")
    assert (got["affinity"], got.memory) == expected


@pytest.mark.parametrize(
    ("shape", "flags", "env", "counts", "warnings"),
    [
        (TWO_NODES.but(quota=4), "", {}, ("4", "4"), []),
        (SMT_VM, "", {}, ("8", "8"), []),
        (LAPTOP, "", {"N_THREADS": "2"}, ("2", "8"), []),
        (LAPTOP, "", {"N_THREADS": "64", "N_THREADS_BATCH": "6"}, ("8", "6"), []),
        (SMT_VM, "--n_threads_batch 16", {}, ("8", "8"), []),
        (LAPTOP.but(quota=4), "--n_threads=8", {}, ("4", "4"), ["too-many-threads"]),
        (LAPTOP.but(quota=4), "--n_threads_b 8", {}, ("4", "4"), ["too-many-threads"]),
    ],
)
def test_llama_cpp_python_counts(shape, flags, env, counts, warnings):
    got = plan(shape, f"{LLAMA_CPP_PYTHON} {flags}", env)
    assert (got["env"], got.warnings) == (dict(zip(("N_THREADS", "N_THREADS_BATCH"), counts, strict=True)), warnings)


@pytest.mark.parametrize(
    ("flags", "affinity", "claim"),
    [
        ("", "0-31", "32 threads"),
        ("--n_gpu_layers -1 --numa false", "0-15", ""),
        ("--n_gpu_layers -1 --numa true", "0-31", ""),
        ("--n_gpu_layers -1 --n_threads 24", "0-31", ""),
        ("--n_gpu_layers 10", "0-31", ""),
        ("--config_file models.json", "0-31", ""),
    ],
)
def test_llama_cpp_python_is_held_near_a_gpu_only_where_that_does_all_the_work(flags, affinity, claim):
    line, shape = f"{LLAMA_CPP_PYTHON} {flags}", TWO_NODES.but(gpus=(0,))
    assert (plan(shape, line)["affinity"], claimed(shape, line)) == (affinity, claim)


@pytest.mark.parametrize("flags", ["--config_file models.json", "--n_threads 64"])
def test_llama_cpp_python_is_promised_no_count_that_its_settings_may_override(flags):
    assert claimed(LAPTOP, f"{LLAMA_CPP_PYTHON} {flags}") == ""


def test_llama_cpp_pythons_numa_mode_leaves_a_replicas_share():
    assert plan(TWO_NODES, f"--replica 0/2 -- {LLAMA_CPP_PYTHON}", {"NUMA": "true"}).warnings == ["binding-bypassed"]


@pytest.mark.parametrize(
    ("shape", "flags", "added", "warnings"),
    [
        (LAPTOP, "-m m.bin", "-t 8", []),
        (LAPTOP.but(quota=2), "-m m.bin", "-t 2", []),
        (LAPTOP, "-p 2", "-t 4", []),
        (LAPTOP, "--threads 6", "", []),
        (LAPTOP, "-t 6 -p 2", "", ["too-many-threads"]),
        (GPU_HOST, "-tr", "-t 4", []),
        (GPU_HOST, "-ng", "-t 16", []),
        (LAPTOP, "@arguments.txt", "", []),
    ],
)
def test_whisper_gets_its_count_as_a_flag(shape, flags, added, warnings):
    got = resolved(shape, f"whisper-cli {flags}").plan
    assert (list(got.command), got.env) == (f"whisper-cli {added} {flags}".split(), {})
    assert [note.code for note in got.notes if note.level == "warning"] == warnings


def test_whisper_in_a_shell_text_is_told_the_flag_to_add():
    line = "sh -c 'whisper-server -m m.bin'"
    assert claimed(LAPTOP.but(quota=2), line) == ""
    assert "-t 2" in plan(LAPTOP.but(quota=2), line).note("no-thread-knob")


def test_a_python_command_with_whispers_name_gets_no_flag(tmp_path):
    reader, env = installed(LAPTOP, tmp_path)
    (tmp_path / "bin/vllm").rename(tmp_path / "bin/whisper-server")
    assert plan(LAPTOP, "whisper-server", env, reader)["command"] == ["whisper-server"]


def test_whispers_health_path_follows_its_request_path():
    assert resolved(LAPTOP, "whisper-server --request-path /v1").job.engine.serving.health_path == "/v1/health"


@pytest.mark.parametrize(
    ("shape", "options", "preset", "resources"),
    [
        (TWO_NODES, "", "", {"CPU": 32}),
        (SMT_VM, "", "", {"CPU": 16}),
        (TWO_NODES.but(cpuset="16-23"), "", "", {"CPU": 8}),
        (TWO_NODES.but(gpus=(0,)), "", "", {"CPU": 32}),
        (LAPTOP.but(quota=0.5), "", "", {"CPU": 1}),
        (LAPTOP.but(quota=4), "--replica 1/2", "", {"CPU": 2}),
        (LAPTOP, "--replica 1/2", '{"disk": 2}', {"CPU": 4, "disk": 2}),
        (LAPTOP, "", '{"CPU": 20}', {"CPU": 20}),
    ],
)
def test_ray_gets_its_cpus_and_no_thread_count(shape, options, preset, resources):
    line = f"{options} -- ray start --head --block"
    got = plan(shape, line, {"RAY_OVERRIDE_RESOURCES": preset})
    assert {name: json.loads(value) for name, value in got["env"].items()} == {"RAY_OVERRIDE_RESOURCES": resources}
    assert claimed(shape, line) == ""


@pytest.mark.parametrize(
    ("flags", "env"), [("--num-cpus=0", {}), ("", {"RAY_OVERRIDE_RESOURCES": "[1]"}), ("--num-cpus 99", {})]
)
def test_ray_keeps_the_users_count_and_reports_its_own_errors(flags, env):
    assert plan(LAPTOP, f"ray start {flags}", env)["env"] == {}


@pytest.mark.parametrize(
    ("script", "imports"),
    [
        ("import ray", True),
        ("import os, ray; ray.init()", True),
        ("def main():\n    from ray.serve.scripts import cli", True),
        ("import xarray\nfrom array import array", False),
        ("from tracing import ray\n# import ray", False),
    ],
)
def test_a_program_that_imports_ray_is_known(script, imports):
    assert Ray.is_imported_by(script) is imports


def test_a_program_that_imports_ray_gets_no_thread_count(tmp_path):
    (tmp_path / "job.py").write_text("import ray\nray.init()\n")
    assert list(plan(LAPTOP, f"python3 {tmp_path}/job.py")["env"]) == ["RAY_OVERRIDE_RESOURCES"]


@pytest.mark.parametrize(
    ("release", "shape", "line", "remedy"),
    [
        ("onnxruntime-1.28.0", LAPTOP, "--replica 0/2 -- python3 app.py", "intra_op_num_threads=4"),
        ("onnxruntime_gpu-1.20.1", LAPTOP.but(quota=2), "python3 app.py", "intra_op_num_threads=2"),
        ("onnxruntime-1.28.0", LAPTOP, "python3 -m uvicorn --workers 4 app:app", "intra_op_num_threads=2"),
        ("onnxruntime-1.28.0", LAPTOP.but(cpuset="0-3"), "python3 app.py", "intra_op_num_threads=4"),
        ("onnxruntime-1.28.0", SMT_VM, "python3 app.py", None),
        ("onnxruntime-1.29.0", LAPTOP, "--replica 0/2 -- python3 app.py", None),
        ("openvino-2026.5.1", LAPTOP.but(quota=2), "python3 app.py", "INFERENCE_NUM_THREADS to 2"),
        ("openvino-2026.5.1", LAPTOP, "--replica 0/2 -- python3 app.py", None),
    ],
)
def test_a_library_without_a_knob_is_named_once_with_the_remedy(tmp_path, release, shape, line, remedy):
    reader, env = installed(shape, tmp_path, release)
    got = plan(shape, line, env, reader)
    assert [remedy in message for message in said(got)] == ([True] if remedy else [])
    assert not got.warnings
