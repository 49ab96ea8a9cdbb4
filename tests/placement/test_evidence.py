"""The launcher takes a core, a node or a decision only where a limit, a known engine or an option gives a reason."""

import struct

import pytest

from numalaunch.model.cpuset import CpuSet
from support.machines import GPU_HOST, LAPTOP, SUB_NUMA, TWO_NODES
from support.planning import plan

ONE_NODE = TWO_NODES.but(cpuset="16-23")
ACROSS_NODES = TWO_NODES.but(cpuset="13-31")
BURSTABLE = {"/proc/self/cgroup": "0::/kubepods/burstable/pod1/one"}
WRAPPED = {"/numalaunch/numalaunch": ""}
LLAMA = "llama-server -m m.gguf"


def codes(got):
    return [note["code"] for note in got["notes"]]


@pytest.mark.parametrize(
    "shape", [LAPTOP, TWO_NODES, GPU_HOST, TWO_NODES.but(memory_limit_gib=4), TWO_NODES.but(isolated="28-31")]
)
@pytest.mark.parametrize(
    "line", ["redis-server", "python3 app.py", "./start.sh", "--quiet --verbose --strict --hook never postgres"]
)
def test_an_unknown_program_with_no_limit_is_untouched(shape, line):
    got = plan(shape, line, {"OMP_NUM_THREADS": "99"})
    assert (got["env"], got["ranks"], got.memory, got["affinity"]) == ({}, [], "none", str(shape.online))
    assert codes(got) == ["untouched"]


@pytest.mark.parametrize(
    ("shape", "line", "env", "count"),
    [
        (TWO_NODES, "--engine generic ./app", {}, "32"),
        (TWO_NODES, "./app", {"NUMALAUNCH_ENGINE": "generic"}, "32"),
        (TWO_NODES, "--ranks 2 ./app", {}, "16"),
        (TWO_NODES.but(quota=4), "./app", {}, "4"),
        (TWO_NODES.but(quota=64), "./app", {}, "32"),
        (TWO_NODES.with_files({"/proc/self/status": "Cpus_allowed_list:\t0-2"}), "./app", {}, "3"),
        (ACROSS_NODES, "./app", {}, "19"),
        (ACROSS_NODES, "--ranks 2 ./app", {}, "9"),
        (ONE_NODE, "postgres", {}, "8"),
        (TWO_NODES, "--cpus 16-23 ./app", {}, "8"),
    ],
)
def test_a_limit_or_an_option_gives_it_counts_and_takes_nothing(shape, line, env, count):
    got = plan(shape, line, env)
    assert (got["env"]["OMP_NUM_THREADS"], got["affinity"], got.memory) == (count, got["allowed"], "none")


@pytest.mark.parametrize(
    ("shape", "line", "memory"),
    [
        (ONE_NODE, "--mem-policy bind ./app", "bind:1"),
        (ONE_NODE, "--engine openmp ./app", "none"),
        (TWO_NODES, "--replica 1/2 ./app", "none"),
        (SUB_NUMA, "--replica 1/2 ollama serve", "none"),
        (TWO_NODES, "--mem-nodes 1 ./app", "preferred:1"),
        (ONE_NODE, "gunicorn -w 4 app:app", "preferred:1"),
        (TWO_NODES, "gunicorn -w 4 app:app", "none"),
        (ONE_NODE, "ollama serve", "preferred:1"),
        (ONE_NODE, "local-ai run", "preferred:1"),
        (ONE_NODE, "ray start --head", "preferred:1"),
        (ONE_NODE, "--engine spyre vllm serve m", "preferred:1"),
        (ONE_NODE, "whisper-server", "preferred:1"),
        (ONE_NODE, "llama-server -hf org/model", "preferred:1"),
        (ONE_NODE, "vllm serve m", "bind:1"),
        (ONE_NODE, "sglang serve m --device cpu", "bind:1"),
    ],
)
def test_a_policy_is_strict_only_on_request_or_for_an_engine_that_binds_itself(shape, line, memory):
    assert plan(shape, line).memory == memory


@pytest.mark.parametrize(
    "line", ["gunicorn -w 1 a:b", "gunicorn -w 2 a:b", "gunicorn -w 5 a:b", "ollama serve", "ovms"]
)
def test_a_pool_or_a_count_only_server_loses_no_cpu_of_its_cpuset(line):
    got = plan(ACROSS_NODES, line)
    assert (got["affinity"], str(CpuSet.parse(got.each("cpus").replace("|", ",")))) == ("13-31", "13-31")


def write_model(path, **sizes):
    """A header of 32 layers with 8 cached heads of 128 numbers, which is 256 KiB for each token at most."""

    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    sizes = {"block_count": 32, "context_length": 4096, "embedding_length": 4096} | sizes
    sizes |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    fields = [text("general.tags") + struct.pack("<IIQ", 9, 8, 2) + text("one") + text("two")]
    fields += [text(f"llama.{name}") + struct.pack("<II", 4, size) for name, size in sizes.items()]
    path.write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 0, len(fields)) + b"".join(fields))
    return path


@pytest.mark.parametrize(
    ("sizes", "flags", "memory"),
    [
        ({}, "", "bind:1"),
        ({}, "-c 100000", "bind:1"),
        ({}, "-c 131072", "preferred:1"),
        ({"context_length": 131072}, "", "preferred:1"),
        ({"context_length": 131072}, "--ctx-size 8192", "bind:1"),
        ({}, "-np 32", "preferred:1"),
        ({}, "--cache-ram 40000", "preferred:1"),
        ({}, "--cache-ram -1", "preferred:1"),
        ({}, "-md draft.gguf", "preferred:1"),
        ({}, "--mmproj eyes.gguf", "preferred:1"),
        ({"ssm.state_size": 16}, "", "preferred:1"),
    ],
)
def test_llama_is_bound_only_if_its_weights_and_caches_are_known_to_fit(tmp_path, sizes, flags, memory):
    model = write_model(tmp_path / "m.gguf", **sizes)
    assert plan(ONE_NODE, f"llama-server -m {model} {flags}").memory == memory


def test_a_damaged_model_is_of_unknown_size(tmp_path):
    whole = write_model(tmp_path / "m.gguf").read_bytes()
    endless_text = whole[:24] + b"\xff" * 8
    for data in (b"", b"no model", whole[:-3], whole[:60], endless_text):
        (tmp_path / "m.gguf").write_bytes(data)
        assert plan(ONE_NODE, f"llama-server -m {tmp_path}/m.gguf").memory == "preferred:1"


@pytest.mark.parametrize("files", [BURSTABLE, WRAPPED])
@pytest.mark.parametrize(
    ("line", "affinity", "memory"),
    [
        (LLAMA, "0-31", "none"),
        ("python3 -m llama_cpp.server", "0-31", "none"),
        (f"--pin always {LLAMA}", "0-15", "preferred:0"),
        (f"--cpus 16-31 {LLAMA}", "16-31", "preferred:1"),
        (f"--replica 1/2 {LLAMA}", "16-31", "preferred:1"),
        ("vllm serve m", "0-15", "bind:0"),
    ],
)
def test_among_neighbours_llama_keeps_its_mask(files, line, affinity, memory):
    got = plan(TWO_NODES.with_files(files), line)
    assert (got["affinity"], got.memory) == (affinity, memory)


def test_a_wrapped_container_with_a_cpuset_has_no_neighbours_but_a_shared_pod_has():
    assert plan(ACROSS_NODES.with_files(WRAPPED), LLAMA)["affinity"] == "16-31"
    assert plan(ACROSS_NODES.with_files(BURSTABLE), LLAMA)["affinity"] == "13-31"


def test_a_pool_in_a_pod_without_a_limit_is_still_divided():
    assert plan(TWO_NODES.with_files(BURSTABLE), "gunicorn -w 2 a:b").each("cpus") == "0-15|16-31"


@pytest.mark.parametrize("command", [LLAMA, "llama-server", "whisper-server", "python3 -m llama_cpp.server"])
def test_pin_always_narrows_the_mask_as_its_note_says(command):
    got = plan(LAPTOP.but(quota=2), f"--pin always {command}")
    assert got["affinity"] == "0-1"
    assert "only that many cores are pinned" in got.note("shared-cpus")


def test_no_pin_is_claimed_for_a_server_that_keeps_its_mask():
    got = plan(LAPTOP.but(quota=2).on("other"), "--pin always sglang serve m --device cpu")
    assert got["affinity"] == "0-7"
    assert "keeps its mask" in got.note("shared-cpus")


@pytest.mark.parametrize(
    "line",
    [
        "docker run --rm image",
        "--cpus 0 sudo -E docker run image vllm serve m",
        "--engine vllm /usr/bin/podman run image vllm serve m",
        "sh -c 'docker compose up'",
        "--cpus 0 numactl -N 0 docker run image",
        "--cpus 0 sh -c 'set -e; docker pull image; exec docker run image vllm serve m'",
    ],
)
def test_before_a_container_client_nothing_is_placed(line):
    got = plan(ONE_NODE if "--cpus" not in line else LAPTOP, line)
    assert (got["ranks"], got["env"], got.warnings) == ([], {}, ["container-client"])


@pytest.mark.parametrize(
    ("text", "is_placed"), [("docker run \\\n  image\n# done\n", False), ("docker run -d db\nexec ./solver\n", True)]
)
def test_a_script_is_a_container_client_only_if_it_ends_in_one(tmp_path, text, is_placed):
    script = tmp_path / "start.sh"
    script.write_text(f"#!/bin/sh\n{text}")
    script.chmod(0o755)
    assert bool(plan(LAPTOP, f"--cpus 0 {script}")["ranks"]) == is_placed


def test_a_client_in_a_wrapped_container_is_only_a_bystander():
    assert plan(LAPTOP.with_files(WRAPPED), "docker run image")["notes"] == []


def test_a_replica_says_that_it_divides_the_quota():
    got = plan(LAPTOP.but(quota=4), f"--replica 0/2 {LLAMA}")
    assert got.each("threads") == "2"
    assert "--num-cpus 8" in got.note("quota-divided")
    followed = plan(LAPTOP.but(quota=4), f"--replica 0/2 --num-cpus 8 {LLAMA}")
    assert (followed.each("threads"), "quota-divided" in codes(followed)) == ("4", False)
    assert "quota-divided" not in codes(plan(LAPTOP, f"--replica 0/2 {LLAMA}"))
