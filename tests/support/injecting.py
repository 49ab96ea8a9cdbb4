"""Small manifests for the tests of `kube-inject`, and the command's work without a new process."""

from dataclasses import dataclass

import yaml

from numalaunch.deploy.kube import inject as command
from numalaunch.deploy.kube.entrypoints import entrypoint

INSTALLER = "registry.example/numalaunch-installer:1"
LAUNCHER = ["/numalaunch/numalaunch", "--from-runtime"]


def server(**fields):
    """Return a container. A field that is given as `...` is left out."""
    container = {"name": "server", "image": "llama:1", "command": ["llama-server"], **fields}
    return {key: value for key, value in container.items() if value is not ...}


def template(*containers, **spec):
    return {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": list(containers or [server()]), **spec}}


def resource(api_version, kind, spec, **metadata):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "app", **metadata}, "spec": spec}


def deployment(*containers, **spec):
    selector = {"matchLabels": {"app": "a"}}
    return resource("apps/v1", "Deployment", {"selector": selector, "template": template(*containers, **spec)})


@dataclass(frozen=True)
class Output:
    text: str
    report: list

    @property
    def objects(self):
        return [document for document in yaml.safe_load_all(self.text) if document]

    @property
    def pod(self):
        return self.objects[0]["spec"]["template"]["spec"]


def inject(manifests, *entrypoints, installer=INSTALLER):
    result = command.inject(_as_bytes(manifests), "app.yaml", installer, list(map(entrypoint, entrypoints)))
    return Output(result.manifests, result.report)


def remove(manifests):
    result = command.remove(_as_bytes(manifests), "app.yaml")
    return Output(result.manifests, result.report)


def _as_bytes(manifests):
    if isinstance(manifests, dict):
        manifests = yaml.safe_dump(manifests, sort_keys=False)
    return manifests.encode() if isinstance(manifests, str) else manifests
