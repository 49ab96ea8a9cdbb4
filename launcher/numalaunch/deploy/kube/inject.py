"""Manifests in, manifests out, with a line about each container."""

from collections.abc import Iterator
from dataclasses import dataclass

from .documents import Document, Fields, entries, field, read_documents
from .entrypoints import Entrypoint, check_entrypoints, entrypoint_for
from .obstacles import container_obstacle, pod_obstacle, runs_the_launcher
from .pods import Pod, find_pods
from .wrapping import Wrapping, unwrap, wrap


@dataclass(frozen=True)
class Result:
    manifests: str
    report: list[str]


def inject(data: bytes, source: str, image: str, entrypoints: list[Entrypoint]) -> Result:
    """Put the launcher before each command that is known. What an earlier pass added is replaced."""
    documents = read_documents(data, source)
    pods = _pods_in(documents)
    earlier = [unwrap(pod) for pod in pods]
    check_entrypoints(pods, entrypoints)
    report: list[str] = []
    for pod, wrapped_before in zip(pods, earlier, strict=True):
        wrappings = []
        report += _init_container_lines(pod)
        for container in pod.containers:
            command, outcome = _decide(pod, container, entrypoints, wrapped_before)
            report.append(_line(pod, container, outcome))
            if command:
                wrappings.append(Wrapping(container, command))
        if wrappings:
            wrap(pod, wrappings, image)
    return _result(documents, report, source)


def remove(data: bytes, source: str) -> Result:
    """Take out all that `inject` added."""
    documents = read_documents(data, source)
    report = []
    for pod in _pods_in(documents):
        wrapped_before = unwrap(pod)
        for container in pod.containers:
            if _earlier_command(container, wrapped_before):
                report.append(_line(pod, container, "the launcher was removed"))
            else:
                report.append(_line(pod, container, "left alone: it was not injected"))
    return _result(documents, report, source)


def _pods_in(documents: list[Document]) -> list[Pod]:
    return [pod for document in documents for pod in find_pods(document.content)]


def _result(documents: list[Document], report: list[str], source: str) -> Result:
    manifests = "".join(document.written() for document in documents)
    return Result(manifests, report or [f"{source} holds no containers"])


def _decide(
    pod: Pod, container: Fields, entrypoints: list[Entrypoint], wrapped_before: list[Wrapping]
) -> tuple[list[str] | None, str]:
    """Return the command to put behind the launcher, or None to leave the container alone, and what to say."""
    if obstacle := pod_obstacle(pod) or container_obstacle(pod, container):
        return None, f"left alone: {obstacle}"

    given = entrypoint_for(pod, container, entrypoints)
    if command := field(container, "command"):
        outcome = "injected before its command"
        if given:
            outcome += ", which overrides --entrypoint"
    elif given:
        command = given.command
        outcome = "injected before the command from --entrypoint"
        if not field(container, "args"):
            outcome += "; the image's CMD no longer applies"
    elif command := _earlier_command(container, wrapped_before):
        outcome = "injected before the command from an earlier --entrypoint"
    else:
        return None, f"left alone: {_ask_for_entrypoint(pod, container)}"

    if runs_the_launcher(command):
        return None, "left alone: its command runs numalaunch already"
    return command, outcome


def _earlier_command(container: Fields, wrapped_before: list[Wrapping]) -> list[str] | None:
    return next((each.command for each in wrapped_before if each.container is container), None)


def _ask_for_entrypoint(pod: Pod, container: Fields) -> str:
    wanted = "ENTRYPOINT" if field(container, "args") else "ENTRYPOINT and CMD"
    example = f"""'{pod.name_of(container)}=["PROGRAM", ...]'"""
    return f"it has no `command`; pass its image's {wanted} as --entrypoint {example}"


def _init_container_lines(pod: Pod) -> Iterator[str]:
    for container in entries(pod.spec, "initContainers"):
        yield _line(pod, container, "left alone: it is an init container")


def _line(pod: Pod, container: Fields, outcome: str) -> str:
    """Name the container. The path is shown where an object can hold several pods."""
    place = f"{pod.kind}/{pod.owner_name}"
    steps = [str(step) for step in pod.path if step not in ("spec", "template", "jobTemplate")]
    if steps:
        place += f" ({'.'.join(steps)})"
    line = f"{place}, container {pod.name_of(container)}: {outcome}"
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
