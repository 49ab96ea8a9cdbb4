"""vLLM's flag grammar, and what each release is given."""

import json

import pytest

from support.machines import GPU_HOST, LAPTOP, SMT_VM, TWO_NODES, Shape
from support.planning import installed, plan, refusal

BIND, NODES = "VLLM_CPU_OMP_THREADS_BIND", "CPU_VISIBLE_MEMORY_NODES"
RESERVED = "VLLM_CPU_NUM_OF_RESERVED_CPU"
SEPARATE = "VLLM_ENABLE_V1_MULTIPROCESSING"


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("-tp 2", 2),
        ("-tp=2", 2),
        ("--tensor_parallel_size=2", 2),
        ("--tensor 2", 2),
        ("--tp 2", 1),
        ("-tp2", 1),
        ("-tp 4 --tensor-parallel-size 2", 2),
        ("-tp 2 -pp 2 -pcp 2 -dcp 2", 8),
        ("-dp 2 -tp 2", 4),
        ("-dp 8 -dpl 2 -dpr 2", 2),
        ("-dp 8 --data-parallel-rank 3 -tp 2", 2),
        ("-dp 8 -dpe", 1),
        ("-tp 4 --nnodes 2", 2),
        ("-tp 4 -n2 -r1", 2),
        ("-dp 4 -tp 2 --nnodes 2", 4),
        ("-dp 2 -tp 4 --nnodes 4", 2),
        ("-dp 4 -dpl 0", 0),
        ("--future-flag 7 --tensor-foo 3 --tokenizer t", 1),
        ("--config=absent.yaml", 1),
    ],
)
def test_rank_count(flags, ranks):
    got = plan(TWO_NODES, f"vllm serve m {flags}")
    assert len(got["ranks"]) == ranks
    assert got["command"] == ["vllm", "serve", "m", *flags.split()]


@pytest.mark.parametrize(("flags", "ranks"), [("", 6), ("-tp 1", 3)])
def test_flags_beat_the_config_file(tmp_path, flags, ranks):
    config = tmp_path / "serve.yaml"
    config.write_bytes(b"\xef\xbb\xbftensor_parallel_size: '2'\r\ndata-parallel-size: 3\r\nlora-modules: [a, b]\r\n")
    assert len(plan(TWO_NODES, f"vllm serve m {flags} --config {config}")["ranks"]) == ranks


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-tp two", "'two' from -tp"),
        ("-tp 0", "'0' from -tp"),
        ("--config no.yaml", "no.yaml"),
        ("-tp 999 -dp 999", "'999' from -dp"),
    ],
)
def test_flags_that_vllm_would_reject(flags, words):
    assert words in refusal(LAPTOP, f"vllm serve m {flags}")


def test_inherited_openmp_settings_are_removed():
    env = {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "64", "LD_PRELOAD": "libiomp5.so", "HF_TOKEN": "x"}
    assert plan(LAPTOP, env=env)["env"] == {BIND: "0-6", NODES: "0", "OMP_PROC_BIND": None, "OMP_NUM_THREADS": None}


def test_nobind_keeps_the_users_own_openmp_binding():
    got = plan(LAPTOP, env={BIND: "NoBind", "OMP_PLACES": "cores", "OMP_NUM_THREADS": "3"})
    assert (got["env"], got.each("threads")) == ({BIND: "nobind", "OMP_NUM_THREADS": "3"}, "3")


def test_groups_repeat_for_each_host():
    env = plan(TWO_NODES, "vllm serve m -tp 4 --nnodes 2 --node-rank 1")["env"]
    assert (env[BIND], env[NODES]) == ("0-14|16-30|0-14|16-30", "0,1,0,1")


@pytest.mark.parametrize(("host", "bind"), [(0, "0-30|0-30"), (1, "0-30"), (3, "0-30")])
def test_a_follower_of_a_data_parallel_engine_gets_exactly_its_own_groups(host, bind):
    line = f"vllm serve m -tp 2 -dp 2 --nnodes 4 --node-rank {host} --headless"
    assert plan(Shape({0: "0-31"}), line)["env"][BIND] == bind


@pytest.mark.parametrize(
    ("flags", "env", "bind", "nodes"),
    [
        ("--device-ids 1", {}, "16-30", "1,1"),
        ("--device-ids 0", {NODES: "1,0"}, "16-30", "1"),
        ("-tp 2 --device-ids 2,0", {NODES: "0,1,1"}, "0-14|16-30", "1,0,0"),
    ],
)
def test_on_cpu_device_ids_index_the_memory_nodes(flags, env, bind, nodes):
    assert plan(TWO_NODES, f"vllm serve m {flags}", env)["env"] == {BIND: bind, NODES: nodes}


@pytest.mark.parametrize("shape", [TWO_NODES, GPU_HOST])
def test_the_render_server_has_no_worker_to_place(shape):
    got = plan(shape, "vllm launch render m -tp 2")
    assert (got["ranks"], got["env"], got["affinity"], got.warnings) == ([], {}, "0-31", [])


@pytest.mark.parametrize(
    ("shape", "line", "env", "threads"),
    [
        (LAPTOP.but(quota=1), "vllm serve m", {}, "1"),
        (LAPTOP.but(quota=6), "vllm serve m", {}, "5"),
        (LAPTOP.but(cpuset="2-3"), "vllm serve m", {}, "2"),
        (SMT_VM.but(cpuset="4-7"), "vllm serve m", {}, "2"),
        (LAPTOP, "--replica 1/4 vllm serve m", {}, "2"),
        (LAPTOP, "vllm serve m", {SEPARATE: "0"}, "7"),
    ],
)
def test_a_sole_worker_stays_in_process_under_a_quota_and_on_two_cores(shape, line, env, threads):
    got = plan(shape, line, env)
    assert ((env | got["env"])[SEPARATE], got["env"]["OMP_NUM_THREADS"], got.each("threads")) == ("0", threads, threads)
    assert (got["enforced_by"], got.warnings) == ("mask" if got["pinned"] else "none", [])


@pytest.mark.parametrize(
    ("shape", "line", "env", "threads"),
    [
        (LAPTOP.but(cpuset="2-4"), "vllm serve m", {}, "2"),
        (LAPTOP.but(cpuset="2"), "vllm serve m", {}, "1"),
        (LAPTOP.but(cpuset="2-3"), "--reserve 1 vllm serve m", {}, "1"),
        (LAPTOP.but(cpuset="2-3"), "vllm serve m", {SEPARATE: "1"}, "1"),
        (LAPTOP.but(cpuset="2-3"), "vllm serve m", {BIND: "2-3"}, "2"),
        (LAPTOP.but(cpuset="2-3", isolated="2-3"), "vllm serve m", {}, "1"),
        (LAPTOP.but(cpuset="0-3"), "vllm serve m -tp 2", {}, "1|1"),
        (LAPTOP.but(quota=2), "--pin always vllm serve m", {}, "1"),
        (LAPTOP.but(quota=1), "vllm serve m --distributed-executor-backend mp", {}, "1"),
        (LAPTOP.but(quota=1), "vllm serve m -tp 2 --nnodes 2", {}, "1"),
        (LAPTOP.but(quota=1), "vllm bench latency", {}, "1"),
    ],
)
def test_elsewhere_the_worker_keeps_its_process_and_its_reserve(shape, line, env, threads):
    got = plan(shape, line, env)
    assert (SEPARATE in got["env"], got.each("threads")) == (False, threads)


@pytest.mark.parametrize(("releases", "threads"), [([], "1"), (["vllm-0.21.0+cpu"], "1"), (["vllm-0.30.0+cpu"], "2")])
def test_only_a_release_that_is_known_to_allow_it_stays_in_process(tmp_path, releases, threads):
    reader, env = installed(LAPTOP.but(cpuset="2-3"), tmp_path, *releases)
    got = plan(None, "vllm serve m", env, reader)
    assert (got.each("threads"), SEPARATE in got["env"]) == (threads, threads == "2")


def test_the_users_memory_nodes_choose_the_cpus():
    assert plan(TWO_NODES, env={NODES: "1"})["env"] == {BIND: "16-30", NODES: "1"}


def test_memory_nodes_that_miss_the_cpuset_are_replaced():
    assert plan(TWO_NODES.but(cpuset="14-27"), env={NODES: "0"})["env"] == {BIND: "16-26", NODES: "1"}


@pytest.mark.parametrize(
    "text", ["x: !!bool abc", "x: !!timestamp abc", "x: 2026-13-01", "nnodes: 0x" + "f" * 5000], ids=len
)
def test_a_config_that_yaml_cannot_build_is_refused(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert "c.yaml from --config is not valid YAML" in refusal(LAPTOP, f"vllm serve m --config {tmp_path}/c.yaml")


def test_a_connector_reserves_a_second_core():
    assert plan(LAPTOP, "vllm serve m --kv-transfer-config.kv_connector Nixl").each("reserved") == "6-7"


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        ("--distributed-executor-backend ray", {}),
        ("--distributed_executor_backend=external_launcher", {}),
        ("-dpm", {}),
        ("-dp 2", {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}),
    ],
)
def test_no_binding_is_claimed_where_vllm_bypasses_it(flags, env):
    got = plan(LAPTOP, f"vllm serve m {flags}", env)
    assert (got.warnings, got["enforced_by"]) == (["binding-bypassed"], "mask")


@pytest.mark.parametrize(
    ("version", "bind", "pinned"),
    [
        ("0.10.2+cpu", "all|all", False),
        ("0.11.0+cpu", "all|all", False),
        ("0.11.2+cpu", "nobind", False),
        ("0.20.1rc1.dev5+gabc.cpu", "0-2|4-6", True),
        ("0.21.0+cpu", "nobind", False),
        ("0.1.dev1+gabc.cpu", "nobind", False),
    ],
)
def test_not_pinning_suits_the_release(tmp_path, version, bind, pinned):
    reader, env = installed(TWO_NODES.but(cpuset="0-15", quota=8), tmp_path, f"vllm-{version}")
    got = plan(None, "vllm serve m -tp 2", env, reader)
    assert (got["env"][BIND], got["pinned"], "cannot-unpin" in got.warnings) == (bind, pinned, pinned)


@pytest.mark.parametrize(("version", "reserved"), [("0.19.1", "13-15|29-31"), ("0.20.0", "14-15|30-31")])
def test_the_reserve_variable_is_a_total_from_0_20(tmp_path, version, reserved):
    reader, env = installed(TWO_NODES, tmp_path, f"vllm-{version}+cpu")
    got = plan(None, "vllm serve m -tp 2", env | {"VLLM_CPU_NUM_OF_RESERVED_CPU": "3"}, reader)
    assert got.each("reserved") == reserved


@pytest.mark.parametrize(
    "command", ["vllm serve m", "python3 -m vllm.entrypoints.openai.api_server", "env vllm serve m"]
)
def test_a_cpu_build_on_a_gpu_host_is_planned_as_cpu(tmp_path, command):
    reader, env = installed(GPU_HOST, tmp_path, "vllm-0.30.0+cpu")
    assert plan(None, command, env, reader)["env"][BIND] == "0-14"


def test_a_build_for_an_unknown_accelerator_is_left_alone(tmp_path):
    reader, env = installed(TWO_NODES, tmp_path, "vllm-0.30.0+xpu")
    got = plan(None, "vllm serve m", env, reader)
    assert (got["env"], got["affinity"], got.memory, got.warnings) == ({}, "0-31", "none", ["device-node-unknown"])


@pytest.mark.parametrize(
    ("shape", "options", "env", "threads", "is_lowered"),
    [
        (TWO_NODES.but(quota=4), "", {}, 3, True),
        (TWO_NODES.but(quota=4), "--pin always", {}, 3, True),
        (TWO_NODES.but(cpuset="0-3"), "", {}, 3, True),
        (TWO_NODES.but(cpuset="0-3,16-19"), "", {}, 3, True),
        (TWO_NODES.but(cpuset="0-1"), "", {SEPARATE: "1"}, 1, True),
        (TWO_NODES.but(cpuset="0"), "", {}, 1, True),
        (TWO_NODES, "", {BIND: "0-3"}, 3, True),
        (LAPTOP, "", {}, 5, True),
        (LAPTOP, "--store-cores 4", {}, 3, True),
        (TWO_NODES, "", {}, 12, False),
        (LAPTOP, "--reserve 6", {}, 2, False),
        (TWO_NODES.but(quota=4), "--reserve 3", {}, 1, False),
    ],
)
def test_only_an_inherited_reserve_shrinks_to_fit_the_share(shape, options, env, threads, is_lowered):
    got = plan(shape, f"{options} -- vllm serve m", {RESERVED: "4", **env})
    said = [note["code"] for note in got["notes"]].count("reserve-lowered")
    assert (got["ranks"][0]["threads"], said) == (threads, is_lowered)


@pytest.mark.parametrize(("reserve", "threads"), [("1", 1), ("4", 2)])
def test_two_cores_both_compute_unless_the_inherited_reserve_fits_them(tmp_path, reserve, threads):
    reader, env = installed(LAPTOP.but(cpuset="0-1"), tmp_path, "vllm-0.30.0+cpu")
    assert plan(None, "vllm serve m", env | {RESERVED: reserve}, reader)["ranks"][0]["threads"] == threads


@pytest.mark.parametrize(
    "extra",
    [
        "hunter2",
        {"token": "hunter2"},
        {"ucm_connectors": [{"ucm_connector_config": "hunter2"}]},
        {"UCM_CONFIG_FILE": {"token": "hunter2"}},
    ],
)
def test_no_note_quotes_the_stores_config(extra):
    config = json.dumps({"kv_connector_extra_config": extra})
    got = plan(LAPTOP, f"--store-cores 1 vllm serve m --kv-transfer-config '{config}'")
    assert "hunter2" not in got.note("store-cores-not-bound")


@pytest.mark.parametrize(
    ("shape", "flags", "warns"),
    [
        (LAPTOP, """--kv-transfer-config '{"kv_connector":"UCMConnector"}'""", True),
        (LAPTOP, "--kv-transfer-config.kv_connector UCMConnector", True),
        (LAPTOP, """--kv-transfer-config '{"kv_connector":"NixlConnector"}'""", False),
        (GPU_HOST, """--kv-transfer-config '{"kv_connector":"UCMConnector"}'""", False),
    ],
)
def test_ucms_connector_needs_an_accelerator(shape, flags, warns):
    assert ("connector-needs-accelerator" in plan(shape, f"vllm serve m {flags}").warnings) == warns
