"""A real llama-server, from an image without Python, that `kube-inject` alone places on a real kubelet.

It runs before the other files' workloads start, and gives its CPUs back to the shared pool.
"""

import json
import os
import re
import urllib.request
from pathlib import Path

import pytest

from support.guest import shared_folder
from support.in_guest import PATIENCE, Process, output_of, wait_until
from support.kubernetes import Kubectl, started
from support.lab import NUMALAUNCH

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def llama():
    """The running container. The manifests take the manual's one pipe."""
    kubectl = Kubectl()
    output_of("ctr", "images", "import", shared_folder() / "injected-images.tar")
    options = ["--installer", "numalaunch-installer:lab", "--entrypoint", 'server=["/app/llama-server"]']
    manifests = output_of(*NUMALAUNCH, "kube-inject", *options, Path(__file__).with_name("injected.yaml"))
    kubectl("apply", "--validate=false", "--filename=-", stdin=manifests)
    yield started("llama", "server is listening")
    kubectl("delete", "deployment", "llama", "--namespace=injected", "--cascade=foreground")
    state = Path("/var/lib/kubelet/cpu_manager_state")
    wait_until(lambda: json.loads(state.read_text())["defaultCpuSet"] == "0-15", "the shared pool to be whole again")


@pytest.fixture(scope="module")
def pod(llama):
    return Kubectl().get("pod", llama.pod, "--namespace=injected")


@pytest.fixture(scope="module")
def answer(pod):
    """One completion, after which the server has started its threads and touched its weights."""
    request = json.dumps({"prompt": "abc", "n_predict": 4, "ignore_eos": True}).encode()
    with urllib.request.urlopen(f"http://{pod['status']['podIP']}:8080/completion", request, PATIENCE) as response:
        return json.load(response)


def test_the_pod_stays_guaranteed_and_restricted_with_no_runtime_class(llama, pod):
    status = dict(line.split(":\t", 1) for line in llama.process.read("status").splitlines())

    assert (pod["status"]["qosClass"], pod["spec"].get("runtimeClassName")) == ("Guaranteed", None)
    assert (status["Uid"].split()[0], int(status["CapBnd"], 16), status["Seccomp"]) == ("1000", 0, "2")
    assert (status["Name"], status["NSpid"].split()[-1]) == ("llama-server", "1")


def test_it_answers_with_a_thread_for_each_core_of_its_node(llama, answer):
    server = llama.process
    masks = {Process(int(thread)).cpus for thread in os.listdir(f"/proc/{server.pid}/task")}

    assert answer["tokens_predicted"] == 4
    assert (server.cpuset, masks) == ("8-15", {"8-15"})
    assert "n_threads = 4 " in llama.log.read_text()  # left to itself, it counts the machine's 8 cores


def test_its_pages_and_its_weights_are_on_its_node(llama, answer):
    regions = llama.process.read("numa_maps").splitlines()
    own = "\n".join(line for line in regions if "file=" not in line or "random.gguf" in line)

    assert set(re.findall(r" N(\d+)=", own)) == {"1"}, own
    assert "[own-weights]" in llama.log.read_text()  # containerd unpacked them into the page cache of node 0


def test_the_node_checks_it_by_its_pods_name(llama):
    report = json.loads(output_of(*NUMALAUNCH, "check", "--json", "--container", f"{llama.pod}/server", check=False))
    (server,) = report["servers"]

    assert (server["pid"], server["plan"]["engine"]) == (llama.process.pid, "llamacpp")


def test_kubectl_debug_checks_it_from_the_installer_image(llama, tmp_path):
    """This is the line of docs/slow-server.md, without the terminal."""
    (tmp_path / "user.json").write_text('{"securityContext": {"runAsUser": 1000}}')
    target = [llama.pod, "--namespace=injected", "--target=server", "--image=numalaunch-installer:lab"]
    access = ["--profile=restricted", f"--custom={tmp_path / 'user.json'}"]
    Kubectl()("debug", *target, *access, "--", "/numalaunch/numalaunch", "check")

    def finished_report():
        logs = (path.read_text() for path in Path("/var/log/pods").glob(f"injected_{llama.pod}_*/debugger-*/*.log"))
        return next((log for log in logs if "under load" in log or "numalaunch:" in log), None)

    report = wait_until(finished_report, "the debug container's report")
    assert "server 1 (llama-server)" in report and "plan: llamacpp" in report, report
    assert "may use CPUs 8-15" in report and "[cgroup-unseen]" not in report, report
