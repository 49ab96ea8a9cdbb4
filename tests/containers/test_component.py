"""docker/kustomize, built by the real Kustomize and by the older one inside kubectl."""

import copy

import kubernetes_validate
import pytest
import yaml

from support.lab import ROOT
from support.manifests import pod_of, with_component

pytestmark = pytest.mark.engine
HOOK = "/numalaunch/numalaunch.pyz/numalaunch/launch/hook"
MOUNT = {"name": "numalaunch", "mountPath": "/numalaunch"}
BUILDERS = pytest.mark.parametrize("builder", [("kustomize", "build"), ("kubectl", "kustomize")], ids=" ".join)


def workload(kind, container=None, labels=None, **pod):
    containers = [{"name": "any-name", "image": "engine", **(container or {})}, {"name": "proxy", "image": "proxy"}]
    template = {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": containers, **pod}}
    spec = {"selector": {"matchLabels": {"app": "a"}}, "template": template}
    metadata = {"name": kind.lower(), "namespace": "serving", "labels": labels or {"app": "a"}}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}


@BUILDERS
@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_a_bare_workload_gets_the_installer_and_the_hook(builder, kind):
    images = [{"name": "numalaunch-installer", "newName": "mine/numalaunch-installer"}]
    (wrapped,) = with_component([workload(kind, {"args": ["MODEL"]})], builder, images=images)
    kubernetes_validate.validate(wrapped, kubernetes_validate.utils.latest_version(), strict=True)

    (server, proxy), (installer,) = pod_of(wrapped)["containers"], pod_of(wrapped)["initContainers"]
    added = {"env": [{"name": "PYTHONPATH", "value": HOOK}], "volumeMounts": [MOUNT]}
    assert server == {"name": "any-name", "image": "engine", "args": ["MODEL"], **added}
    assert proxy == {"name": "proxy", "image": "proxy"}
    assert installer["image"].startswith("mine/numalaunch-installer:")
    assert installer["resources"]["requests"] == installer["resources"]["limits"]


@BUILDERS
def test_what_the_workload_had_is_kept(builder):
    container = {
        "command": ["sh", "-c", "vllm serve MODEL"],
        "env": [{"name": "A", "value": "1"}, {"name": "PYTHONPATH", "value": "/app:/lib"}],
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    }
    others = {"initContainers": [{"name": "fetch", "image": "fetch"}], "volumes": [{"name": "models", "emptyDir": {}}]}
    (wrapped,) = with_component([workload("Deployment", container, **others)], builder)

    expected = copy.deepcopy(container)
    expected["env"][1]["value"] = f"{HOOK}:/app:/lib"
    expected["volumeMounts"].append(MOUNT)
    assert pod_of(wrapped)["containers"][0] == {"name": "any-name", "image": "engine", **expected}
    for field, items in others.items():
        assert [item for item in pod_of(wrapped)[field] if item["name"] != "numalaunch"] == items


@BUILDERS
@pytest.mark.parametrize(
    "env",
    [
        [{"name": "PYTHONPATH", "value": ""}, {"name": "Z", "value": "a:"}],
        [{"name": "PYTHONPATH"}],
        [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
    ],
)
def test_the_working_folder_is_not_put_on_the_path(builder, env):
    for wrapped in with_component([workload(kind, {"env": env}) for kind in ("Deployment", "StatefulSet")], builder):
        found = {each["name"]: each for each in pod_of(wrapped)["containers"][0]["env"]}
        assert found == {each["name"]: each for each in [*env, {"name": "PYTHONPATH", "value": HOOK}]}


@BUILDERS
@pytest.mark.parametrize("other", [workload("Deployment", labels={"numalaunch": "off"}), workload("DaemonSet")])
def test_other_workloads_stay_as_they_are(builder, other):
    assert with_component([other], builder) == [other]


def test_the_production_stack_values_add_what_the_component_adds():
    values = yaml.safe_load((ROOT / "docker" / "production-stack-values.yaml").read_text())
    (model,) = values["servingEngineSpec"]["modelSpec"]
    pod = pod_of(with_component([workload("Deployment")])[0])
    (installer,) = pod["initContainers"]

    assert model["initContainer"] == {
        **{field: installer[field] for field in ("name", "image", "resources")},
        "extraVolumeMounts": installer["volumeMounts"],
    }
    assert (model["extraVolumes"], model["extraVolumeMounts"]) == (pod["volumes"], [MOUNT])
    assert {"name": "PYTHONPATH", "value": HOOK} in model["env"]
    assert (model["limitCPU"], model["limitMemory"]) == (model["requestCPU"], model["requestMemory"])
