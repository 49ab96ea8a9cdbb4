"""The calls of hooks and health checks, `numalaunch --from-hook CALL WORDS...`. They are no part of the interface.

is-engine COMMAND...         Print yes or no. A hook asks first, so that it execs only a launcher that works.
start COMMAND...             Plan an engine's real start, and become the engine.
container -- COMMAND         Launch a container's own command for the runtime. With none, only show that a launch loads.
shares POOL COUNT PID START  Print each worker's share as JSON, for the master with that PID and start time.
                             A COUNT of 0 stands for the launch's.
health URL                   Fail unless it answers 200, for an image with no other way to ask. No proxy is used.
                             Users' Compose files hold this call, so it must keep working.
"""

import json
import os
from collections.abc import Mapping, Sequence

from ..command.hooks import SHIMS
from ..command.program import find_program
from ..command.wrappers import past_wrappers
from ..engines.registry import is_engine
from ..model.errors import LaunchError
from ..model.parsers import is_true
from ..model.phrases import quoted
from .process import execute
from .run import run


def answer(call: str, words: Sequence[str], env: Mapping[str, str]) -> None:
    """Carry out one call."""
    if call == "is-engine":
        print("yes" if _starts_a_server(words, env) else "no")
    elif call == "start":
        if env.get("_", "").startswith(SHIMS):  # bash tells a program its path
            env = {**env, "_": find_program(words[0], env.get("PATH", os.defpath)) or words[0]}
        run({}, words, env, by="hook")
    elif call == "container":
        if words[1:]:
            _start_container(words[1:], env)
    elif call == "shares" and len(words) == 4:
        from . import workers  # a launch does not pay for loading it

        pool, count, pid, started = words
        master = workers.Master(int(pid), int(started))
        print(json.dumps(workers.shares_for_master(pool, int(count), master, env)))
    elif call == "health":
        _require_health(words[0])
    else:
        raise LaunchError(f"--from-hook has no such call as {quoted(call)}; restart the server with this launcher")


def _start_container(command: Sequence[str], env: Mapping[str, str]) -> None:
    """Launch the command, unless it has opted out in a way that `kube-inject` could not see, such as `envFrom`."""
    if is_true(env.get("NUMALAUNCH_DISABLE", "")):
        execute(command, env)
    run({}, command, env, by="runtime")


def _require_health(url: str) -> None:
    from http.client import HTTPConnection, HTTPException

    address, _, path = url.removeprefix("http://").partition("/")
    try:
        connection = HTTPConnection(address, timeout=30)
        connection.request("GET", f"/{path}")
        if (status := connection.getresponse().status) != 200:
            raise HTTPException(f"status {status}")
    except (OSError, ValueError, HTTPException) as error:
        raise LaunchError(f"{quoted(url)} is not healthy: {error}", status=1) from None


def _starts_a_server(command: Sequence[str], env: Mapping[str, str]) -> bool:
    return is_engine(past_wrappers(command, env)) and {"--help", "--version"}.isdisjoint(command)
