"""What `bench` and `autotune` are told, and the checks of it that need no plan."""

import resource
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit, urlunsplit

from ..command.wrappers import see_through
from ..engines.registry import all_engines, is_engine
from ..model.errors import NOT_FOUND, LaunchError
from ..model.options import OPTIONS, Given
from ..model.phrases import quoted
from ..model.redact import redact_command, redact_text
from ..replicas import nginx
from ..replicas.count import Count
from ..replicas.secrets import flag_value
from ..replicas.shares import require_command
from .load import Load
from .results.stored import Mode

_MOST_WORDS_IN_A_ROUND = 1 << 24
_SPARE_FILES = 256
_TIME_BUDGET = 600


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
    force: bool
    as_json: bool

    @property
    def server_env(self) -> dict[str, str]:
        """Return the servers' environment. The settings go as flags instead, since their file may be a pipe."""
        return {name: value for name, value in self.env.items() if name != OPTIONS["settings"].variable}

    @property
    def description(self) -> str:
        """Say what is measured, without its secrets."""
        return shlex.join(redact_command(self.command))

    def check_command(self) -> None:
        require_command(self.command)
        if not any("{port}" in word for word in self.command):
            raise LaunchError("the command has no {port}; put it where each replica's port goes, as in --port {port}")
        require_program(self.command[0], "the command")
        find_nginx(self.nginx)

    def check_load(self) -> None:
        load = self.load
        if not load.own and load.requests * load.prompt_words > _MOST_WORDS_IN_A_ROUND:
            raise LaunchError(
                f"{load.requests} from --requests and {load.prompt_words} from --prompt-words make over "
                f"{_MOST_WORDS_IN_A_ROUND:,} words in a round; lower one of them, and raise --rounds"
            )
        if load.rate:
            _allow_connections(load.requests, "--requests")
        else:
            _allow_connections(load.concurrency, "--concurrency")

    def key_for(self, command: Sequence[str], env: Mapping[str, str]) -> str | None:
        """Return the API key to send: the user's, or else the one that a server started like this will ask for."""
        program = see_through(command, env, is_engine)
        its_own_first = sorted(all_engines(), key=lambda engine: not engine.recognises(program))
        variables = (env.get(name) for engine in its_own_first for name in engine.serving.key_variables)
        key = self.api_key or flag_value(command, "--api-key") or next(filter(None, variables), None)
        if key and not (key.isascii() and key.isprintable()):
            raise LaunchError(
                "the API key holds a line break or a character outside ASCII; give a plain one in --api-key"
            )
        return key


@dataclass(frozen=True)
class TuneRequest(Request):
    out: str
    replicas: int | None
    max_first_token: float | None
    max_between_tokens: float | None
    max_starts: int
    time_budget: float


@dataclass(frozen=True)
class BenchRequest(Request):
    out: str | None
    replicas: Count | None
    compose: str | None
    url: str | None
    own_arms: Sequence[str]
    without_default: bool
    interleave: bool
    precision: float | None
    time_budget: float | None
    port: int | None

    @property
    def takes_turns(self) -> bool:
        return self.interleave or self.precision is not None

    @property
    def seconds_for_precision(self) -> float:
        return self.time_budget or _TIME_BUDGET

    @property
    def mode(self) -> Mode:
        if self.url is not None:
            return "url"
        return "local" if self.compose is None else "compose"

    @property
    def description(self) -> str:
        if self.url is not None:
            return redact_text(base_url(self.url).removesuffix("/v1"))
        if self.compose is not None:
            return self.compose
        return super().description

    def check(self) -> None:
        self._require_one_target()
        if self.without_default and not self.own_arms:
            raise LaunchError("--without-default leaves the plan nothing to be compared with; add an --arm")
        self.check_load()
        if self.time_budget and not self.precision:
            raise LaunchError("--time-budget limits the rounds that --precision adds; give both, or set --rounds")

    def _require_one_target(self) -> None:
        for_local: dict[str, object] = {
            "a command": self.command,
            "--replicas": self.replicas,
            "--arm": self.own_arms,
            "--nginx": self.nginx,
            **{f"--{name}": given.text for name, given in self.flags.items() if name != "quiet"},
            "--without-default": self.without_default,
        }
        for_started = {
            "--compose": self.compose,
            "--port": self.port,
            "--interleave": self.interleave,
            "--precision": self.precision,
        }
        if self.url is not None:
            _refuse_beside("--url", {**for_local, **for_started})
        elif self.compose is not None:
            _refuse_beside("--compose", for_local)
        elif not (self.replicas or self.command):
            raise LaunchError("say what to measure: --replicas N -- COMMAND, --compose DIR or --url URL")


def _refuse_beside(chosen: str, others: Mapping[str, object]) -> None:
    """Raise if any of the other options has a value."""
    if given := [name for name, value in others.items() if value]:
        raise LaunchError(f"{chosen} does not go with {' or '.join(given)}; leave one of them out")


def base_url(text: str) -> str:
    """Return the URL from --url, with a scheme and without a closing slash."""
    try:
        parts = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
    except ValueError:
        valid = False
    if not valid:
        raise LaunchError(f"{quoted(redact_text(text))} from --url is not valid: write one like http://127.0.0.1:8080")
    if parts.username is not None:
        raise LaunchError("the URL from --url holds a user name; leave it out, and pass the key with --api-key")
    return urlunsplit((parts.scheme, parts.netloc, parts.path.rstrip("/"), "", ""))


def find_nginx(given: str | None) -> str:
    found = shutil.which(given) if given else nginx.installed()
    if not found:
        where = f"{quoted(given)} from --nginx is not a program" if given else "nginx is not installed"
        raise LaunchError(f"{where}; install it (apt install nginx-light, dnf install nginx), or name it with --nginx")
    return found


def require_program(word: str, source: str) -> None:
    differs_by_replica = "{replica}" in word
    if not differs_by_replica and not shutil.which(word):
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
