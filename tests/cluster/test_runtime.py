"""`install-runtime` and the RuntimeClass on a real kubelet.

This runs after test_node.py, since it restarts containerd and takes a node out of the shared pool.
"""

import os
import re
import signal
from pathlib import Path

import pytest
import yaml

from support.guest import shared_folder
from support.in_guest import Process, output_of, wait_until
from support.kubernetes import started
from support.lab import ROOT
from support.manifests import pod_of

INSTALLED = Path("/usr/local/lib/numalaunch")  # on the guest's own disk


def install_runtime(*options):
    """Run the subcommand of the standalone launcher on the guest's containerd, and restart that."""
    output_of("tar", "-xf", shared_folder() / "standalone.tar", "-C", "/scratch")
    config = os.environ["CONTAINERD_CONFIG"]
    said = output_of("/scratch/numalaunch/numalaunch", "install-runtime", "containerd", "--config", config, *options)
    assert "containerd has checked the result" in said

    log = Path(os.environ["NODE_LOGS"], "containerd.log")
    starts = log.read_text().count("successfully booted")
    os.kill(int(log.with_suffix(".pid").read_text()), signal.SIGTERM)
    wait_until(lambda: log.read_text().count("successfully booted") > starts, "containerd to start again", pause=2)


def deployment_named(name):
    """The plain workload of workloads.yaml, which no launcher wraps."""
    workloads = yaml.safe_load_all(Path(__file__).with_name("workloads.yaml").read_text())
    deployment = next(each for each in workloads if each["metadata"]["name"] == "plain")
    deployment["metadata"]["name"] = name
    deployment["spec"]["selector"]["matchLabels"]["app"] = name
    deployment["spec"]["template"]["metadata"]["labels"]["app"] = name
    return deployment


def assert_a_plain_pod_runs(kubectl, name):
    kubectl.apply(deployment_named(name))
    container = started(name)
    assert "numalaunch" not in container.log.read_text() + container.process.read("mounts")


@pytest.fixture(scope="module")
def installed(kubectl):
    """The stock configuration's text, after the runtime has been added to it."""
    stock = Path(os.environ["CONTAINERD_CONFIG"]).read_text()
    install_runtime()
    return stock


@pytest.mark.usefixtures("installed")
def test_a_pod_without_the_class_runs_as_before(kubectl):
    assert_a_plain_pod_runs(kubectl, "unclassed")


@pytest.mark.usefixtures("installed")
def test_a_deployment_that_only_names_the_class_gets_its_threads_and_pages_on_its_node(kubectl):
    (INSTALLED / "etc" / "allow-mempolicy").touch()
    deployment = deployment_named("classed")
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


def test_a_plain_pod_still_runs_after_the_runtime_is_removed(kubectl, installed):
    install_runtime("--remove")
    assert Path(os.environ["CONTAINERD_CONFIG"]).read_text() == installed
    assert_a_plain_pod_runs(kubectl, "afterwards")
