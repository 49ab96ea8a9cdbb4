"""Recognise the clients of container engines. A container inherits neither its client's mask nor its variables."""

import os

from .program import Program

_CLIENTS = ("docker", "docker-compose", "podman", "podman-compose", "nerdctl", "ctr", "crictl", "kubectl")
_STARTING = ("run", "create", "start", "exec", "up")
_AS_ROOT = ("sudo", "doas")


def container_client(program: Program) -> str:
    """Return the name of the client through which this command starts something in a container, or ""."""
    if program.kind != "program":
        return ""
    names = [os.path.basename(word) for word in program.words]
    candidates = names if program.name in _AS_ROOT else names[:1]
    client = next((name for name in candidates if name in _CLIENTS), "")
    return client if any(word in _STARTING for word in program.words) else ""
