"""The cluster of scripts/with-kubelet, for tests that run beside it."""

import json
from pathlib import Path

from support.in_guest import PATIENCE, Process, output_of, wait_until


class Kubectl:
    """`kubectl("logs", "inference-0")` returns stdout. A call takes seconds, so poll the node's files instead."""

    def __call__(self, *arguments, **how):
        return output_of("kubectl", *arguments, **how)

    def apply(self, *objects):
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self("apply", "--validate=false", "--filename=-", stdin=listing)

    def get(self, *what):
        return json.loads(self("get", "--output=json", *what))

    def rollout(self, name):
        self("rollout", "status", name, f"--timeout={PATIENCE}s")


class Container:
    """A running container, from the kubelet's link to its log."""

    def __init__(self, link):
        self.pod, self.log = link.name.partition("_")[0], link
        task = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io", link.stem.rpartition("-")[2])
        self.process = Process(int((task / "init.pid").read_text()))


def started(workload, sign="stand-in: listening"):
    """Wait for the container that logs this sign, in a pod whose name starts so."""

    def link():
        links = Path("/var/log/containers").glob(f"{workload}*")
        return next((link for link in links if link.exists() and sign in link.read_text()), None)

    return Container(wait_until(link, f"{workload} to log {sign!r}", 2 * PATIENCE, pause=2))
