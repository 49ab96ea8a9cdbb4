"""Which objects `kube-inject` finds pods in, and which it leaves alone."""

import kubernetes_validate
import pytest
import yaml

from support.injecting import LAUNCHER, deployment, inject, remove, resource, server, template

SELECTOR = {"selector": {"matchLabels": {"app": "a"}}}
JOB = {"template": template(restartPolicy="Never")}
KSERVE = "serving.kserve.io/v1beta1"
RAY_START = server(command=["bash", "-c"], args=["ray start --head --block"])

BUILT_IN = [
    deployment(),
    resource("v1", "Pod", template()["spec"]),
    resource("apps/v1", "StatefulSet", {**SELECTOR, "serviceName": "a", "template": template()}),
    resource("apps/v1", "DaemonSet", {**SELECTOR, "template": template()}),
    resource("batch/v1", "Job", JOB),
    resource("batch/v1", "CronJob", {"schedule": "@daily", "jobTemplate": {"spec": JOB}}),
    {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "app"}, "template": template()},
]
LEADER_AND_WORKER = {"leaderWorkerTemplate": {"leaderTemplate": template(), "workerTemplate": template()}}
DECODE_AND_PREFILL = {"template": template()["spec"], "prefill": {"template": template()["spec"]}}
OTHERS = [
    (2, {"apiVersion": "v1", "kind": "List", "items": BUILT_IN[:2]}),
    (2, resource("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", LEADER_AND_WORKER)),
    (1, resource(KSERVE, "InferenceService", {"predictor": template()["spec"]})),
    (1, resource(KSERVE, "InferenceService", {"predictor": {"model": {"command": ["llama-server"]}}})),
    (2, resource(KSERVE, "LLMInferenceService", DECODE_AND_PREFILL)),
    (1, resource("ray.io/v1", "RayCluster", {"workerGroupSpecs": [{"template": template(RAY_START)}]})),
    (1, resource("serving.knative.dev/v1", "Service", {"template": template(initContainers=[])})),
    (1, resource("example.com/v1", "Unknown", {"roles": [{"template": template()}]})),
    (1, resource("example.com/v1", "Unknown", {"podSpec": template()["spec"]})),
    (1, resource("example.com/v1", "Unknown", template(initContainers=[])["spec"])),
]


def kind_of(value):
    return value.get("kind") if isinstance(value, dict) else None


@pytest.mark.parametrize(("pods", "given"), [*((1, each) for each in BUILT_IN), *OTHERS], ids=kind_of)
def test_each_pod_is_injected_once_and_can_be_restored(pods, given):
    output = inject(given)

    assert output.text.count("--from-runtime") == output.text.count("emptyDir") == pods
    assert sum("injected before its command" in line for line in output.report) == pods
    assert inject(output.text).text == output.text
    assert remove(output.text).objects == [given]


@pytest.mark.parametrize("given", BUILT_IN, ids=kind_of)
def test_the_strict_schema_accepts_the_result(given):
    version = kubernetes_validate.utils.latest_version()
    assert version.startswith(kubernetes_validate.validate(inject(given).objects[0], version, strict=True))


def in_mode(mode):
    annotations = {"serving.kserve.io/deploymentMode": mode}
    return resource(KSERVE, "InferenceService", {"predictor": template()["spec"]}, annotations=annotations)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (resource(KSERVE, "ServingRuntime", template()["spec"]), "inject the InferenceService"),
        (resource(KSERVE, "ClusterServingRuntime", template()["spec"]), "takes no init container"),
        (in_mode("ModelMesh"), "takes no init container"),
        (in_mode("Serverless"), "kubernetes.podspec-init-containers"),
        (resource("serving.knative.dev/v1", "Service", {"template": template()}), "kubernetes.podspec-init-containers"),
        (resource("example.com/v1", "Unknown", template()["spec"]), "add `initContainers: []`"),
        (resource("ray.io/v1", "RayCluster", {"headGroupSpec": {"template": template()}}), "KubeRay writes"),
        (resource("apps/v1", "Deployment", {"template": template()}, labels={"numalaunch": "off"}), "numalaunch=off"),
    ],
    ids=kind_of,
)
def test_a_kind_that_cannot_take_it_is_left_alone_with_the_reason(given, reason):
    output = inject(given)
    assert output.text == yaml.safe_dump(given, sort_keys=False)
    assert [reason in line and "left alone" in line for line in output.report] == [True]


@pytest.mark.parametrize(
    "given",
    [
        resource("apiextensions.k8s.io/v1", "CustomResourceDefinition", {"default": template()}),
        {"apiVersion": "v1", "kind": "ConfigMap", "data": {"pod.yaml": yaml.safe_dump(deployment())}},
        resource("kyverno.io/v1", "ClusterPolicy", {"rules": [{"validate": {"pattern": template()}}]}),
        resource("example.com/v1", "Unknown", {}) | {"status": {"template": template()}},
        {"template": template()},
    ],
    ids=kind_of,
)
def test_what_only_looks_like_a_pod_is_not_touched(given):
    output = inject(given)
    assert (output.objects, output.report) == ([given], ["app.yaml holds no containers"])


def test_a_kserve_model_takes_an_entrypoint_and_may_be_guaranteed_by_its_runtime():
    given = resource(KSERVE, "InferenceService", {"predictor": {"model": {"modelFormat": {"name": "gguf"}}}})
    predictor = inject(given, 'kserve-container=["llama-server"]').objects[0]["spec"]["predictor"]

    resources = predictor["initContainers"][0]["resources"]
    assert predictor["model"]["command"] == [*LAUNCHER, "llama-server"]
    assert resources["requests"] == resources["limits"] == {"cpu": "500m", "memory": "256Mi"}


def test_a_line_tells_the_pods_of_one_object_apart():
    assert inject(OTHERS[1][1]).report == [
        f"LeaderWorkerSet/app (leaderWorkerTemplate.{role}Template), container server: injected before its command"
        for role in ("leader", "worker")
    ]
