"""The images' entrypoints, which a manifest does not show and which the user gives with --entrypoint."""

import json
import re
from dataclasses import dataclass

from ...model.errors import LaunchError
from ...model.phrases import quoted
from .documents import Fields, field
from .pods import Pod


@dataclass(frozen=True)
class Entrypoint:
    """`target` is CONTAINER or WORKLOAD/CONTAINER."""

    target: str
    command: list[str]


def entrypoint(text: str) -> Entrypoint:
    """Parse CONTAINER=JSON."""
    target, _, written = text.partition("=")
    try:
        words = json.loads(written)
    except (ValueError, RecursionError):
        words = None
    is_command = isinstance(words, list) and words and words[0] and all(isinstance(word, str) for word in words)
    if not target.strip() or not is_command:
        raise ValueError("""write CONTAINER=JSON in single quotes, such as 'server=["/app/llama-server"]'""")
    return Entrypoint(target.strip(), list(map(_literal, words)))


def _literal(word: str) -> str:
    """Escape $(NAME) and $$, which the kubelet expands in a `command` but not in an image's entrypoint."""
    return re.sub(r"\$(?=[$(])", "$$", word)


def entrypoint_for(pod: Pod, container: Fields, given: list[Entrypoint]) -> Entrypoint | None:
    """Return the last entrypoint that was given for this container. One that names the workload too comes first."""
    by_target = {each.target: each for each in given}
    return next((by_target[target] for target in _targets(pod, container) if target in by_target), None)


def check_entrypoints(pods: list[Pod], given: list[Entrypoint]) -> None:
    """Refuse an entrypoint that fits no container, or that would be put into different images."""
    containers = [(pod, container) for pod in pods for container in pod.containers]
    for each in given:
        if not any(each.target in _targets(pod, container) for pod, container in containers):
            names = ", ".join(sorted({quoted(pod.name_of(container)) for pod, container in containers}))
            raise LaunchError(
                f"--entrypoint names the container {quoted(each.target)}, which is not in the manifests; "
                f"they have {names or 'none'}"
            )
        target_by_image = {
            _repository(container): _targets(pod, container)[0]
            for pod, container in containers
            if entrypoint_for(pod, container, given) is each and not field(container, "command")
        }
        targets = sorted(set(target_by_image.values()))
        if len(targets) > 1:
            raise LaunchError(
                f"--entrypoint {quoted(each.target)} fits containers with different images; "
                f"name the workload too, as in {' or '.join(map(quoted, targets))}"
            )


def _targets(pod: Pod, container: Fields) -> tuple[str, str]:
    name = pod.name_of(container)
    return f"{pod.owner_name}/{name}", name


def _repository(container: Fields) -> str:
    """Return the image's name without its tag and digest."""
    return re.sub(r"(:[^/@]*)?(@.*)?$", "", str(field(container, "image") or ""))
