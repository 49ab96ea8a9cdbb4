"""llama.cpp's thread counts, its own NUMA modes, and its work beside a GPU."""

import pytest

from support.machines import GPU_HOST, LAPTOP, SMT_VM, SUB_NUMA, TWO_NODES
from support.planning import plan, sparse_file

THREADS, UNMAP = "LLAMA_ARG_THREADS", "LLAMA_ARG_NO_MMAP"


@pytest.mark.parametrize(
    ("flags", "env", "threads", "warnings"),
    [
        ("", {}, "8", []),
        ("-tb 3", {THREADS: "64"}, "8", []),
        ("", {THREADS: "2"}, "2", []),
        ("-t 4 -tb 16", {}, "4", []),
        ("--threads 32", {}, None, ["too-many-threads"]),
        ("-t -1", {}, None, ["too-many-threads"]),
        ("-t 6", {THREADS: "64"}, "6", []),
        ("-tb 64", {}, "8", ["too-many-threads"]),
        ("--threads-batch -1", {}, "8", ["too-many-threads"]),
        ("-td 17", {}, "8", ["too-many-threads"]),
    ],
)
def test_threads(flags, env, threads, warnings):
    got = plan(SMT_VM, f"/app/llama-server -m m.gguf {flags}", env)
    assert (got["env"], got.warnings) == ({THREADS: threads} if threads else {}, warnings)


def test_prompt_threads_must_fit_the_quota():
    assert "set -tb to 4" in plan(LAPTOP.but(quota=4), "llama-server -t 2 -tb 8").note("too-many-threads")


@pytest.mark.parametrize(("quota", "threads"), [(1, "1"), (1.25, "1"), (1.5, "2"), (2.5, "2")])
def test_half_a_cpu_of_a_small_quota_is_not_left_unused(quota, threads):
    assert plan(LAPTOP.but(quota=quota), "llama-server")["env"] == {THREADS: threads}


@pytest.mark.parametrize(("command", "engine"), [("serve", "llamacpp"), ("cli", "llamacpp"), ("stack run", "generic")])
def test_the_llama_command(command, engine):
    assert plan(LAPTOP, f"llama {command}")["engine"] == engine


@pytest.mark.parametrize(
    ("shape", "flags", "env", "affinity", "memory", "threads"),
    [
        (TWO_NODES, "-t 32", {}, "0-31", "interleave:0-1", "32"),
        (TWO_NODES, "-tb 24", {}, "0-31", "interleave:0-1", "32"),
        (TWO_NODES, "--numa distribute", {}, "0-31", "none", "32"),
        (TWO_NODES, "", {"LLAMA_ARG_NUMA": "distribute"}, "0-31", "none", "32"),
        (TWO_NODES.but(cpuset="8-23"), "--numa distribute", {}, "8-23", "none", "16"),
        (TWO_NODES, "--numa mirror", {}, "0-31", "none", "32"),
        (SUB_NUMA, "--numa isolate", {}, "0-7", "preferred:0", "8"),
        (SUB_NUMA, "--numa numactl", {}, "0-15", "interleave:0-1", "16"),
    ],
)
def test_the_mask_covers_what_the_command_will_use(shape, flags, env, affinity, memory, threads):
    got = plan(shape, f"llama-server -m m.gguf {flags}", env)
    assert (got["affinity"], got.memory, got["env"][THREADS]) == (affinity, memory, threads)
    assert set(got.warnings) <= {"idle-cores"}


@pytest.mark.parametrize(
    ("replica", "mode", "escapes"),
    [
        ("1/2", "distribute", True),
        ("1/2", "isolate", False),
        ("1/4", "isolate", True),
        ("1/4", "numactl", False),
        ("1/2", "mirror", True),
    ],
)
def test_no_share_is_claimed_that_a_numa_mode_leaves(replica, mode, escapes):
    got = plan(TWO_NODES, f"--replica {replica} llama-server --numa {mode}")
    assert (got.warnings, got["enforced_by"]) == ((["binding-bypassed"], "none") if escapes else ([], "mask"))


@pytest.mark.parametrize(("flags", "affinity"), [("", "0-31"), ("-ngl 0", "0-15")])
def test_all_its_gpus_are_covered(flags, affinity):
    assert plan(GPU_HOST, f"llama-server -m m.gguf {flags}")["affinity"] == affinity


@pytest.mark.parametrize(
    ("flags", "env", "offloads"),
    [
        ("-ngl 99 -ot blk.0=CUDA0 -ncmoe 0", {"LLAMA_ARG_CPU_MOE": "false"}, False),
        ("-ngl all", {}, False),
        ("", {"LLAMA_ARG_N_GPU_LAYERS": "999"}, False),
        ("-ngl 99 -md d.gguf -ngld 99", {}, False),
        ("", {}, True),
        ("-ngl auto", {}, True),
        ("-ngl -1", {}, True),
        ("-ngl 20", {}, True),
        ("-ngl 99 -md d.gguf", {}, True),
        ("-ngl 99 -cmoed", {}, True),
        ("-ngl 99 -nkvo", {}, True),
        ("-ngl 99 --no-mmproj-offload", {}, True),
        ("-ngl 99", {"LLAMA_ARG_KV_OFFLOAD": "false"}, True),
        ("-ngl 99 --models-preset all.ini", {}, True),
        ("-ngl 99 -ot exps=CPU -ot blk.0=CUDA0", {}, True),
        ("-ngl 99 --cpu-moe", {}, True),
        ("-ngl 99 -ncmoe 12", {}, True),
        ("-ngl 99", {"LLAMA_ARG_OVERRIDE_TENSOR": "exps=CPU"}, True),
        ("-ngl 99", {"LLAMA_ARG_CPU_MOE": "1"}, True),
        ("-ngl 99", {"LLAMA_ARG_N_CPU_MOE": "4"}, True),
    ],
)
def test_work_on_the_cpu_beside_a_gpu_keeps_every_node(flags, env, offloads):
    got = plan(TWO_NODES.but(gpus=(1,)), f"llama-server -m m.gguf {flags}", env)
    assert (got["affinity"], got.memory) == (("0-31", "none") if offloads else ("16-31", "preferred:1"))


@pytest.mark.parametrize(
    ("shape", "flags", "gib", "copies"),
    [(TWO_NODES, "", 4, True), (TWO_NODES, "--mmap", 4, False), (TWO_NODES, "", 30, False), (LAPTOP, "", 4, False)],
)
def test_replicas_on_different_nodes_read_their_own_weights_if_those_fit(tmp_path, shape, flags, gib, copies):
    model = sparse_file(tmp_path / "m.gguf", gib)
    assert (UNMAP in plan(shape, f"--replica 1/4 llama-server -m {model} {flags}")["env"]) == copies


@pytest.mark.parametrize(
    ("line", "env", "is_router"),
    [
        ("llama-server --models-dir /models", {}, True),
        ("llama-server", {}, True),
        ("llama serve --spec-default", {}, True),
        ("--device cpu llama-server", {}, True),
        ("llama-server -m m.gguf", {"LLAMA_ARG_MODELS_DIR": "/models"}, True),
        ("llama-server -m m.gguf", {"LLAMA_ARG_MODELS_PRESET": "all.ini"}, True),
        ("llama-server", {"LLAMA_ARG_MODEL": "m.gguf"}, False),
        ("llama-server -hf a/b", {}, False),
        ("llama-server -dr gemma3", {}, False),
        ("llama-server --fim-qwen-1.5b-default", {}, False),
        ("llama-cli", {}, False),
    ],
)
def test_a_router_keeps_every_node(line, env, is_router):
    got = plan(TWO_NODES, line, env)
    assert (got["affinity"], got.memory) == (("0-31", "none") if is_router else ("0-15", "preferred:0"))


@pytest.mark.parametrize(
    ("script", "env"),
    [("/app/llama-server -m m.gguf \\\n  -t 6", {}), ("[ -t 1 ] && /app/llama-server -m m.gguf", {THREADS: "8"})],
)
def test_a_count_in_a_script_gets_no_variable_that_a_fork_would_prefer(tmp_path, script, env):
    (tmp_path / "start.sh").write_text(script)
    assert plan(SMT_VM, f"--engine llamacpp bash {tmp_path}/start.sh")["env"] == env


def test_a_script_may_override_the_layers_of_the_variable():
    got = plan(TWO_NODES.but(gpus=(1,)), "--engine llamacpp ./start.sh", {"LLAMA_ARG_N_GPU_LAYERS": "99"})
    assert (got["affinity"], got.memory) == ("0-31", "none")


def test_a_replica_of_a_router_gets_its_share_and_no_strict_policy():
    got = plan(TWO_NODES, "--replica 1/2 llama-server --models-dir /models")
    assert (got["affinity"], got.memory) == ("16-31", "none")


def test_a_router_that_isolates_gets_the_threads_of_one_node():
    got = plan(TWO_NODES, "llama-server --models-dir /models --numa isolate")
    assert (got["affinity"], got["env"]) == ("0-15", {THREADS: "16"})
