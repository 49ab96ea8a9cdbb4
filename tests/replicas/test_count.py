"""`--replicas`, for made-up machines: the rule behind `auto`, and all replicas on one map."""

import json
import shlex

import pytest
import yaml

from numalaunch.config.arguments import parse_run
from numalaunch.render.explain import as_document
from numalaunch.replicas.shares import plan_host
from support.machines import GPU_HOST, LAPTOP, SUB_NUMA, TWO_NODES, WITH_HBM
from support.planning import plan

SMALL_NODES = SUB_NUMA.but(gib=dict.fromkeys(range(4), 8))


def host_plan(shape, line, count="auto", env=None):
    return plan_host(*parse_run(shlex.split(line)), env or {}, count, shape.reader())


def test_replicas_are_planned_for_the_processor_as_their_launches_will_be():
    shape, line = TWO_NODES.on("other"), "sglang serve --model-path m --device cpu"
    assert host_plan(shape, line, 2).plans[1].env == plan(shape, f"--replica 1/2 {line}")["env"]


@pytest.mark.parametrize(
    ("shape", "line", "count", "reason"),
    [
        (LAPTOP, "vllm serve m", 1, "is 1 node"),
        (TWO_NODES, "vllm serve m", 2, "size is not known"),
        (SUB_NUMA, "vllm serve m -tp 2", 2, "2 ranks"),
        (TWO_NODES, "vllm serve m -tp 4", 1, "4 ranks"),
        (WITH_HBM, "vllm serve m", 2, "are 2 nodes"),
        (SUB_NUMA, "--cpus 0-15 vllm serve m", 2, "are 2 nodes"),
        (TWO_NODES.but(cpuset="14-31"), "vllm serve m", 1, "is 1 node"),
        (TWO_NODES.but(mems="0"), "vllm serve m", 1, "is 1 node"),
        (TWO_NODES.but(quota=4), "vllm serve m", 1, "nothing is pinned"),
        (GPU_HOST, "vllm serve m", 1, "same devices"),
    ],
)
def test_auto_gives_each_node_one_rank(shape, line, count, reason):
    host = host_plan(shape, line)
    assert (len(host.plans), host.notes[0].code, host.notes[0].level) == (count, "replica-count", "info")
    assert reason in host.notes[0].message


@pytest.mark.parametrize(
    ("shape", "gib", "count"),
    [(SMALL_NODES, 6, 4), (SMALL_NODES, 12, 2), (SMALL_NODES, 40, 1), (SMALL_NODES.but(memory_limit_gib=13), 6, 2)],
)
def test_auto_runs_fewer_where_the_model_does_not_fit(tmp_path, shape, gib, count):
    with open(tmp_path / "m.gguf", "wb") as model:
        model.truncate(gib << 30)
    host = host_plan(shape, f"llama-server -m {tmp_path}/m.gguf")
    assert (len(host.plans), "do not fit" in host.notes[0].message) == (count, count < 4)


def test_each_replica_is_what_a_launch_of_it_would_plan():
    env = {"VLLM_CPU_KVCACHE_SPACE": "1"}
    plans = host_plan(SUB_NUMA, "--reserve 2 vllm serve m -tp 2", 4, env).plans
    expected = [plan(SUB_NUMA, f"--reserve 2 --replica {index}/4 vllm serve m -tp 2", env) for index in range(4)]
    assert list(map(as_document, plans)) == expected


def test_replicas_that_follow_one_list_get_a_warning():
    host = host_plan(TWO_NODES, "vllm serve m", 2, {"VLLM_CPU_OMP_THREADS_BIND": "0-3"})
    assert [note.code for note in host.notes] == ["replicas-overlap"]


def test_all_replicas_are_on_one_map(call, tmp_path):
    options = ["--replicas", "4", "--reserve", "1", "--machine", TWO_NODES.write(tmp_path), "--", "llama-server"]
    assert call("plan", *options).stdout.splitlines()[2:5] == [
        "node 0  0000000+ 1111111+  CPUs 0-15",
        "node 1  2222222+ 3333333+  CPUs 16-31",
        "        each character is a core: 0 replica 0, and so on  + reserved",
    ]
    document = json.loads(call("plan", "--json", *options).stdout)
    assert [each["affinity"] for each in document["replicas"]] == ["0-7", "8-15", "16-23", "24-31"]
    assert call("plan", "--replica", "0/2", *options, check=False).returncode == 125


@pytest.mark.parametrize(
    ("options", "stored", "count"),
    [([], "3", 3), ([], "Auto", 2), (["--replicas", "1"], "3", 1), (["--device", "cuda"], "auto", 4)],
)
def test_compose_takes_the_count_from_the_flag_or_the_settings(call, tmp_path, options, stored, count):
    (tmp_path / "settings.yaml").write_text(f"replicas: {stored}\n")
    options = [*options, "--settings", tmp_path / "settings.yaml", "--machine", GPU_HOST.write(tmp_path / "host")]
    call("compose", *options, "--placement", "static", "--image", "i", "--out", tmp_path, "--", "llama-server")
    assert len(yaml.safe_load((tmp_path / "compose.yaml").read_text())["services"]) == count + 1


def test_compose_needs_a_count(call, tmp_path):
    done = call("compose", "--image", "i", "--out", tmp_path, "--", "llama-server", check=False)
    assert (done.returncode, "--replicas auto" in done.stderr) == (125, True)
