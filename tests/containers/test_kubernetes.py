"""The manifests against the Kubernetes schema, offline, and their pod acted out on Docker."""

import re

import kubernetes_validate
import pytest
import yaml

from support.lab import ROOT
from support.manifests import pod_of, shipped

FILES = sorted((ROOT / "docker" / "kubernetes").glob("*.yaml"))
DOCUMENTS = [document for path in FILES for document in shipped(path.name)]
SERVICES = [document for document in DOCUMENTS if document["kind"] == "Service"]
(STATEFUL_SET,) = (document for document in DOCUMENTS if document["kind"] == "StatefulSet")
POD = pod_of(STATEFUL_SET)
(INSTALLER,), (SERVER,) = POD["initContainers"], POD["containers"]


@pytest.mark.parametrize("version", ["1.29", kubernetes_validate.utils.latest_version()])
@pytest.mark.parametrize(
    "document", DOCUMENTS, ids=lambda document: f"{document['kind']}-{document['metadata']['name']}"
)
def test_the_strict_schema_accepts_it_and_would_catch_a_misspelt_field(document, version):
    assert version.startswith(kubernetes_validate.validate(document, version, strict=True))
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(document | {"spec": document["spec"] | {"selecter": {}}}, version, strict=True)


def test_two_guaranteed_replicas_with_whole_cpus():
    assert STATEFUL_SET["spec"]["replicas"] == 2
    for container in (INSTALLER, SERVER):
        resources = container["resources"]
        assert resources["requests"] == resources["limits"]
        assert set(resources["limits"]) == {"cpu", "memory"}
    assert SERVER["resources"]["limits"]["cpu"].isdigit()


def test_the_services_reach_the_pods():
    assert STATEFUL_SET["spec"]["serviceName"] in [service["metadata"]["name"] for service in SERVICES]
    for service in SERVICES:
        assert service["spec"]["selector"] == STATEFUL_SET["spec"]["template"]["metadata"]["labels"]
        assert service["spec"]["ports"][0]["targetPort"] == SERVER["ports"][0]["name"]


def test_no_cpu_id_appears():
    assert not re.search(r"THREADS_BIND|_CPUS|--cpus|cpuset-cpus|taskset|numactl|OMP_", yaml.safe_dump(DOCUMENTS))


def test_check_can_neither_restart_a_pod_nor_take_it_out_of_the_service():
    assert "exec" not in SERVER["readinessProbe"] | SERVER["startupProbe"]
    probe = SERVER["livenessProbe"]
    assert probe["failureThreshold"] * probe["periodSeconds"] > 100 * 365 * 86400


def as_docker_options(container, empty_dir):
    (mount,) = (mount for mount in container["volumeMounts"] if mount["name"] == "numalaunch")
    security = container["securityContext"]
    return {
        "env": {item["name"]: item["value"] for item in container.get("env", ())},
        "volumes": [(str(empty_dir), mount["mountPath"], "ro" if mount.get("readOnly") else "rw")],
        "cap_drop": security["capabilities"]["drop"],
        "cap_add": security["capabilities"].get("add"),
        "read_only": security.get("readOnlyRootFilesystem", False),
        "init": POD["shareProcessNamespace"],
    }


def test_the_pod_starts_and_its_probe_spots_a_resized_cpuset(run_container, installer_image, engine_image, tmp_path):
    tmp_path.chmod(0o777)  # as the kubelet makes an emptyDir
    installer = run_container(installer_image, mem_limit="32m", **as_docker_options(INSTALLER, tmp_path))
    assert installer.exit_code() == 0, installer.stderr()

    options = as_docker_options(SERVER, tmp_path)
    server = run_container(engine_image, *SERVER["args"], entrypoint=SERVER["command"], cpuset_cpus="0-1", **options)
    report = server.report()
    assert report["argv"] == ["serve", *SERVER["args"]]
    assert report["env"]["VLLM_CPU_OMP_THREADS_BIND"] == "0"

    probe = SERVER["livenessProbe"]["exec"]["command"]
    status, output = server.exec(*probe)
    assert status == 0, output
    server.raw.update(cpuset_cpus="1")
    status, output = server.exec(*probe)
    assert (status, "cpuset-changed" in output) == (1, True), output
    status, output = server.exec(*probe[: probe.index("check")], "repin")
    assert status == 0, output
    assert server.exec(*probe)[0] == 0
    assert server.stop() == 7
