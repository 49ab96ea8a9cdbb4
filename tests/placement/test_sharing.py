"""CPUs that others use too, CPUs that the scheduler avoids, and --pin node."""

import pytest

from numalaunch.resolve.planning import make_plan, make_plans
from support.machines import GPU_HOST, LAPTOP, SUB_NUMA, TWO_NODES, Shape
from support.planning import plan, resolved

VLLM, BIND = "vllm serve m", "VLLM_CPU_OMP_THREADS_BIND"
SHARED = TWO_NODES.but(quota=8)
IN_A_POD = {"/dev/termination-log": ""}
OOM = "/proc/self/oom_score_adj"


@pytest.mark.parametrize(
    ("quota", "files", "options", "pinned"),
    [
        (8, IN_A_POD | {OOM: 984}, "", False),
        (12, IN_A_POD | {OOM: 984}, "", False),
        (8, {"/proc/self/cgroup": "0::/kubepods.slice/kubepods-burstable.slice/a"}, "", False),
        (8, IN_A_POD | {OOM: -997}, "", True),
        (8, {OOM: 200}, "", True),
        (0, IN_A_POD | {OOM: 984}, "", True),
        (8, IN_A_POD | {OOM: 984}, "--cpus 0-3", True),
    ],
)
def test_a_burstable_pod_whose_limit_covers_the_pool_still_shares_it(quota, files, options, pinned):
    assert plan(LAPTOP.but(quota=quota).with_files(files), f"{options} {VLLM}")["pinned"] == pinned


@pytest.mark.parametrize(("options", "warnings"), [("", ["own-list-on-shared-cpus"]), ("--pin always", [])])
def test_a_list_that_every_pod_would_have_is_kept_with_a_warning(options, warnings):
    got = plan(LAPTOP.but(quota=2), f"{options} {VLLM}", {BIND: "0-1"})
    assert (got.each("cpus"), got.warnings) == ("0-1", warnings)


def test_threads_that_roam_away_from_their_memory_are_told_of_pin_node():
    got = plan(SHARED, f"--strict {VLLM}")
    assert "node 0; --pin node" in got.note("remote-memory")


@pytest.mark.parametrize(
    ("quota", "line", "affinity", "threads"),
    [
        (0, "llama-server", "0-11", "12"),
        (0, "--engine generic ./app", "0-11", "12"),
        (0, "--replica 1/2 ./app", "6-11", "6"),
        (14, VLLM, "0-11", "11"),
        (12, "./app", "0-11", "12"),
        (0, VLLM, "0-15", "15"),
        (0, "--engine openmp ./app", "0-15", "16"),
    ],
)
def test_only_pinned_threads_use_isolated_cpus(quota, line, affinity, threads):
    got = plan(Shape({0: "0-15"}, isolated="12-15", quota=quota), line)
    assert (got["affinity"], got.each("threads"), got["pinned"], got.warnings) == (affinity, threads, not quota, [])


def test_with_only_isolated_cpus_llama_is_pinned_through_openmp_and_warned():
    got = plan(LAPTOP.but(cpuset="6-7", isolated="4-7"), "llama-server")
    assert (got["env"]["OMP_PLACES"], got.warnings) == ("{6},{7}", ["isolated-cpus"])


def busy(cpus):
    lines = (f"cpu{cpu} {'90 0 0 10' if cpu in cpus else '10 0 0 90'} 0 0 0 0 0 0" for cpu in range(32))
    return {"/proc/stat": "\n".join(["cpu 1 1 1 1", *lines, "intr 5"])}


@pytest.mark.parametrize(
    ("shape", "line", "affinity", "memory", "threads"),
    [
        (SHARED, VLLM, "0-15", "bind:0", "7"),
        (SHARED.but(gib={0: 16}), VLLM, "16-31", "bind:1", "7"),
        (SHARED.with_files(busy(range(16))), "./app", "16-31", "preferred:1", "8"),
        (SHARED.but(cpuset="13-31", gib={1: 16}), "./app", "16-31", "preferred:1", "8"),
        (SHARED.but(mems="1"), "./app", "16-31", "preferred:1", "8"),
        (SHARED.but(quota=24), "llama-server", "0-15", "preferred:0", "16"),
        (SHARED, f"{VLLM} -tp 2", "0-15", "bind:0", "3|3"),
        (SHARED, "--replica 1/2 ./app", "16-31", "preferred:1", "4"),
        (SUB_NUMA, "--replica 5/8 ./app", "8-15", "preferred:1", "4"),
        (GPU_HOST.but(quota=8), f"{VLLM} --device-ids 2", "16-31", "preferred:1", "7"),
        (LAPTOP.but(quota=2), "./app", "0-7", "none", "2"),
    ],
)
def test_pin_node_stays_on_the_roomiest_node_and_pins_no_thread(shape, line, affinity, memory, threads):
    got = plan(shape, f"--pin node {line}")
    assert (got["affinity"], got.memory, got.each("threads")) == (affinity, memory, threads)
    assert (got["pinned"], got.warnings) == (False, [])
    assert "remote-memory" not in [note["code"] for note in got["notes"]]


def test_servers_that_see_the_same_figures_take_turns():
    found = resolved(SUB_NUMA.but(quota=4, gib={2: 8}), "--pin node ./app")
    nodes = [str(make_plan(found.machine._replace(turn=turn), found.job).memory) for turn in range(4)]
    assert nodes == ["preferred:0", "preferred:1", "preferred:3", "preferred:0"]


@pytest.mark.parametrize(
    ("shape", "ranks", "cpus"),
    [(LAPTOP, 5, ["0-1", "2-3", "4-5", "6", "7"]), (TWO_NODES.but(cpuset="12-19"), 3, ["12-13", "14-15", "16-19"])],
)
def test_independent_ranks_leave_no_core_idle(shape, ranks, cpus):
    found = resolved(shape, f"--ranks {ranks} ./app")
    job = found.job._replace(workload=found.job.workload._replace(independent=True))
    assert [str(rank.cpus) for rank in make_plans(found.machine, job, [0])[0].ranks] == cpus
