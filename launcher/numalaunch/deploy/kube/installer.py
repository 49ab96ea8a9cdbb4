"""The init container that copies the standalone launcher from the installer image into a volume."""

from .documents import Fields, field
from .pods import Pod
from .quantities import amount

# Less than a whole CPU, or the kubelet would give it CPUs of its own, and then tie the server to their node.
_MOST = {"cpu": "500m", "memory": "256Mi"}
_NOBODY = 65534


def init_container(name: str, image: str, pod: Pod, served: Fields) -> Fields:
    """Return the init container. It takes its resources and its user from `served`, a container that is wrapped."""
    container = {
        "name": name,
        "image": image,
        "command": ["cp", "-RPf", "/numalaunch/.", "/volume/"],
        "volumeMounts": [{"name": name, "mountPath": "/volume"}],
        "securityContext": _security_context(pod, served),
    }
    if resources := _resources(pod, served):
        container["resources"] = resources
    return container


def _resources(pod: Pod, served: Fields) -> Fields:
    """Return the requests and limits that the served container has, each cut down to what a copy needs.

    With the same fields set, the pod keeps its QoS class and passes the same ResourceQuota. With none of them
    larger, it asks the scheduler for no more than before.
    """
    if pod.is_inference_service:  # KServe fills in what its containers lack, so they may well be Guaranteed
        return {"requests": _MOST, "limits": _MOST}
    resources: Fields = {}
    for section in ("requests", "limits"):
        for resource, most in _MOST.items():
            if theirs := field(served, "resources", section, resource):
                resources.setdefault(section, {})[resource] = min(theirs, most, key=amount)
    return resources


def _security_context(pod: Pod, served: Fields) -> Fields:
    """Return a context that meets the `restricted` standard by itself."""
    context: Fields = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
        "runAsNonRoot": True,
    }
    # No user is named without need, since OpenShift assigns one and refuses others. The image's own is not root.
    served_user = field(served, "securityContext", "runAsUser")
    if served_user not in (None, "0"):
        context["runAsUser"] = served_user
    elif field(pod.spec, "securityContext", "runAsUser") == "0":
        context["runAsUser"] = _NOBODY
    if not field(pod.spec, "securityContext", "seccompProfile"):
        context["seccompProfile"] = {"type": "RuntimeDefault"}
    return context
