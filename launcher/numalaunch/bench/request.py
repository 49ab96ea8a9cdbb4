"""What `bench` and `autotune` are both told, and the checks of it."""

from __future__ import annotations

import resource
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..engines.registry import all_engines
from ..model.errors import NOT_FOUND, LaunchError
from ..model.options import OPTIONS, Given
from ..model.phrases import quoted
from ..replicas import nginx
from ..replicas.secrets import flag_value, secrets_in
from ..replicas.shares import require_command
from .load.generate import Load

_MOST_WORDS_IN_A_ROUND = 1 << 24
_SPARE_FILES = 256


@dataclass(frozen=True)
class Request:
    """What `bench` and `autotune` are both told."""

    command: Sequence[str]
    flags: Mapping[str, Given]
    env: Mapping[str, str]
    load: Load
    nginx: str | None
    health_path: str | None
    start_timeout: float
    api_key: str | None

    @property
    def server_env(self) -> dict[str, str]:
        """The servers' environment. It lacks the settings, which go as flags since their file may be a pipe."""
        return {name: value for name, value in self.env.items() if name != OPTIONS["settings"].variable}

    def check_command(self) -> None:
        require_command(self.command)
        if not any("{port}" in word for word in self.command):
            raise LaunchError("the command has no {port}; put it where each replica's port goes, as in --port {port}")
        require_program(self.command[0], "the command")
        find_nginx(self.nginx)

    def check_load(self) -> None:
        load = self.load
        if load.requests * load.prompt_words > _MOST_WORDS_IN_A_ROUND:
            raise LaunchError(
                f"{load.requests} from --requests and {load.prompt_words} from --prompt-words make over "
                f"{_MOST_WORDS_IN_A_ROUND:,} words in a round; lower one of them, and raise --rounds"
            )
        if load.rate:
            _allow_connections(load.requests, "--requests")
        else:
            _allow_connections(load.concurrency, "--concurrency")

    def key_for(self, command: Sequence[str], env: Mapping[str, str]) -> str | None:
        """The API key to send: the user's, or else the one that a server started like this will ask for."""
        variables = (env.get(name) for engine in all_engines() for name in engine.key_variables)
        key = self.api_key or flag_value(command, "--api-key") or next(filter(None, variables), None)
        if key and not (key.isascii() and key.isprintable()):
            raise LaunchError(
                "the API key holds a line break or a character outside ASCII; give a plain one in --api-key"
            )
        return key

    def secrets(self, commands: Sequence[Sequence[str]], env: Mapping[str, str]) -> list[str]:
        return secrets_in([*commands, ["--api-key", self.api_key] if self.api_key else []], env)


def find_nginx(given: str | None) -> str:
    found = shutil.which(given) if given else nginx.installed()
    if not found:
        where = f"{quoted(given)} from --nginx is not a program" if given else "nginx is not installed"
        raise LaunchError(f"{where}; install it (apt install nginx-light, dnf install nginx), or name it with --nginx")
    return found


def require_program(word: str, source: str) -> None:
    if "{replica}" not in word and not shutil.which(word):
        raise LaunchError(
            f"{quoted(word)} from {source} is not a program on PATH; install it or fix the name", NOT_FOUND
        )


def _allow_connections(count: int, source: str) -> None:
    """Raise the limit on open files, or the client's own lack of them would count as the server's failures."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _SPARE_FILES
    if 0 <= hard < needed:
        raise LaunchError(f"{count} from {source} needs {needed} open files, and ulimit -n allows {hard}; lower it")
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
