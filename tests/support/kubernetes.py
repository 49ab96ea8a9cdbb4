"""The cluster of scripts/with-kubelet, for tests that run beside it."""

import json
from pathlib import Path

import yaml

from support.in_guest import PATIENCE, Process, output_of
from support.lab import ROOT


def shipped(name):
    """The objects of a file in docker/kubernetes."""
    return list(yaml.safe_load_all((ROOT / "docker" / "kubernetes" / name).read_text()))


class Kubectl:
    """`kubectl("logs", "inference-0")` returns stdout. A call takes seconds, so poll /proc where that will do."""

    def __call__(self, *arguments, **how):
        return output_of("kubectl", *arguments, **how)

    def apply(self, *objects):
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self("apply", "--validate=false", "--filename=-", stdin=listing)

    def get(self, *what):
        return json.loads(self("get", "--output=json", *what))

    def wait(self, name, condition="condition=Ready"):
        self("wait", name, f"--for={condition}", f"--timeout={PATIENCE}s")

    def rollout(self, name):
        self("rollout", "status", name, f"--timeout={PATIENCE}s")

    def process(self, pod):
        """The main process of the pod's first container, which must be running."""
        container = self.get("pod", pod)["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
        return Process(
            int(Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io", container, "init.pid").read_text())
        )
