"""Add the launcher to a pod spec, and take it out again.

The init container carries a receipt in one variable, since some kinds have no place for a pod's annotations. It is
a JSON object that says which commands came from --entrypoint, and which lists were there but empty:

    {"entrypoints": ["server"], "empty": {"volumes": [], "server.command": null}}
"""

import itertools
import json
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ...model.errors import LaunchError
from .documents import Fields, entries, field, from_python
from .installer import init_container
from .pods import Pod

_RECEIPT = "ADDED_BY_NUMALAUNCH"
_FROM_RUNTIME = "--from-runtime"


@dataclass(frozen=True)
class Wrapping:
    """A container, and the command that goes behind the launcher."""

    container: Fields
    command: list[str]


def wrap(pod: Pod, wrappings: list[Wrapping], image: str) -> None:
    """Add the volume and the init container, and put the launcher before each of these commands."""
    name = _free_name(pod)
    entrypoints = []
    empty = _empty_lists(pod.spec, "", "initContainers", "volumes")
    for wrapping in wrappings:
        container = wrapping.container
        if not field(container, "command"):
            entrypoints.append(pod.name_of(container))
        empty |= _empty_lists(container, f"{pod.name_of(container)}.", "command", "volumeMounts")
        folder = _free_folder(container, wrapping.command)
        container["command"] = from_python([f"{folder}/numalaunch", _FROM_RUNTIME, *wrapping.command])
        _append(container, "volumeMounts", {"name": name, "mountPath": folder, "readOnly": True})

    installer = init_container(name, image, pod, wrappings[0].container)
    installer["env"] = [{"name": _RECEIPT, "value": json.dumps({"entrypoints": entrypoints, "empty": empty})}]
    _append(pod.spec, "initContainers", installer)
    _append(pod.spec, "volumes", {"name": name, "emptyDir": {}})


def unwrap(pod: Pod) -> list[Wrapping]:
    """Undo `wrap`, if it was done, and return what it had wrapped."""
    installer = next((each for each in entries(pod.spec, "initContainers") if _receipt_text(each)), None)
    if not installer:
        return []
    entrypoints, empty = _read_receipt(pod, installer)
    name = installer.get("name")
    wrappings = []
    for container in pod.containers:
        prefix = f"{pod.name_of(container)}."
        mount = next((each for each in entries(container, "volumeMounts") if each.get("name") == name), None)
        if not mount:
            continue
        _drop(container, "volumeMounts", name, empty, prefix)
        command = field(container, "command")
        if not isinstance(command, list) or command[:2] != [f"{mount.get('mountPath')}/numalaunch", _FROM_RUNTIME]:
            continue  # someone has replaced the command since
        wrappings.append(Wrapping(container, command[2:]))
        own_command = [] if pod.name_of(container) in entrypoints else command[2:]
        _restore(container, "command", own_command, empty, prefix)
    _drop(pod.spec, "initContainers", name, empty, "")
    _drop(pod.spec, "volumes", name, empty, "")
    return wrappings


def _receipt_text(container: Fields) -> Any:
    return next((field(entry, "value") for entry in entries(container, "env") if entry.get("name") == _RECEIPT), None)


def _read_receipt(pod: Pod, installer: Fields) -> tuple[list[str], Fields]:
    try:
        receipt = json.loads(_receipt_text(installer))
        return list(receipt["entrypoints"]), dict(receipt["empty"])
    except (ValueError, LookupError, TypeError):
        raise LaunchError(
            f"{_RECEIPT} in the init container of {pod.kind} {pod.owner_name!r} has been changed; "
            "start again from the manifest as it was before kube-inject"
        ) from None


def _free_name(pod: Pod) -> str:
    """Return a name for both the volume and the init container. A StatefulSet's claims are volumes too."""
    named = [*pod.containers, *entries(pod.spec, "initContainers"), *entries(pod.spec, "volumes")]
    named += [mount for container in pod.containers for mount in entries(container, "volumeMounts")]
    taken = [entry.get("name") for entry in named]
    taken += [field(claim, "metadata", "name") for claim in entries(pod.owner, "spec", "volumeClaimTemplates")]
    numbered = (f"numalaunch-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain(["numalaunch"], numbered) if name not in taken)


def _free_folder(container: Fields, command: list[str]) -> str:
    """Return a mount point that hides neither another mount nor anything of the image that the container names."""
    mounted = [PurePosixPath("/", str(mount.get("mountPath"))) for mount in entries(container, "volumeMounts")]
    mentions = json.dumps([command, *(container.get(key) for key in ("args", "env", "workingDir"))])
    numbered = (f"/.numalaunch-{number}" for number in itertools.count(2))
    return next(
        folder
        for folder in itertools.chain(["/numalaunch", "/.numalaunch"], numbered)
        if folder not in mentions and not any(path.is_relative_to(folder) for path in mounted)
    )


def _empty_lists(mapping: Fields, prefix: str, *keys: str) -> Fields:
    return {prefix + key: field(mapping, key) for key in keys if key in mapping and not field(mapping, key)}


def _append(mapping: Fields, key: str, entry: Fields) -> None:
    mapping[key] = [*(field(mapping, key) or []), from_python(entry)]


def _drop(mapping: Fields, key: str, name: object, empty: Fields, prefix: str) -> None:
    others = [entry for entry in field(mapping, key) or [] if field(entry, "name") != name]
    _restore(mapping, key, others, empty, prefix)


def _restore(mapping: Fields, key: str, items: list[Any], empty: Fields, prefix: str) -> None:
    """Set a list. One that has become empty is again missing, null or `[]`, as it was at first."""
    if items:
        mapping[key] = items
    elif prefix + key in empty:
        mapping[key] = from_python(empty[prefix + key])
    else:
        mapping.pop(key, None)
