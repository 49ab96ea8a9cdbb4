"""What `--cores` does to a plan, on made-up machines."""

import pytest

from support.launcher import run
from support.machines import GPU_HOST, LAPTOP, SMT_VM, TWO_NODES, WITH_HBM
from support.planning import plan, refusal, sparse_file

CACHE = "VLLM_CPU_KVCACHE_SPACE"


def test_ranks_and_reserve_are_planned_inside_the_lease():
    planned = plan(TWO_NODES, "--cores 8 vllm serve m -tp 2")
    assert planned["affinity"] == "0-7"
    assert planned.each("cpus") == "0-2|4-6"
    assert planned.each("reserved") == "3|7"
    assert planned.memory == "bind:0"
    assert planned.warnings == []
    assert {"name": "lease", "value": "0-7", "source": "--cores"} in planned["limits"]
    assert planned.note("lease") == "32 of 32 cores are free (CPUs 0-31), so a launch would now lease CPUs 0-7"


@pytest.mark.parametrize("command", ["sleep 1", "llama-server", "ollama serve", "gunicorn -w 2 app", "sglang serve m"])
def test_every_kind_of_program_is_held_to_whole_cores(command):
    planned = plan(SMT_VM, command, {"NUMALAUNCH_CORES": "1/2"})
    assert (planned["pinned"], planned["affinity"]) == (True, "0-7")


def test_a_server_is_pinned_under_a_quota():
    planned = plan(TWO_NODES.but(quota=4), "--cores auto vllm serve m")
    assert (planned["pinned"], planned["affinity"], planned.each("cpus")) == (True, "0-3", "0-2")


@pytest.mark.parametrize(("quota", "threads"), [(3, "3"), (2.5, "2")])
def test_the_mask_is_the_whole_cores_that_the_quota_asked_for(quota, threads):
    planned = plan(SMT_VM.but(quota=quota), "--cores auto python app.py")
    assert (planned["affinity"], planned.each("threads")) == ("0-5", threads)


@pytest.mark.parametrize("program", ["llama-server", "postgres"])
def test_a_quota_below_the_lease_lowers_the_threads_and_not_the_mask(program):
    planned = plan(TWO_NODES.but(quota=2), f"--cores 8 {program}")
    assert (planned["pinned"], planned.each("threads"), planned["affinity"]) == (True, "2", "0-7")


@pytest.mark.parametrize(
    ("command", "outside"),
    [
        ("numactl -N 1 llama-server", "16-31"),
        ("numactl -N 0 llama-server", "8-15"),
        ("taskset -c 4-9 vllm serve m", "8-9"),
        ("sh -c 'exec taskset -c 20 python app.py'", "20"),
    ],
)
def test_a_mask_that_the_command_sets_outside_the_lease_is_a_warning(command, outside):
    assert f"on CPUs {outside}, outside its lease" in plan(TWO_NODES, f"--cores 8 {command}").note("no-lease")


@pytest.mark.parametrize(
    "command",
    [
        "taskset -c 0-3 redis-server",
        "numactl -i all llama-server",
        "sh -c 'taskset -c 20 exporter & exec redis-server'",
    ],
)
def test_a_mask_within_the_lease_or_for_a_helper_is_no_warning(command):
    assert "no-lease" not in plan(TWO_NODES, f"--cores 8 {command}").warnings


@pytest.mark.parametrize(("visible", "ranks", "cpus"), [("2", 1, "16-23"), ("0,2", 2, "0-3,16-19")])
def test_the_lease_is_near_the_gpus(visible, ranks, cpus):
    planned = plan(GPU_HOST, f"--cores 8 vllm serve m -tp {ranks}", {"CUDA_VISIBLE_DEVICES": visible})
    assert (planned["affinity"], planned.warnings) == (cpus, [])


@pytest.mark.parametrize(("option", "cpus"), [("", "0-7"), ("--device cuda", "0-3,16-19")])
def test_a_sole_rank_spans_its_gpus_nodes_only_when_it_is_asked_to_be_near_them(option, cpus):
    planned = plan(GPU_HOST, f"--cores 8 {option} llama-server")
    assert (planned["affinity"], planned.warnings) == (cpus, [])


def test_the_lease_is_on_the_node_that_the_user_named_to_vllm():
    assert plan(TWO_NODES, "--cores 4 vllm serve m", {"CPU_VISIBLE_MEMORY_NODES": "1"})["affinity"] == "16-19"


@pytest.mark.parametrize(
    ("shape", "options", "most_gib"),
    [(TWO_NODES, "--cores 4", 16), (LAPTOP, "--cores 4", 32), (WITH_HBM, "--cores 4 --mem-nodes 2", 16)],
)
def test_the_cache_is_sized_for_the_lease_s_part_of_the_node(shape, options, most_gib):
    planned = plan(shape, f"{options} vllm serve m")
    assert most_gib / 4 <= int(planned["env"][CACHE]) < most_gib
    assert f"the lease's {most_gib} GiB of node" in planned.note("cache-size")


def test_a_lease_of_a_whole_node_leaves_the_cache_to_vllm():
    assert CACHE not in plan(TWO_NODES, "--cores 1/2 vllm serve m")["env"]


def test_sglang_takes_only_the_lease_s_part_of_the_memory():
    command = plan(TWO_NODES, "--cores 4 sglang serve m --device cpu")["command"]
    assert float(command[command.index("--mem-fraction-static") + 1]) < 0.25


def test_a_model_that_outgrows_the_lease_s_memory_is_reported(tmp_path):
    planned = plan(TWO_NODES, f"--cores 2 llama-server -m {sparse_file(tmp_path / 'm.gguf', 20)}")
    assert "over the lease's 8 GiB of node 0, which grows with --cores" in planned.note("memory-does-not-fit")
    assert planned["memory"]["policy"] != "bind"


@pytest.mark.parametrize(
    ("options", "pinned", "affinity", "threads"),
    [
        ("--cores 1/2 --cpus 16-23", True, "16-19", "4"),
        ("--cores 8 --num-cpus 2", True, "0-7", "2"),
        ("--cores auto --num-cpus 3", True, "0-2", "3"),
        ("--cores 4 --pin never", False, "0-3", "4"),
    ],
)
def test_beside_other_options(options, pinned, affinity, threads):
    planned = plan(TWO_NODES, f"{options} python app.py")
    assert (planned["pinned"], planned["affinity"], planned.each("threads")) == (pinned, affinity, threads)


@pytest.mark.parametrize(
    ("line", "env", "named"),
    [
        ("--cores 4 --replica 0/2 vllm serve m", {}, "--replica"),
        ("--cores 4 vllm serve m", {"VLLM_CPU_OMP_THREADS_BIND": "0-3"}, "unset VLLM_CPU_OMP_THREADS_BIND"),
        ("--cores 4 --cpus 99 vllm serve m", {}, "none of the allowed CPUs"),
        ("vllm serve m", {"NUMALAUNCH_CORES": "0-3"}, "'0-3' from NUMALAUNCH_CORES is not valid"),
        ("--strict --cores 33 vllm serve m", {}, "[no-lease]"),
    ],
)
def test_what_has_no_meaning_is_refused(line, env, named):
    assert named in refusal(TWO_NODES, line, env)


@pytest.mark.parametrize(
    ("shape", "options", "threads", "reason"),
    [
        (LAPTOP, "--cores 100 --pin always", "8", "it asks for 100 cores, and 8 of 8 cores are free"),
        (LAPTOP.but(quota=3), "--cores 100", "3", "it asks for 100 cores"),
        (LAPTOP, "--cores auto", "8", "there is no CPU quota"),
    ],
)
def test_without_a_lease_it_starts_unpinned_within_what_it_can_use(shape, options, threads, reason):
    planned = plan(shape, f"{options} llama-server")
    assert (planned["pinned"], planned["affinity"], planned.each("threads")) == (False, "0-7", threads)
    assert reason in planned.note("no-lease")


@pytest.mark.parametrize("words", ["plan", "systemd-units --out {out}", "compose --image i --out {out}"])
def test_replicas_take_no_leases(words, tmp_path):
    out = tmp_path / "out"
    done = run(*words.format(out=out).split(), "--replicas=2", "--cores=1", "--", "vllm", "serve", "m", check=False)
    assert (done.returncode, out.exists()) == (125, False)
    assert "'1' from --cores is for servers that are started one by one" in done.stderr
