"""The calls of hooks and health checks, `numalaunch --from-hook CALL WORDS...`. They are no part of the interface.

is-engine COMMAND...   Print yes or no. A hook asks first, so that it execs only a launcher that works.
start COMMAND...       Plan an engine's real start, and become the engine.
container -- COMMAND   Launch a container's own command for the runtime. Without one, only show that a launch loads.
shares POOL COUNT      Print each worker's share for a pool's master, as JSON. A COUNT of 0 is the launch's.
health URL             Fail unless it answers 200, for an image with no other way to ask. No proxy is used.

A server that was started before an upgrade may still hold the hooks of release 0.1, which call these:

python COMMAND...        `start`, for a program that may be no engine.
shim REAL SHIM ARGS...   The same from a shim, with the paths of the real program and of the shim.
worker POOL COUNT        Set the asking worker's mask, and print the rest of its share.
counts POOL COUNT        Print the counts for an app that the master preloads.
"""

import json
import os
import shutil
from collections.abc import Mapping, Sequence

from ..command.hooks import FILTER, SHIMS, without_hooks
from ..command.wrappers import past_wrappers
from ..engines.registry import is_engine
from ..model.errors import LaunchError
from ..model.phrases import quoted
from . import workers
from .process import execute
from .run import run


def answer(call: str, words: Sequence[str], env: Mapping[str, str]) -> None:
    if call == "is-engine":
        print("yes" if _starts_a_server(words, env) else "no")
    elif call == "start":
        if env.get("_", "").startswith(SHIMS):  # bash tells a program its path
            env = {**env, "_": shutil.which(words[0], path=env.get("PATH")) or words[0]}
        run({}, words, env, by="hook")
    elif call == "container":
        if words[1:]:
            run({}, words[1:], env, by="runtime")
    elif call == "shares":
        print(json.dumps(workers.shares_for_master(words[0], int(words[1]), env)))
    elif call == "health":
        _require_health(words[0])
    elif call in ("python", "shim"):
        command = words if call == "python" else [words[0], *words[2:]]
        if _starts_a_server(command, env):
            run({}, command, env, by="hook")
        # A hook that was copied out of the zipapp does not call again once this variable holds its PID.
        execute(command, {**env, f"{FILTER}_ASKED": str(os.getpid())}, without_hooks(env).get("PATH"))
    elif call in ("worker", "counts"):
        print(json.dumps(workers.share_for_old_hook(words[0], int(words[1]), env, is_worker=call == "worker")))
    else:
        raise LaunchError(f"--from-hook has no call {quoted(call)}; restart the server with this launcher")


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
