"""Placement rules over named machines, through the vLLM engine."""

import pytest

from support.machines import (
    CHIPLETS,
    CPU,
    HYBRID,
    LAPTOP,
    POWER,
    ROUND_ROBIN,
    SMT_VM,
    SUB_NUMA,
    TWO_NODES,
    TWO_SOCKETS_SMT,
    WITH_HBM,
    Shape,
)
from support.planning import plan, refusal

VLLM = "vllm serve m"
BIND = "VLLM_CPU_OMP_THREADS_BIND"
CACHE = "VLLM_CPU_KVCACHE_SPACE"
BIG_LITTLE = LAPTOP.with_files({f"{CPU}/cpu{cpu}/cpu_capacity": 1024 if cpu >= 6 else 400 for cpu in range(8)})

# name: machine, command line, computing CPUs, reserved CPUs, process mask, memory
PINNED = {
    "whole laptop": (LAPTOP, VLLM, "0-6", "7", "0-7", "none"),
    "pod on the second node": (TWO_NODES.but(cpuset="20-27"), VLLM, "20-26", "27", "20-27", "bind:1"),
    "pod mostly on one node": (TWO_NODES.but(cpuset="14-27"), VLLM, "16-26", "27", "16-27", "bind:1"),
    "a rank on each node": (TWO_NODES, f"{VLLM} -tp 2", "0-14|16-30", "15|31", "0-31", "bind:0-1"),
    "both ranks on the big side": (
        TWO_NODES.but(cpuset="14-31"), f"{VLLM} -tp 2", "16-22|24-30", "23|31", "16-31", "bind:1"),
    "three ranks on two nodes": (TWO_NODES, f"{VLLM} -tp 3", "0-6|8-14|16-22", "7|15|23", "0-31", "bind:0-1"),
    "one thread a core": (SMT_VM, VLLM, "0,2,4,6,8,10,12", "14-15", "0-15", "none"),
    "both siblings": (SMT_VM, f"--threads-per-core 2 {VLLM}", "0-13", "14-15", "0-15", "none"),
    "partial cores": (SMT_VM.but(cpuset="1-6"), VLLM, "1-2,4", "6", "1-6", "none"),
    "default reserve shrinks": (SMT_VM.but(cpuset="4-5"), VLLM, "4", "", "4-5", "none"),
    "distant siblings": (
        TWO_SOCKETS_SMT.but(cpuset="70-73,190-193"), VLLM, "70-72", "73,193", "70-73,190-193", "bind:1"),
    "four of eight threads": (POWER, f"{VLLM} -tp 2", "0-3,8-11|24-27,32-35", "16-23|40-47", "0-47", "bind:0,8"),
    "alternating numbers": (ROUND_ROBIN.but(cpuset="0-5"), f"{VLLM} -tp 2", "0,2|1,3", "4|5", "0-5", "bind:0-1"),
    "ranks follow L3": (CHIPLETS, f"--reserve 0 {VLLM} -tp 2", "0-3,8-11|4-7,12-15", "|", "0-15", "none"),
    "fast cores compute": (HYBRID, f"{VLLM} -tp 2", "0-1|2-3", "10|11", "0-11", "none"),
    "slow by capacity": (BIG_LITTLE, VLLM, "6-7", "5", "0-7", "none"),
    "too few fast cores": (HYBRID.but(cpuset="3-11"), VLLM, "3-10", "11", "3-11", "none"),
    "fast cores on request": (HYBRID.but(cpuset="3-11"), f"--core-type performance {VLLM}", "3", "11", "3-11", "none"),
    "all cores on request": (HYBRID, f"--core-type all {VLLM}", "0-10", "11", "0-11", "none"),
    "a socket": (SUB_NUMA, f"--span socket {VLLM}", "0-14", "15", "0-15", "interleave:0-1"),
    "nodes where they are as good": (
        SUB_NUMA, f"--span all {VLLM} -tp 4", "0-6|8-14|16-22|24-30", "7|15|23|31", "0-31", "bind:0-3"),
    "narrowed": (TWO_NODES, f"--cpus 18-40 {VLLM}", "18-30", "31", "18-31", "bind:1"),
    "narrowed to second siblings": (SMT_VM, f"--cpus 1-7:2 {VLLM}", "1,3,5", "7", "1,3,5,7", "none"),
    "replica": (TWO_SOCKETS_SMT, f"--replica 3/4 {VLLM}", "90-118", "119,239", "90-119,210-239", "bind:1"),
    "quota as large as the cpuset": (LAPTOP.but(quota=8), VLLM, "0-6", "7", "0-7", "none"),
    "pinned under a quota": (TWO_NODES.but(quota=4.5), f"--pin always {VLLM}", "0-2", "3", "0-15", "bind:0"),
    "hybrid under a quota": (HYBRID.but(quota=4), f"--pin always {VLLM}", "0-2", "11", "0-11", "none"),
    "the node in mems": (TWO_NODES.but(mems="1"), VLLM, "16-30", "31", "16-31", "bind:1"),
    "the node of --mem-nodes": (TWO_NODES, f"--mem-nodes 1 {VLLM}", "16-30", "31", "16-31", "bind:1"),
    "node outside mems": (SUB_NUMA.but(cpuset="0-3", mems="1-3"), VLLM, "0-2", "3", "0-3", "bind:1"),
    "node without memory": (SUB_NUMA.but(cpuset="0-3", gib={0: 0, 1: 0}), VLLM, "0-2", "3", "0-3", "bind:2-3"),
    "far CPUs' node before HBM": (WITH_HBM.but(cpuset="0-3", mems="1-2"), VLLM, "0-2", "3", "0-3", "bind:1"),
    "HBM as the last resort": (WITH_HBM.but(cpuset="0-3", mems="2-3"), VLLM, "0-2", "3", "0-3", "bind:2"),
    "HBM on request": (WITH_HBM.but(cpuset="8-11"), f"--mem-nodes 3 {VLLM}", "8-10", "11", "8-11", "bind:3"),
    "policy on request": (LAPTOP, f"--mem-policy interleave {VLLM}", "0-6", "7", "0-7", "interleave:0"),
}  # fmt: skip


@pytest.mark.parametrize("name", PINNED)
def test_pinned(name):
    shape, line, *expected = PINNED[name]
    got = plan(shape, line)
    assert [got.each("cpus"), got.each("reserved"), got["affinity"], got.memory] == expected
    assert got["pinned"]
    assert got["env"][BIND] == got.each("cpus")


@pytest.mark.parametrize(
    ("shape", "line", "threads"),
    [
        (TWO_NODES.but(quota=6.9), VLLM, "5"),
        (TWO_NODES.but(quota=8), f"{VLLM} -tp 2", "3|3"),
        (TWO_NODES.but(quota=0.25), VLLM, "1"),
        (SMT_VM.but(quota=12), VLLM, "7"),
        (TWO_NODES, f"--num-cpus 12 --replica 1/2 {VLLM}", "5"),
        (TWO_NODES, f"--pin never {VLLM}", "31"),
        (LAPTOP, f"--pin never {VLLM} -tp 9", "|".join("1" * 9)),
    ],
)
def test_shared_cpus_get_counts_and_no_binding(shape, line, threads):
    got = plan(shape, line)
    assert (got["pinned"], got.each("threads"), got.memory) == (False, threads, "none")
    assert got["affinity"] == got["allowed"]
    assert (got["env"][BIND], got["env"]["OMP_NUM_THREADS"]) == ("nobind", threads.partition("|")[0])


@pytest.mark.parametrize(
    ("own", "options", "cpus", "reserved", "memory"),
    [
        ("70-79", "", "70-79", "", "bind:1"),
        ("70-79", "--reserve 2", "70-77", "78-79,198-199", "bind:1"),
        ("0-3,120-123", "--reserve 1", "0-2,120-122", "3,123", "bind:0"),
        ("'0 - 3 ,'\r", "", "0-3", "", "bind:0"),
    ],
)
def test_own_list_is_kept_even_under_a_quota(own, options, cpus, reserved, memory):
    got = plan(TWO_SOCKETS_SMT.but(quota=16), f"{options} {VLLM}", {BIND: own})
    assert (got["env"][BIND], got.each("reserved"), got.memory) == (cpus, reserved, memory)


@pytest.mark.parametrize(
    ("line", "env", "words"),
    [
        (VLLM, {BIND: "0-3"}, [BIND, "0-3", "8-15"]),
        (f"{VLLM} -tp 2", {BIND: "8-15"}, [BIND, "1 group", "2 ranks"]),
        (f"{VLLM} -tp 2", {BIND: "8-11|11-15"}, [BIND, "CPUs 11 to two ranks"]),
        (f"{VLLM} -tp 2", {BIND: "8-11||12-15"}, [BIND, "at least one id"]),
        (f"{VLLM} -tp 9", {}, ["9 ranks", "8 computing cores"]),
        (f"--replica 0/9 {VLLM}", {}, ["9 replicas", "8 computing cores"]),
        (f"--replica 0/60000 --pin never {VLLM} -tp 2", {}, ["'0/60000' from --replica"]),
        (f"--reserve 8 {VLLM}", {}, ["'8' from --reserve", "8 cores"]),
        (f"--store-cores 8 {VLLM}", {}, ["'8' from --store-cores"]),
        (f"--cpus 0-3 {VLLM}", {}, ["'0-3' from --cpus", "8-15"]),
        (f"--mem-nodes 5 {VLLM}", {}, ["'5' from --mem-nodes", "0-1"]),
        (f"--strict {VLLM}", {CACHE: "60"}, ["--strict", "60 GiB", "48 GiB"]),
    ],
)
def test_refusals_name_the_value_and_its_source(line, env, words):
    message = refusal(TWO_NODES.but(cpuset="8-15"), line, env)
    assert [word for word in words if word not in message] == []


@pytest.mark.parametrize(
    ("shape", "line", "env", "warnings"),
    [
        (TWO_NODES, VLLM, {}, ["idle-cores"]),
        (TWO_NODES.but(cpuset="12-27"), VLLM, {}, []),
        (TWO_NODES.but(cpuset="0-7", mems="1"), VLLM, {}, ["remote-memory"]),
        (TWO_NODES, f"--span all {VLLM}", {}, ["remote-memory"]),
        (TWO_NODES, f"{VLLM} -tp 2", {CACHE: "48"}, []),
        (TWO_NODES, f"{VLLM} -tp 2", {CACHE: "49"}, ["memory-does-not-fit"] * 2),
        (TWO_NODES.but(quota=8), f"{VLLM} -tp 2", {CACHE: "30"}, ["memory-does-not-fit"]),
        (LAPTOP, f"--reserve 1 {VLLM}", {"VLLM_CPU_NUM_OF_RESERVED_CPU": "two"}, []),
        (LAPTOP, f"{VLLM} --kv-cache-memory-bytes 49G", {}, ["memory-does-not-fit"]),
        (LAPTOP, f"--replica 0/2 {VLLM}", {CACHE: "30"}, []),
        (LAPTOP, f"--replica 0/2 {VLLM}", {CACHE: "40"}, ["memory-does-not-fit"]),
        (LAPTOP.but(memory_limit_gib=8), f"{VLLM} -tp 2", {CACHE: "5"}, ["memory-does-not-fit"]),
        (LAPTOP, f"{VLLM} -tp 2 --gpu-memory-utilization 0.6", {}, ["memory-does-not-fit"]),
        (LAPTOP, f"{VLLM} -tp 2 --gpu-memory-utilization 0.3", {}, []),
    ],
)
def test_warnings(shape, line, env, warnings):
    assert plan(shape, line, env).warnings == warnings


def test_the_suggested_cache_size_fits():
    size = plan(LAPTOP, f"{VLLM} -tp 2", {CACHE: "99"}).note("memory-does-not-fit").partition(f"{CACHE}=")[2].split()[0]
    assert plan(LAPTOP, f"{VLLM} -tp 2", {CACHE: size}).warnings == []


def test_weights_too_large_for_the_node_lift_the_strict_policy(tmp_path):
    model = tmp_path / "m.gguf"
    with model.open("wb") as file:
        file.truncate(1 << 30)
    got = plan(Shape({0: "0-3", 1: "4-7"}, gib={0: 1}, cpuset="0-3"), f"llama-server -m {model}")
    assert (got.warnings, got.memory) == (["memory-does-not-fit"], "preferred:0")


def test_more_ranks_than_cores_start_unpinned_for_other_engines():
    got = plan(LAPTOP, "--ranks 9 ./app")
    assert (got["pinned"], got.warnings, got["env"]["OMP_NUM_THREADS"]) == (False, ["too-few-cores"], "1")
