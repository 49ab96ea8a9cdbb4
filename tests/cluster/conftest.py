"""Every test in this folder runs as root beside the cluster of scripts/with-kubelet, whose header describes it."""

import json
from pathlib import Path

import pytest

from support.guest import shared_folder
from support.in_guest import output_of
from support.kubernetes import Kubectl


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        report.sections.append(("pods and events", Kubectl()("get", "pods,events", "--all-namespaces", check=False)))
        for log in sorted(Path("/var/log/pods").glob("*/*/*.log")):
            report.sections.append((str(log), log.read_text(errors="replace")[-2000:]))
    return report


@pytest.fixture(scope="session")
def kubectl():
    """A Kubectl, on a cluster where workloads.yaml and two releases of the chart are starting side by side."""
    kubectl = Kubectl()
    if any(Path("/var/log/pods").glob("*")):  # a kept guest still has the last run's pods
        kubectl("delete", "statefulsets,deployments,daemonsets", "--all", "--all-namespaces", "--cascade=foreground")
    output_of("ctr", "images", "import", shared_folder() / "images.tar")
    kubectl.apply(*json.loads((shared_folder() / "objects.json").read_text()))
    return kubectl
