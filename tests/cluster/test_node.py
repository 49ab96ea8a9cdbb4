"""The manifests under docker/ on a real kubelet with the static CPU manager.

The tests share their pods, since each takes long to start. Those that need the whole shared pool come first.
"""

import os
import signal
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.in_guest import PATIENCE, wait_until
from support.kubernetes import started
from support.launcher import cpu_ids
from support.manifests import pod_of, shipped

BIND = "VLLM_CPU_OMP_THREADS_BIND"


@pytest.fixture(scope="module")
def plain(kubectl):
    return started("plain")


@pytest.fixture(scope="module")
def replicas(kubectl, plain):
    """They take their CPUs out of the pool that `plain` was planned on."""
    (statefulset,) = shipped("statefulset.yaml")
    # Node 0 also has the kubelet's reserved CPU, so two replicas of this size cannot share it.
    size = {"cpu": "4", "memory": "256Mi"}
    pod_of(statefulset)["containers"][0]["resources"] = {"requests": size, "limits": size}
    kubectl.apply(*shipped("service.yaml"), statefulset)
    found = [started(f"inference-{index}") for index in range(2)]
    kubectl.rollout("statefulset/inference")
    return found


def pool_masks(server):
    threads = sorted(map(int, os.listdir(f"/proc/{server.pid}/task")))
    return [sorted(os.sched_getaffinity(tid)) for tid in threads if tid != server.pid]


def scrape(address):
    """The labels of each series that is not 0, by metric and pod."""
    found = {}
    with urllib.request.urlopen(f"http://{address}:9477/metrics", timeout=PATIENCE) as response:
        for family in text_string_to_metric_families(response.read().decode()):
            for sample in filter(lambda sample: sample.value, family.samples):
                found.setdefault((sample.name, sample.labels.get("pod")), []).append(sample.labels)
    return found


def test_the_component_wraps_a_plain_deployment_under_the_restricted_standard(plain):
    server = plain.process
    assert (server.cpuset, server.env[BIND]) == ("0-15", "0,2,4")
    assert pool_masks(server) == [[0], [2], [4]]
    assert "PYTHONPATH" not in server.env


def test_a_burstable_pod_whose_limit_equals_the_pool_is_not_pinned(kubectl):
    server = started("burstable").process
    assert (server.cpuset, (server.cgroup / "cpu.max").read_text()) == ("0-15", "1600000 100000\n")
    assert (server.env[BIND], server.cpus) == ("nobind", "0-15")


@pytest.mark.parametrize("release", ["default", "inspecting"])
def test_the_daemonset_names_an_unwrapped_badly_bound_pod(kubectl, plain, release):
    stacked, exporter = started("stacked"), started(release, "numalaunch: serving")
    assert "numalaunch" not in stacked.log.read_text()
    query = ("pod", exporter.pod, "--namespace=kube-system")
    address = wait_until(lambda: kubectl.get(*query)["status"].get("podIP"), "the exporter's address")

    def with_both_pods():
        found = scrape(address)
        return found if {("numalaunch_threads", each.pod) for each in (stacked, plain)} <= found.keys() else None

    found = wait_until(with_both_pods, "a sample with both pods", pause=5)
    (labels,) = found["numalaunch_finding", stacked.pod]
    assert (labels["code"], labels["namespace"], labels["container"]) == ("threads-stacked", "default", "unwrapped")
    assert ("numalaunch_finding", plain.pod) not in found
    for metric in ("numalaunch_launched", "numalaunch_resident_bytes"):
        assert ((metric, plain.pod) in found) == (release == "inspecting")


def test_the_statefulset_gets_a_replica_on_each_node(replicas):
    servers = [replica.process for replica in replicas]
    assert {(server.cpuset, server.policy, server.env[BIND]) for server in servers} == {
        ("2-5", "bind:0", "2"),
        ("8-11", "bind:1", "8"),
    }


@pytest.mark.usefixtures("replicas")
def test_the_watcher_repairs_a_server_whose_pool_shrinks_and_grows_back(kubectl, plain):
    server = plain.process

    def each_thread_has_a_core_of(pool):
        masks = pool_masks(server)
        cores = {mask[0] // 2 for mask in masks if len(mask) == 1 and mask[0] in cpu_ids(pool)}
        return server.cpuset == pool and len(cores) == 3

    def work_until(condition, what):
        os.kill(server.pid, signal.SIGUSR1)
        try:
            wait_until(condition, what)
        finally:
            os.kill(server.pid, signal.SIGUSR2)

    wait_until(lambda: server.cpuset == "0-1,6-7,12-15", "the pool to shrink")
    work_until(lambda: each_thread_has_a_core_of("0-1,6-7,12-15"), "a repair on the smaller pool")

    kubectl("delete", "statefulset/inference", "--wait=false")
    wait_until(lambda: server.cpuset == "0-15", "the pool to grow")
    work_until(lambda: sorted(pool_masks(server)) == [[0], [2], [4]], "the first layout")
    assert "numalaunch: watcher: " in plain.log.read_text()
