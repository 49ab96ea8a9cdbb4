"""Prepare a container that is being created: load its spec, apply the changes, and write it."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from ...launch.process import say
from ...model.errors import REFUSED, LaunchError
from ...model.options import OPTIONS, variable
from ...model.parsers import is_true
from ...system.reader import LiveReader
from .call import Call, parse_call
from .changes import allow_memory_policy, mount_launcher, start_with_launcher
from .cores import STORE, Host, give_cores, hold_cpuset
from .obstacles import obstacle_to_wrapping
from .spec import Spec

Change = Callable[[Spec], None]


def changes_for(host: Host) -> list[Change]:
    """Return all that is done to a new container, in order. One that fails does not keep the others from being made."""
    return [
        partial(wrap, host=host),
        partial(hold_cpuset, host=host),
        partial(give_cores, host=host),
    ]


def wrap(spec: Spec, host: Host) -> None:
    """Put the launcher before the command, unless that would harm the container."""
    obstacle = obstacle_to_wrapping(spec, host.reader)
    if obstacle and _expects_a_plan(spec):
        raise LaunchError(obstacle)
    if not obstacle:
        mount_launcher(spec)
        start_with_launcher(spec)
        allow_memory_policy(spec)


def prepare_container(arguments: Sequence[str]) -> int:
    """Prepare the container that runc's arguments create, if any. Return REFUSED where it must not start."""
    call = parse_call(arguments)
    if call.verb not in ("create", "run"):
        return 0
    try:
        spec = Spec(call.bundle)
        is_strict = is_true(spec.env.get("NUMALAUNCH_STRICT", ""))
        is_left_alone = spec.has_opted_out or spec.is_pause_container or spec.is_wrapped
    except Exception:  # runc will say what is wrong with it
        _warn(f"{call.bundle / 'config.json'} is not an OCI config with a command")
        return 0
    if is_left_alone:
        return 0

    host = Host(LiveReader(), STORE, os.getppid(), call.container)
    failures = [_apply(change, call) for change in changes_for(host)]
    reason = "; and ".join(dict.fromkeys(filter(None, failures)))
    if reason and is_strict:
        _refuse(f"the container cannot be wrapped, and NUMALAUNCH_STRICT is set: {reason}", call)
        return REFUSED
    if reason:
        _warn(reason)
    return 0


def _apply(change: Change, call: Call) -> str | None:
    """Make a change whole or not at all, and return the reason if it failed."""
    try:
        spec = Spec(call.bundle)
        change(spec)
        spec.write()
    except (LaunchError, OSError) as error:
        return str(error)
    except Exception as error:
        return f"the runtime failed on its config with {type(error).__name__}"
    return None


def _expects_a_plan(spec: Spec) -> bool:
    """Return whether the container sets an option or names an engine. Any other is a bystander, and is told nothing."""
    if any(variable(spec.env, option.variable) for option in OPTIONS.values() if option.name != "quiet"):
        return True
    from ...engines.registry import STEMS  # it is slow to load, and few containers get here

    return any(word.rpartition("/")[2].partition(".")[0] in STEMS for word in spec.command)


def _warn(reason: str) -> None:
    say(f"numalaunch: warning: the container starts without a plan: {reason} [not-planned]")


def _refuse(reason: str, call: Call) -> None:
    message = f"numalaunch: {reason}"
    say(message)
    with suppress(OSError), open(call.log, "a") as log:
        print(json.dumps({"level": "error", "msg": message}), file=log)
