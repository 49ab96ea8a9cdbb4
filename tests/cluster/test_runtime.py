"""The RuntimeClass on a real kubelet. This runs after test_node.py, since it takes a node out of the shared pool."""

import os
import re
from pathlib import Path

import yaml

from support.guest import shared_folder
from support.in_guest import Process, output_of
from support.kubernetes import started
from support.lab import ROOT
from support.manifests import pod_of


def test_a_deployment_that_only_names_the_class_gets_its_threads_and_pages_on_its_node(kubectl):
    output_of("tar", "-xf", shared_folder() / "standalone.tar", "-C", "/usr/local/lib")  # on the guest's own disk
    Path("/usr/local/lib/numalaunch/etc/allow-mempolicy").touch()
    workloads = yaml.safe_load_all(Path(__file__).with_name("workloads.yaml").read_text())
    deployment = next(each for each in workloads if each["metadata"]["name"] == "plain")
    deployment["metadata"]["name"] = deployment["spec"]["selector"]["matchLabels"]["app"] = "classed"
    deployment["spec"]["template"]["metadata"]["labels"]["app"] = "classed"
    pod, size = pod_of(deployment), {"cpu": "8", "memory": "256Mi"}  # only node 1 has so many to give
    pod["containers"][0] |= {"env": [], "resources": {"requests": size, "limits": size}}
    pod["runtimeClassName"] = "numalaunch"
    kubectl.apply(yaml.safe_load((ROOT / "docker" / "runtimeclass.yaml").read_text()), deployment)

    container = started("classed")
    server = container.process
    threads = [tid for tid in sorted(map(int, os.listdir(f"/proc/{server.pid}/task"))) if tid != server.pid]
    assert (server.cpuset, [Process(tid).cpus for tid in threads]) == ("8-15", ["8", "10", "12"])
    own_memory = "\n".join(line for line in server.read("numa_maps").splitlines() if "file=" not in line)
    assert (server.policy, set(re.findall(r" N(\d+)=", own_memory))) == ("bind:1", {"1"})
    status = dict(line.split(":\t", 1) for line in server.read("status").splitlines())
    assert (int(status["CapBnd"], 16), status["Seccomp"], status["NSpid"].split()[-1]) == (0, "2", "1")
    assert "warning" not in container.log.read_text()

    configs = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io").glob("*/config.json")
    assert sum("--from-runtime" in config.read_text() for config in configs) == 1, "the pause container is wrapped too"
