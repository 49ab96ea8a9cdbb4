"""Masks and thread counts under real cgroup v2 cpusets, quotas and memory limits."""

import re

import pytest

from support.lab import NUMALAUNCH
from support.launcher import WITNESS, install_stand_in, observe, plan, run
from support.witness import PAGES

VLLM = ["vllm", "serve", "model"]


@pytest.fixture
def vllm(tmp_path):
    return install_stand_in(tmp_path, "vllm", ("vllm", "0.35.0+cpu"))


def vllm_lists(seen):
    return seen.env["VLLM_CPU_OMP_THREADS_BIND"], seen.env["CPU_VISIBLE_MEMORY_NODES"]


def test_a_pod_on_the_second_node_gets_its_cores_and_its_memory(cgroup, vllm):
    seen = observe(command=VLLM, env=vllm, prefix=cgroup(cpus="9-15").wrap([]))
    assert vllm_lists(seen) == ("9-10,12", "1")
    assert (seen.cpus, seen.policy, seen.pages) == ("9-15", "bind:1", {1: PAGES})


def test_one_rank_takes_the_node_where_the_pod_has_most_cores(cgroup, vllm):
    seen = observe(command=VLLM, env=vllm, prefix=cgroup(cpus="6-15").wrap([]))
    assert vllm_lists(seen) == ("8,10,12", "1")
    assert (seen.cpus, seen.pages) == ("8-15", {1: PAGES})


def test_two_ranks_take_a_node_each(vllm):
    seen = observe(command=[*VLLM, "-tp", "2"], env=vllm)
    assert vllm_lists(seen) == ("0,2,4|8,10,12", "0,1")
    assert (seen.cpus, seen.policy) == ("0-15", "bind:0-1")


def test_a_parents_cpuset_holds(cgroup):
    seen = observe(prefix=cgroup(cpus="12-15", mems="1").child().wrap([]))
    assert (seen.cpus, seen.policy, seen.env["OMP_NUM_THREADS"]) == ("12-15", "default", "2")


def test_a_narrower_mask_is_never_widened_to_the_cpuset(cgroup):
    seen = observe(prefix=cgroup(cpus="0-15").wrap(["taskset", "-c", "10-13"]))
    assert (seen.cpus, seen.env["OMP_NUM_THREADS"]) == ("10-13", "2")


@pytest.mark.parametrize(("parent", "own"), [(None, 3.5), (3.5, None), (3.5, 6)])
def test_the_tightest_quota_sets_the_count_and_nothing_is_pinned(cgroup, parent, own):
    seen = observe(prefix=cgroup(quota=parent).child(quota=own).wrap([]))
    assert (seen.cpus, seen.policy, seen.env["OMP_NUM_THREADS"]) == ("0-15", "default", "3")


def test_a_quota_is_seen_inside_a_cgroup_namespace(cgroup):
    remount = 'umount /sys/fs/cgroup && mount -t cgroup2 none /sys/fs/cgroup && exec "$@"'
    container = ["unshare", "--cgroup", "--mount", "sh", "-c", remount, "sh"]
    seen = observe(prefix=cgroup(cpus="8-15", quota=2).wrap(container))
    assert (seen.cpus, seen.policy, seen.env["OMP_NUM_THREADS"]) == ("8-15", "default", "2")


def test_a_quota_as_large_as_the_cpuset_still_pins(cgroup, vllm):
    seen = observe(command=VLLM, env=vllm, prefix=cgroup(cpus="8-15", quota=8).wrap([]))
    assert vllm_lists(seen) == ("8,10,12", "1")


def test_vllm_under_a_quota_is_told_not_to_bind(cgroup, vllm):
    seen = observe(command=VLLM, env=vllm, prefix=cgroup(quota=4).wrap([]))
    assert (seen.env["VLLM_CPU_OMP_THREADS_BIND"], seen.env["OMP_NUM_THREADS"]) == ("nobind", "3")
    assert (seen.cpus, seen.policy) == ("0-15", "default")


def test_a_parents_memory_limit_is_held_against_the_kv_cache(cgroup, vllm):
    env = vllm | {"VLLM_CPU_KVCACHE_SPACE": "1"}
    limited = plan("--mem-nodes", "0-2", "--", *VLLM, env=env, prefix=cgroup(memory=256 << 20).child().wrap([]))
    (note,) = [note for note in limited["notes"] if note["code"] == "memory-does-not-fit"]
    assert "0.25 GiB limit" in note["message"]


@pytest.mark.parametrize(("replica", "cpus", "node"), [("1/4", "4-7", 0), ("2/4", "8-11", 1)])
def test_a_replica_is_confined_to_its_share(replica, cpus, node):
    seen = observe("--replica", replica)
    assert (seen.cpus, seen.policy, seen.pages) == (cpus, "default", {node: PAGES})


def test_a_pci_device_draws_the_process_to_its_node():
    seen = observe("--device", "0000:81:00.0")
    assert (seen.cpus, seen.policy, seen.pages) == ("8-15", "prefer:1", {1: PAGES})


def test_a_pci_device_outside_the_cpuset_is_reported(cgroup):
    seen = observe("--device", "0000:81:00.0", prefix=cgroup(cpus="0-7").wrap([]))
    assert seen.cpus == "0-7"
    assert "device-not-local" in seen.log


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        (VLLM, {}),
        ([*VLLM, "-tp", "2"], {"VLLM_CPU_NUM_OF_RESERVED_CPU": "2"}),
        (WITNESS, {"NUMALAUNCH_REPLICA": "1/2"}),
        (WITNESS, {"NUMALAUNCH_ENGINE": "openmp", "NUMALAUNCH_RESERVE": "1"}),
    ],
    ids=["vllm", "vllm-reserve", "replica", "openmp-reserve"],
)
def test_wrapping_twice_places_as_wrapping_once(cgroup, vllm, command, settings):
    how = {"env": vllm | settings, "prefix": cgroup(cpus="2-15").wrap([])}
    once, twice = observe(command=command, **how), observe(command=[*NUMALAUNCH, "--", *command], **how)
    assert (twice.cpus, twice.policy, engine_variables(twice)) == (once.cpus, once.policy, engine_variables(once))


def engine_variables(seen):
    return {name: value for name, value in seen.env.items() if "NUMALAUNCH" not in name}


# Hooks depend on what is installed, of which a snapshot knows nothing.
@pytest.mark.parametrize("options", [["--", *VLLM], ["--hook=never", "--device=0000:81:00.0"]], ids=["vllm", "device"])
def test_a_snapshot_replays_to_the_live_plan(cgroup, vllm, tmp_path, options):
    inside = cgroup(quota=12, memory=800 << 20).child(cpus="5-14", mems="0-1").wrap([])
    snapshot = tmp_path / "snapshot.json"
    snapshot.write_text(run("snapshot", prefix=inside).stdout)
    live = plan(*options, env=vllm, prefix=inside)
    assert live["allowed"] == "5-14"
    assert without_free_memory(plan("--machine", snapshot, *options, env=vllm)) == without_free_memory(live)


def without_free_memory(planned):
    """That figure moves between any two readings."""
    notes = [note | {"message": re.sub(r"[\d.]+ GiB free", "", note["message"])} for note in planned["notes"]]
    return planned | {"notes": notes}
