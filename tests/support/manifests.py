"""The manifests under docker/, as the real Helm and Kustomize render them."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import yaml

from support.lab import LAB, ROOT, need_path

CHART = ROOT / "docker" / "helm" / "numalaunch-exporter"
COMPONENT = ROOT / "docker" / "kustomize"


def shipped(name):
    """The objects of a file in docker/kubernetes."""
    return _objects((ROOT / "docker" / "kubernetes" / name).read_text())


def lab_program(name):
    folder = "prometheus/usr/bin" if name.startswith("prom") else "kubernetes-clients/bin"
    return need_path(LAB / folder / name, "run .ci/install")


def chart(values=None, release="exporter", namespace="kube-system"):
    """The chart's objects by kind. A refusal raises CalledProcessError."""
    command = [lab_program("helm"), "template", release, CHART, f"--namespace={namespace}", "--values=-"]
    done = subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True, check=True)
    return {document["kind"]: document for document in _objects(done.stdout)}


def with_component(objects, builder=("kustomize", "build"), **settings):
    """These objects after the component. `settings` are further fields of the kustomization."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "workloads.yaml").write_text(yaml.safe_dump_all(objects))
        component = os.path.relpath(COMPONENT, os.path.realpath(folder))
        kustomization = {"resources": ["workloads.yaml"], "components": [component], **settings}
        Path(folder, "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
        return _objects(subprocess.check_output([lab_program(builder[0]), builder[1], folder], text=True))


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def prepare(folder):
    """On the host, since Helm and Kustomize are slow under emulation: write what the cluster tests apply."""
    workloads = with_component(_objects((ROOT / "tests" / "cluster" / "workloads.yaml").read_text()))
    exporters = [chart(release="default"), chart({"inspectMemory": True}, release="inspecting")]
    (folder / "objects.json").write_text(json.dumps([*workloads, *(objects["DaemonSet"] for objects in exporters)]))


def _objects(text):
    return [document for document in yaml.safe_load_all(text) if document]
