"""Ranks and replicas that share a node or a limit each get their part of its memory."""

import json

import pytest

from numalaunch.resolve.resolution import resolve
from numalaunch.resolve.subject import read_subject
from support.machines import CGROUP, LAPTOP, NODE, TWO_NODES, Shape
from support.planning import installed, plan, sparse_file

VLLM, CACHE = "vllm serve m", "VLLM_CPU_KVCACHE_SPACE"
SGLANG = "sglang serve m --device cpu"
THROTTLED_AT_8_GIB = LAPTOP.with_files({f"{CGROUP}/memory.high": 8 << 30})
IN_A_SLICE = LAPTOP.with_files({"/proc/self/cgroup": "0::/unit", f"{CGROUP}/unit/memory.max": 16 << 30})


def with_free(gib):
    return LAPTOP.with_files({f"{NODE}/node0/meminfo": f"MemTotal: {64 << 20} kB\nMemFree: {gib << 20} kB"})


# Each node has 64 GiB, of which 48 are free.
@pytest.mark.parametrize(
    ("shape", "line", "gib"),
    [
        (LAPTOP, VLLM, None),
        (TWO_NODES, f"{VLLM} -tp 2", None),
        (LAPTOP.but(memory_limit_gib=16), VLLM, None),
        (LAPTOP, f"{VLLM} -tp 2", "12"),
        (TWO_NODES, f"--replica 1/4 {VLLM}", "16"),
        (with_free(36), f"--replica 1/2 {VLLM}", "16"),  # the other replica may have started
        (with_free(40), f"--replica 1/2 {VLLM}", "15"),  # it cannot have
        (TWO_NODES.but(memory_limit_gib=32), f"{VLLM} -tp 2", "8"),
        (TWO_NODES.but(memory_limit_gib=32), f"--replica 0/2 {VLLM}", "8"),
        (TWO_NODES.but(memory_limit_gib=100), f"{VLLM} -tp 2", "24"),
        (TWO_NODES.but(quota=8), f"{VLLM} -tp 2", "12"),
        (TWO_NODES.but(quota=8), f"{VLLM} -dp 2", None),
        (TWO_NODES.but(quota=8), f"{VLLM} -dp 3", "12"),
        (THROTTLED_AT_8_GIB, VLLM, "4"),
        (IN_A_SLICE, VLLM, "8"),
        (LAPTOP, f"{VLLM} -tp 2 --gpu-memory-utilization 0.4", None),
        (LAPTOP, f"{VLLM} -tp 2 --kv-cache-memory-bytes 2G", None),
    ],
)
def test_the_cache_is_sized_only_where_vllms_own_choice_would_not_fit(shape, line, gib):
    got = plan(shape, line)
    assert (got["env"].get(CACHE), got.warnings) == (gib, [])
    assert not gib or f"{CACHE}={gib}" in got.note("cache-size")


@pytest.mark.parametrize(("version", "gib"), [("0.11.0", None), ("0.19.1", "8"), ("0.21.0", "8"), ("0.30.0", None)])
def test_older_releases_do_not_see_the_limit(tmp_path, version, gib):
    reader, env = installed(LAPTOP.but(memory_limit_gib=16), tmp_path, f"vllm-{version}+cpu")
    assert plan(None, VLLM, env, reader)["env"].get(CACHE) == gib


def test_a_size_above_memory_high_is_kept_with_a_warning():
    got = plan(THROTTLED_AT_8_GIB, VLLM, {CACHE: "40"})
    assert (CACHE in got["env"], "8 GiB limit" in got.note("memory-does-not-fit")) == (False, True)


def cached(hub, gib):
    repository = hub / "models--org--m"
    sparse_file(repository / "snapshots/aaa/model.safetensors", 1)
    (repository / "snapshots/bbb").mkdir()
    (repository / "snapshots/bbb/model.safetensors").symlink_to(sparse_file(repository / "blobs/1", gib))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("bbb")


@pytest.mark.parametrize(
    ("name", "hub"),
    [
        ("HOME", ".cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HF_HOME", "hub"),
        ("HF_HUB_CACHE", ""),
    ],
)
def test_weights_in_the_hugging_face_cache_count(tmp_path, name, hub):
    cached(tmp_path / hub, 20)
    env = {name: str(tmp_path)}
    assert plan(LAPTOP, "vllm serve org/m -tp 2", env)["env"][CACHE] == "8"
    assert plan(LAPTOP, "vllm serve org/m -tp 2 --revision aaa", env)["env"][CACHE] == "17"
    assert plan(LAPTOP, "vllm serve org/m -dp 2 --dtype float32", env).warnings == ["memory-does-not-fit"]


@pytest.mark.parametrize(("model", "warnings"), [("org/m", []), ("org/m:q8_0", ["memory-does-not-fit"])])
def test_llamas_download_is_found_by_its_quantisation(tmp_path, model, warnings):
    for name, gib in (("m-Q4_K_M", 30), ("Q8_0/m-00001-of-00002", 30), ("Q8_0/m-00002-of-00002", 30)):
        sparse_file(tmp_path / f"models--org--m/snapshots/a/{name}.gguf", gib)
    assert plan(LAPTOP, f"llama-server -hf {model}", {"LLAMA_CACHE": str(tmp_path)}).warnings == warnings


def test_weights_are_found_through_a_containers_mounts(tmp_path):
    sparse_file(tmp_path / "m/model.safetensors", 2)
    mounts = {"/models/": str(tmp_path), "/models/m2": "/absent", "/": "/absent"}
    subject = read_subject({}, ["vllm", "serve", "/models/m"], {}, live=False, mounts=mounts)
    assert resolve(subject, LAPTOP.reader()).job.workload.memory.weight_bytes == 2 << 30


@pytest.mark.parametrize(
    ("shape", "line", "affinity", "added", "warnings"),
    [
        (TWO_NODES, SGLANG, "0-31", [], ["idle-cores"]),
        (TWO_NODES, f"{SGLANG} --tp 4", "0-31", ["--mem-fraction-static", "0.45"], []),
        (TWO_NODES, f"--replica 1/2 {SGLANG}", "16-31", ["--mem-fraction-static", "0.45"], []),
        (TWO_NODES, f"--replica 1/2 {SGLANG} --max-total-tokens 9", "16-31", [], []),
        (TWO_NODES, f"--replica 1/2 {SGLANG} --mem-fraction-static 0.8", "16-31", [], ["memory-does-not-fit"]),
    ],
)
def test_sglangs_budget_fits_its_node(shape, line, affinity, added, warnings):
    got = plan(shape, line)
    typed = line[line.index("sglang") :].split()
    assert (got["affinity"], got["command"], got.warnings) == (affinity, typed + added, warnings)


def test_sglangs_positional_model_is_weighed(tmp_path):
    sparse_file(tmp_path / "model.safetensors", 60)
    assert plan(LAPTOP, f"sglang serve {tmp_path} --device cpu").warnings == ["memory-does-not-fit"]


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ({"num_attention_heads": 64}, "3 replicas of 2 ranks"),
        ({"num_attention_heads": 48}, "6 ranks or replicas"),
        ({"vision_config": {"num_attention_heads": 12}, "text_config": {"num_attention_heads": 7}}, "6 replicas ("),
        ({}, "6 ranks if the model's attention heads divide by 6"),
    ],
)
def test_advice_about_ranks_respects_the_heads(tmp_path, config, advice):
    (tmp_path / "config.json").write_text(json.dumps(config, indent=2))
    six_nodes = Shape({node: f"{4 * node}-{4 * node + 3}" for node in range(6)})
    assert advice in plan(six_nodes, f"vllm serve {tmp_path}").note("idle-cores")


@pytest.mark.parametrize(("replica", "crosses"), [("0/2", False), ("0/3", False), ("1/3", True)])
def test_a_replica_that_crosses_sockets_is_noted(replica, crosses):
    notes = plan(TWO_NODES, f"--replica {replica} {VLLM} -tp 2")["notes"]
    assert (("crosses-sockets", "info") in [(note["code"], note["level"]) for note in notes]) == crosses
