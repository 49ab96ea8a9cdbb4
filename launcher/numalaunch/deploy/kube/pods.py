"""Find the pod specs in objects of any kind, and know what each kind does with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .documents import Fields, entries, field

Path = tuple[str | int, ...]

# What looks like a pod in these is a schema, a pattern or data.
_KINDS_WITHOUT_PODS = ("ConfigMap", "Secret", "CustomResourceDefinition", "ControllerRevision")
_GROUPS_WITHOUT_PODS = ("kyverno.io", "gatekeeper.sh", "kustomize.config.k8s.io")
_FIELDS_WITHOUT_PODS = ("metadata", "status")

_KSERVE = "serving.kserve.io"
_KSERVE_KINDS_WITH_PODS = ("InferenceService", "LLMInferenceService", "LLMInferenceServiceConfig")
# Each of these fields of a predictor is a container, which KServe lays over that of a ServingRuntime.
_KSERVE_MODEL_FIELDS = (
    *("model", "huggingface", "lightgbm", "onnx", "paddle", "pmml"),
    *("pytorch", "sklearn", "tensorflow", "triton", "xgboost"),
)
_KSERVE_MODEL_CONTAINER = "kserve-container"


@dataclass(frozen=True)
class Pod:
    """A pod spec, with the object that holds it, the path to it there, and the mapping just above it."""

    owner: Fields
    path: Path
    template: Fields
    spec: Fields

    @property
    def kind(self) -> str:
        return str(self.owner["kind"])

    @property
    def group(self) -> str:
        return _group(self.owner)

    @property
    def owner_name(self) -> str:
        return str(field(self.owner, "metadata", "name") or field(self.owner, "metadata", "generateName") or "")

    @property
    def is_inference_service(self) -> bool:
        return (self.group, self.kind) == (_KSERVE, "InferenceService")

    @property
    def containers(self) -> list[Fields]:
        containers = entries(self.spec, "containers")
        if self.is_inference_service and self.path == ("spec", "predictor"):
            models = [field(self.spec, key) for key in _KSERVE_MODEL_FIELDS]
            return [*(model for model in models if isinstance(model, dict)), *containers]
        return containers

    def name_of(self, container: Fields) -> str:
        unnamed = _KSERVE_MODEL_CONTAINER if self.is_inference_service else "(unnamed)"
        return str(field(container, "name") or unnamed)

    def metadata(self, section: str, key: str) -> str:
        """Return a label or an annotation of the pod's template, or else of its owner, in lower case."""
        value = field(self.template, "metadata", section, key) or field(self.owner, "metadata", section, key)
        return str(value or "").lower()


def find_pods(content: Any) -> Iterator[Pod]:
    """Yield everything in a document that has containers, whether or not it can take the launcher."""
    return _search(content, owner={}, path=(), parent={})


def _search(value: Any, owner: Fields, path: Path, parent: Fields) -> Iterator[Pod]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _search(item, owner, (*path, index), parent)
    if not isinstance(value, dict):
        return
    if _is_object(value):  # also an item of a List, or an object inside another
        if value["kind"] in _KINDS_WITHOUT_PODS or _group(value).endswith(_GROUPS_WITHOUT_PODS):
            return
        owner = value
        path = ()
    if owner and (pod := Pod(owner, path, parent, value)).containers:
        yield pod
    for key, item in value.items():
        if key not in _FIELDS_WITHOUT_PODS:
            yield from _search(item, owner, (*path, key), value)


def _is_object(value: Fields) -> bool:
    return isinstance(field(value, "apiVersion"), str) and isinstance(field(value, "kind"), str)


def _group(value: Fields) -> str:
    return str(value["apiVersion"]).rpartition("/")[0]


def why_no_init_container(pod: Pod) -> str | None:
    """Return why an init container cannot be added, or None if it can.

    The API server drops a field that a kind lacks, and the command would then name a launcher that nothing copied.
    """
    if pod.group == _KSERVE and pod.kind.endswith("ServingRuntime"):
        return f"a {pod.kind} takes no init container; inject the InferenceService that uses it"
    kserve_mode = pod.metadata("annotations", f"{_KSERVE}/deploymentMode")
    if kserve_mode == "modelmesh":
        return "ModelMesh takes no init container"
    if isinstance(pod.spec.get("initContainers"), list):
        return None
    if pod.group == "serving.knative.dev" or kserve_mode in ("serverless", "knative"):
        return (
            "Knative takes no init container by default; enable its kubernetes.podspec-init-containers, "
            "and add `initContainers: []` to this spec"
        )
    if _is_whole_pod_spec(pod):
        return None
    return f"{pod.kind} is not known to take an init container here; if it does, add `initContainers: []` to this spec"


def _is_whole_pod_spec(pod: Pod) -> bool:
    if pod.group == _KSERVE:
        return pod.kind in _KSERVE_KINDS_WITH_PODS
    if pod.path in ((), ("spec",)):
        return (pod.group, pod.kind) == ("", "Pod")
    key = str(pod.path[-1]).lower()
    return key == "spec" or key.endswith("podspec")


def is_rewritten_by_ray(pod: Pod, container: Fields) -> bool:
    """Return whether KubeRay will make the container's command the first part of a shell line of its own."""
    if pod.group != "ray.io" or container is not pod.containers[0] or "submitterPodTemplate" in pod.path:
        return False
    if pod.metadata("annotations", "ray.io/overwrite-container-cmd") == "true":
        return False
    words = [*(field(container, "command") or []), *(field(container, "args") or [])]
    return "ray start" not in " ".join(words)
