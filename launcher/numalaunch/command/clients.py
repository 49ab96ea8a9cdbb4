"""Recognise the clients of container engines. A container inherits neither its client's mask nor its variables."""

import os
from collections.abc import Sequence
from itertools import dropwhile

from .program import Program
from .scripts import Scripts
from .sources import statements, words_of

_CLIENTS = ("docker", "docker-compose", "podman", "podman-compose", "nerdctl", "ctr", "crictl", "kubectl")
_STARTING = ("run", "create", "start", "exec", "up")
# Each runs a command that stands somewhere among its arguments.
_WRAPPERS = ("sudo", "doas", "taskset", "numactl")


def container_client(program: Program) -> str:
    """Return the name of the client through which this command starts something in a container, or ""."""
    return _client_in(program.words) if program.kind == "program" else ""


def final_client(scripts: Scripts) -> str:
    """Return the name of such a client that the command is, or in which its shell script ends, or ""."""
    if not scripts.is_shell:
        return container_client(scripts.program)
    last = next((line for line in reversed(statements(scripts.own_source.text)) if line.strip()), "")
    command = list(dropwhile(lambda word: word == "exec" or "=" in word, words_of(last)))
    return container_client(scripts.program) or _client_in(command)


def _client_in(words: Sequence[str]) -> str:
    """Return the name of the client that these words run to start something, or ""."""
    names = [os.path.basename(word) for word in words]
    is_wrapped = bool(names) and names[0] in _WRAPPERS
    candidates = names if is_wrapped else names[:1]
    client = next((name for name in candidates if name in _CLIENTS), "")
    return client if any(word in _STARTING for word in words) else ""
