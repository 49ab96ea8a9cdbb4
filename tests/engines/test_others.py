"""What SGLang, Spyre, llama.cpp, OpenMP programs and other commands are given."""

import pytest

from support.machines import GPU_HOST, LAPTOP, SMT_VM, SUB_NUMA, TWO_NODES, Shape
from support.planning import installed, plan

SGLANG, SGLANG_BIND = "sglang serve --model-path m --device cpu", "SGLANG_CPU_OMP_THREADS_BIND"


@pytest.mark.parametrize(
    ("flags", "version", "bind"),
    [
        ("--tp 2", "1.0.1", "0-14|16-30"),
        ("--tensor-parallel-size 2 --dp 2", "1.0.1", "0-6|8-14|16-22|24-30"),
        ("--tp-size 2 --attn-dp-size 2", "1.0.1", "0-14|16-30"),
        ("--tp 2 --dp-size 2 --enable-dp-attention", "0.5.9", "0-14|16-30"),
        ("--tp 2 --pp-size 2 --nnodes 2", "1.0.1", "0-14|16-30"),
        ("--tp 4 --nnodes 2 --node-rank 1", "0.5.9", "0-14|16-30|0-14|16-30"),
        ("--tp 2 --dp 2", "0.5.9", "0-14|16-30"),
        ("--base-gpu-id 1", "1.0.1", "0-14|0-14"),
    ],
)
def test_sglang_groups(tmp_path, flags, version, bind):
    reader, env = installed(SUB_NUMA.on("arm"), tmp_path, f"sglang-{version}")
    assert plan(None, f"{SGLANG} {flags}", env, reader)["env"] == {SGLANG_BIND: bind}


@pytest.mark.parametrize("own", ["", "auto", "nobind", "all"])
def test_sglang_always_gets_a_list(own):
    got = plan(LAPTOP.but(quota=4), SGLANG, {SGLANG_BIND: own})
    assert (got["env"][SGLANG_BIND], got["pinned"], got.warnings) == ("0-2", True, ["cannot-unpin"])


@pytest.mark.parametrize(
    ("processor", "packages", "enforced_by", "cpus", "count"),
    [
        ("amx", ["sglang_cpu-1.0.1"], "engine", "0-6", None),
        ("amx", ["sglang-0.5.9", "sgl_kernel-0.3.21", "torch-2.9.0+cpu"], "engine", "0-6", None),
        ("arm", ["sglang-1.0.1"], "engine", "0-6", None),
        ("unknown", [], "engine", "0-6", "7"),
        ("other", ["sglang_cpu-1.0.1"], "mask", "0-7", "8"),
        ("amx", ["sglang-1.0.1", "sglang_kernel-0.4.10", "torch-2.13.0"], "mask", "0-7", "8"),
        ("amx", ["sglang-1.0.1", "torch-2.13.0+cpu"], "mask", "0-7", "8"),
    ],
)
def test_sglang_gets_a_count_where_it_may_ignore_its_list(tmp_path, processor, packages, enforced_by, cpus, count):
    reader, env = installed(LAPTOP.on(processor), tmp_path, *packages)
    got = plan(None, SGLANG, env, reader)
    assert (got["enforced_by"], got["env"][SGLANG_BIND], got.warnings) == (enforced_by, cpus, [])
    assert got["env"].get("OMP_NUM_THREADS") == count


@pytest.mark.parametrize(
    ("shape", "line", "env", "expected"),
    [
        (TWO_NODES, SGLANG, {}, ("0-31", "32", [])),
        (TWO_NODES, f"--replica 1/2 {SGLANG}", {}, ("16-31", "16", [])),
        (TWO_NODES, f"{SGLANG} --tp 2", {}, ("0-31", "16", ["binding-bypassed"])),
        (LAPTOP.but(quota=4), SGLANG, {}, ("0-7", "4", [])),
        (LAPTOP, SGLANG, {SGLANG_BIND: "2-4"}, ("2-4", "3", [])),
        (LAPTOP, SGLANG, {"OMP_NUM_THREADS": "2"}, ("0-7", "2", [])),
        (LAPTOP, SGLANG, {"MKL_NUM_THREADS": "3"}, ("0-7", "3", [])),
    ],
)
def test_without_amx_the_mask_and_the_count_hold_sglang(shape, line, env, expected):
    got = plan(shape.on("other"), line, env)
    assert (got["affinity"], got["env"]["OMP_NUM_THREADS"], got.warnings) == expected
    assert {str(rank["threads"]) for rank in got["ranks"]} == {expected[1]}
    assert all(got["env"][SGLANG_BIND].split("|"))


def test_sglang_computes_on_both_of_two_cores():
    assert plan(LAPTOP.but(cpuset="2-3").on("amx"), SGLANG)["env"] == {SGLANG_BIND: "2-3"}


@pytest.mark.parametrize(
    ("packages", "flags", "env", "is_on_cpu"),
    [
        ([], "--device xpu", {}, False),
        ([], "--device cuda:1", {"SGLANG_USE_CPU_ENGINE": "1"}, False),
        (["sglang-1.0.1"], "", {}, False),
        (["sglang-1.0.1"], "", {"SGLANG_USE_CPU_ENGINE": "true"}, False),
        (["sglang-1.0.1"], "", {"SGLANG_USE_CPU_ENGINE": "1"}, True),
        (["sglang-1.0.1"], "--device cpu:0", {}, True),
        (["sglang_cpu-1.0.1"], "", {}, True),
    ],
)
def test_sglang_is_planned_for_the_cpu_only_in_its_cpu_mode(tmp_path, packages, flags, env, is_on_cpu):
    reader, path = installed(TWO_NODES, tmp_path, *packages)
    got = plan(None, f"python3 -m sglang.launch_server --model-path m --tp-size 4 {flags}", env | path, reader)
    assert (SGLANG_BIND in got["env"], got["command_changed"]) == (is_on_cpu, is_on_cpu)
    assert got.warnings == ([] if is_on_cpu else ["device-node-unknown"])


@pytest.mark.parametrize("options", ["", "--device cpu"])
def test_an_sglang_that_may_have_an_unseen_gpu_keeps_its_memory(options):
    got = plan(TWO_NODES, f"{options} sglang serve m --tp 4")
    assert (SGLANG_BIND in got["env"], got["command_changed"]) == (True, False)


def test_sglang_warns_of_a_foreign_node_in_its_memory_range():
    shape = SUB_NUMA.but(sockets=((0, 2), (1, 3)))
    assert "should not use 1" in plan(shape, f"{SGLANG} --tp 2").note("remote-memory")


@pytest.mark.parametrize(
    ("arguments", "affinity"),
    [("m", "0-31"), ("m --port 1", "0-15"), ("m --numa-node 1", "0-31"), ("m --tp 2", "0-15")],
)
def test_sglang_keeps_the_gpus_that_a_recipe_may_use_and_the_nodes_that_it_is_given(arguments, affinity):
    assert plan(GPU_HOST, f"sglang serve {arguments}")["affinity"] == affinity


def test_sglang_on_gpus_loses_its_own_affinity_and_gets_no_list():
    got = plan(GPU_HOST, "sglang serve --model-path m --base-gpu-id 2", {"SGLANG_SET_CPU_AFFINITY": "1"})
    assert (got["env"], got["affinity"]) == ({"SGLANG_SET_CPU_AFFINITY": "0"}, "16-31")


@pytest.mark.parametrize(
    ("shape", "flags", "env", "count"),
    [
        (SMT_VM, "-tp 2", {}, "8"),
        (SMT_VM, "-tp 3", {}, "6"),
        (SMT_VM, "-tp 2 -dp 2", {}, "4"),
        (SMT_VM.but(quota=4), "-tp 2", {}, "4"),
        (SMT_VM, "-tp 2", {"SENDNN_INFERENCE_NUM_CPUS": "20"}, "20"),
        (SMT_VM, "", {"VLLM_SPYRE_NUM_CPUS": "0"}, "8"),
    ],
)
@pytest.mark.parametrize("plugin", ["vllm_spyre-1.10.0", "sendnn_inference-2.6.3"])
def test_spyre_is_recognised_and_given_a_count(tmp_path, plugin, shape, flags, env, count):
    reader, path = installed(shape, tmp_path, "vllm-0.30.0", plugin)
    got = plan(None, f"vllm serve m {flags}", env | path, reader)
    assert got["env"] == {f"{plugin.partition('-')[0].upper()}_NUM_CPUS": count}


@pytest.mark.parametrize(
    ("env", "threads", "count"),
    [
        ({"SENDNN_INFERENCE_UPDATE_THREAD_CONFIG": "0"}, "4|4", "4"),
        ({"SENDNN_INFERENCE_UPDATE_THREAD_CONFIG": "0", "OMP_NUM_THREADS": "64"}, "4|4", "4"),
        ({"SENDNN_INFERENCE_UPDATE_THREAD_CONFIG": "0", "OMP_NUM_THREADS": "2"}, "2|2", "2"),
        ({"VLLM_SPYRE_UPDATE_THREAD_CONFIG": "0", "OMP_NUM_THREADS": "2"}, "4|4", None),
    ],
)
def test_spyre_gets_each_workers_count_only_with_its_own_set_up_off(tmp_path, env, threads, count):
    reader, path = installed(LAPTOP, tmp_path, "vllm-0.30.0", "sendnn_inference-2.6.3")
    got = plan(None, "vllm serve m -tp 2", env | path, reader)
    assert got.each("threads") == threads
    assert got["env"].get("OMP_NUM_THREADS") == got["env"].get("DT_PARALLEL_THREADS") == count


@pytest.mark.parametrize(
    ("shape", "places"),
    [
        (SMT_VM, "{0}:8:2"),
        (LAPTOP.but(cpuset="0-2,5"), "{0}:3:1,{5}"),
        (Shape({0: "0-4095"}, smt=2), "{0}:2048:2"),
    ],
)
def test_openmp_places_are_intervals(shape, places):
    env = plan(shape, "--engine openmp ./solver", {"KMP_AFFINITY": "compact", "OMP_PLACES": "sockets"})["env"]
    assert (env["OMP_PLACES"], env["OMP_PROC_BIND"], env["KMP_AFFINITY"]) == (places, "close", None)


def test_openmp_under_a_quota_binds_no_thread():
    env = plan(LAPTOP.but(quota=2), "--engine openmp ./solver", {"OMP_PROC_BIND": "true"})["env"]
    assert (env["OMP_NUM_THREADS"], env["OMP_PROC_BIND"], "OMP_PLACES" in env) == ("2", None, False)


@pytest.mark.parametrize(
    ("env", "omp", "mkl"),
    [
        ({}, "8", "8"),
        ({"OMP_NUM_THREADS": "64", "MKL_NUM_THREADS": "3"}, "8", "3"),
        ({"OMP_NUM_THREADS": "2"}, "2", "2"),
        ({"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "6"}, "1", "6"),
        ({"OMP_NUM_THREADS": "4,2"}, "4,2", "4"),
        ({"OMP_NUM_THREADS": "many"}, "8", "8"),
    ],
)
def test_a_preset_count_is_kept_if_it_fits(env, omp, mkl):
    got = plan(LAPTOP, "--engine generic ./app", env)["env"]
    assert (got["OMP_NUM_THREADS"], got["MKL_NUM_THREADS"]) == (omp, mkl)


def test_a_plain_program_keeps_first_touch_over_all_nodes():
    got = plan(TWO_NODES, "--engine generic ./app")
    assert (got["affinity"], got.memory, got["enforced_by"]) == ("0-31", "none", "mask")


def test_sglangs_expert_pools_count_in_its_config_too(tmp_path):
    (tmp_path / "sglang.yaml").write_text("kt-cpuinfer: 64")
    got = plan(GPU_HOST, f"sglang serve m --tp 2 --config {tmp_path}/sglang.yaml")
    assert (got["affinity"], got.memory) == ("0-31", "none")


@pytest.mark.parametrize(
    ("flags", "is_bound"),
    [
        ("--cpu-offload-gb 0", True),
        ("--cpu-offload-gb 90", False),
        ("--offload-group-size 4", False),
        ("--kt-cpuinfer 8", False),
    ],
)
def test_sglang_is_not_bound_strictly_if_it_needs_other_nodes(flags, is_bound):
    got = plan(GPU_HOST, f"--store-cores 1 sglang serve m {flags}")
    assert ("--numa-node" in got["command"], got["memory"]["policy"] == "bind") == (is_bound, False)
