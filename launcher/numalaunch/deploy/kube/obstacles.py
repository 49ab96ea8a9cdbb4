"""The reasons to leave a pod or a container alone. Each is a phrase that says what to do about it."""

from pathlib import PurePosixPath

from ...model.parsers import is_true
from .documents import MERGE_KEY, Fields, entries, field
from .pods import Pod, is_rewritten_by_ray, why_no_init_container
from .quantities import amount

# The runtime leaves a container alone below the same two limits.
_LEAST_MEMORY = "32Mi"
_LEAST_CPU = "200m"  # below it, the launcher's own start takes seconds
_LEAST_STORAGE = "128Mi"  # the copy of the launcher counts against a pod's limit, which evicts it
_DISABLE = "NUMALAUNCH_DISABLE"


def pod_obstacle(pod: Pod) -> str | None:
    """Return why none of the pod's containers may be wrapped, or None."""
    if pod.metadata("labels", "numalaunch") == "off":
        return "it is labelled numalaunch=off"
    if _is_for_windows(pod):
        return "it is a Windows pod"
    if field(pod.spec, "runtimeClassName") == "numalaunch":
        return "its runtime class places it already"
    storage = sum(_limit(container, "ephemeral-storage") for container in pod.containers)
    if 0 < storage < amount(_LEAST_STORAGE):
        return f"the pod's ephemeral-storage limit has no room for the launcher; raise it to {_LEAST_STORAGE}"
    return why_no_init_container(pod) or _unusable_list(pod.spec, "containers", "initContainers", "volumes")


def container_obstacle(pod: Pod, container: Fields) -> str | None:
    """Return why this container may not be wrapped, whether or not its command is known, or None."""
    if is_true(_variable(container, _DISABLE)):
        return f"it sets {_DISABLE}"
    if unusable := _unusable_list(container, "command", "args", "volumeMounts"):
        return unusable
    for key in ("command", "args"):
        if not all(isinstance(word, str) for word in field(container, key) or []):
            return f"its `{key}` holds more than words; put each in quotes"
    if is_rewritten_by_ray(pod, container):
        return "KubeRay writes its command; give it a `command` that runs `ray start`"
    for resource, least in (("memory", _LEAST_MEMORY), ("cpu", _LEAST_CPU)):
        limit = _limit(container, resource) or _limit(pod.spec, resource)
        if 0 < limit < amount(least):
            return f"its {resource} limit is below the {least} that the launcher needs"
    if _may_need_file_capabilities(pod, container) and not _variable(container, _DISABLE):
        return (
            "behind the launcher, its program would lose any file capabilities; "
            f'if it has none, set {_DISABLE} to "0" in its env'
        )
    return None


def runs_the_launcher(command: list[str]) -> bool:
    """Return whether a command starts numalaunch itself, perhaps behind `env`, `tini` or a Python."""
    return any(PurePosixPath(word).name in ("numalaunch", "numalaunch.pyz") for word in command[:5])


def _is_for_windows(pod: Pod) -> bool:
    systems = (field(pod.spec, "os", "name"), field(pod.spec, "nodeSelector", "kubernetes.io/os"))
    if any(systems):
        return "windows" in systems
    if any(field(part, "securityContext", "windowsOptions") for part in (pod.spec, *pod.containers)):
        return True
    required = field(pod.spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    return any(
        rule.get("key") == "kubernetes.io/os" and rule.get("operator") == "In" and "windows" in rule.get("values", ())
        for term in entries(required, "nodeSelectorTerms")
        for rule in entries(term, "matchExpressions")
    )


def _unusable_list(mapping: Fields, *keys: str) -> str | None:
    for key in keys:
        if not isinstance(field(mapping, key), list | None):
            return f"its `{key}` is not a list"
        if field(mapping, MERGE_KEY, key) is not None:
            return f"readers of YAML disagree on its `{key}`; move `{MERGE_KEY}` above that key"
    return None


def _limit(part: Fields, resource: str) -> float:
    return amount(field(part, "resources", "limits", resource))


def _variable(container: Fields, name: str) -> str:
    values = {str(entry.get("name")): field(entry, "value") for entry in entries(container, "env")}
    return str(values.get(name) or "")


def _security_setting(pod: Pod, container: Fields, key: str) -> str:
    """Return a field of the container's security context, or else of the pod's, or "" if neither has it."""
    return str(field(container, "securityContext", key) or field(pod.spec, "securityContext", key) or "")


def _may_need_file_capabilities(pod: Pod, container: Fields) -> bool:
    """Return whether it adds a capability that it can use only through its program's file, as for port 80.

    Without privilege escalation, only the first program of a container that is not root gets those.
    SYS_NICE is added for what it unlocks in the seccomp profile, which holds for every program.
    """
    added = field(container, "securityContext", "capabilities", "add") or []
    adds_capability = any(not str(name).endswith("SYS_NICE") for name in added)
    cannot_escalate = _security_setting(pod, container, "allowPrivilegeEscalation").lower() in ("false", "no", "off")
    is_root = _security_setting(pod, container, "runAsUser") == "0"
    return adds_capability and cannot_escalate and not is_root
