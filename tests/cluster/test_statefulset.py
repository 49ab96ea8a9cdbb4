"""The manifests of docker/kubernetes on a real kubelet with the static CPU manager."""

import pytest

from support.kubernetes import shipped
from support.launcher import cpu_ids


@pytest.mark.usefixtures("installer_image", "engine_image")
def test_the_statefulset_gets_a_replica_on_each_node(kubectl):
    (statefulset,) = shipped("statefulset.yaml")
    # The kubelet reserves one of the 16 CPUs, so two replicas of 8 do not fit. Two of 6 still cannot share a node.
    size = {"cpu": "6", "memory": "256Mi"}
    statefulset["spec"]["template"]["spec"]["containers"][0]["resources"] = {"requests": size, "limits": size}
    kubectl.apply(*shipped("service.yaml"), statefulset)
    kubectl.rollout("statefulset/inference")

    servers = [kubectl.process(f"inference-{index}") for index in range(2)]
    assert {(server.cpuset, server.cpus, server.policy) for server in servers} == {
        ("2-7", "2-7", "bind:0"),
        ("8-13", "8-13", "bind:1"),
    }
    for server in servers:
        assert set(cpu_ids(server.env["VLLM_CPU_OMP_THREADS_BIND"])) <= set(cpu_ids(server.cpuset))
