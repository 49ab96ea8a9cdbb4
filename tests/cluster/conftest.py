"""Every test in this folder runs as root beside the cluster of scripts/with-kubelet, whose header describes it."""

from pathlib import Path

import pytest

from support import images
from support.guest import shared_folder
from support.in_guest import STAND_IN, output_of
from support.kubernetes import Kubectl, shipped


def _shipped_image(containers):
    return shipped("statefulset.yaml")[0]["spec"]["template"]["spec"][containers][0]["image"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (kubectl := item.funcargs.get("kubectl")):
        report.sections.append(("pods and events", kubectl("get", "pods,events", check=False)))
        for log in sorted(Path("/var/log/pods").glob("*/*/*.log")):
            report.sections.append((str(log), log.read_text(errors="replace")[-2000:]))
    return report


@pytest.fixture
def kubectl():
    """A Kubectl. The default namespace is emptied after the test, which gives the pods' CPUs back."""
    kubectl = Kubectl()
    yield kubectl
    kubectl("delete", "statefulsets,deployments,replicasets,daemonsets,jobs", "--all", "--wait=false")
    kubectl("delete", "pods,services,configmaps", "--grace-period=1", "--field-selector=metadata.name!=kubernetes")


@pytest.fixture(scope="session")
def zipapp():
    return shared_folder() / "numalaunch.pyz"


@pytest.fixture(scope="session")
def import_image():
    """import_image(name, {path: bytes}, python=False, **config) -> name. Config is the image's, such as User="1".

    With `python`, the files lie on Debian's python3 with psutil, and /bin/sh.
    """

    def import_image(name, files, python=False, **config):
        base = [(shared_folder() / "python.tar").read_bytes()] if python else []
        config = {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"], **config}
        output_of("ctr", "images", "import", "-", stdin=images.archive(name, [*base, images.layer(files)], config))
        return name

    return import_image


@pytest.fixture(scope="session")
def installer_image(import_image, zipapp):
    """What docker/Dockerfile.installer builds, under the name that the StatefulSet gives it."""
    files = {"/bin/cp": Path("/bin/busybox").read_bytes(), "/numalaunch.pyz": zipapp.read_bytes()}
    entrypoint = ["cp", "/numalaunch.pyz", "/numalaunch/"]
    return import_image(_shipped_image("initContainers"), files, User="65534:65534", Entrypoint=entrypoint)


@pytest.fixture(scope="session")
def engine_image(import_image):
    """Shaped like vLLM's image and named like it, with the stand-in in place of the server."""
    files = {"/usr/local/bin/vllm": STAND_IN.read_bytes()}
    return import_image(_shipped_image("containers"), files, python=True, Entrypoint=["vllm", "serve"])
