"""Prepare a container that is being created: load its spec, apply the changes, and write it."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from ...launch.process import say
from ...model.errors import REFUSED, LaunchError
from ...model.options import OPTIONS, variable
from ...model.parsers import is_true
from .call import Call, parse_call
from .changes import ENTRY_FLAG, allow_memory_policy, mount_launcher, start_with_launcher
from .obstacles import obstacle_to_wrapping
from .spec import Spec

Change = Callable[[Spec], None]

WRAPPING: tuple[Change, ...] = (mount_launcher, start_with_launcher, allow_memory_policy)

_SANDBOX_MARKS = ("io.kubernetes.cri.container-type", "io.kubernetes.cri-o.ContainerType")
_PAUSE_COMMANDS = (["/pause"], ["/catatonit", "-P"])


def prepare_container(arguments: Sequence[str]) -> int:
    """Prepare the container that runc's arguments create, if any. Return REFUSED where it must not start."""
    call = parse_call(arguments)
    if not call.creates_a_container:
        return 0
    reason = _apply(call, _wrap)
    if not reason:
        return 0
    if _is_strict(call):
        return _refuse(call, f"the container cannot be wrapped, and NUMALAUNCH_STRICT is set: {reason}")
    say(f"numalaunch: warning: the container starts without a plan: {reason} [not-planned]")
    return 0


def _apply(call: Call, change: Change) -> str | None:
    """Make a change whole or not at all, and return the reason if it failed."""
    try:
        spec = Spec(call.bundle)
        if not _is_left_alone(spec):
            change(spec)
            spec.write()
    except (LaunchError, OSError) as error:
        return str(error)
    except Exception:
        return f"{call.bundle / 'config.json'} is not an OCI config with a command"
    return None


def _wrap(spec: Spec) -> None:
    """Put the launcher before the command, unless that would harm the container."""
    obstacle = obstacle_to_wrapping(spec)
    if not obstacle:
        for change in WRAPPING:
            change(spec)
    elif _expects_a_plan(spec):
        raise LaunchError(obstacle)


def _is_left_alone(spec: Spec) -> bool:
    has_opted_out = is_true(spec.env.get("NUMALAUNCH_DISABLE", ""))
    is_marked_sandbox = any(spec.get("annotations", mark) == "sandbox" for mark in _SANDBOX_MARKS)
    is_wrapped_already = ENTRY_FLAG in spec.command[1:4]
    return has_opted_out or is_marked_sandbox or spec.command in _PAUSE_COMMANDS or is_wrapped_already


def _expects_a_plan(spec: Spec) -> bool:
    """Return whether the container sets an option or names an engine. Any other is a bystander, and is told nothing."""
    if any(variable(spec.env, option.variable) for option in OPTIONS.values() if option.name != "quiet"):
        return True
    from ...engines.registry import STEMS  # it is slow to load, and few containers get here

    return any(word.rpartition("/")[2].partition(".")[0] in STEMS for word in spec.command)


def _is_strict(call: Call) -> bool:
    try:
        return is_true(Spec(call.bundle).env.get("NUMALAUNCH_STRICT", ""))
    except Exception:
        return False  # runc will say what is wrong with the file


def _refuse(call: Call, reason: str) -> int:
    message = f"numalaunch: {reason}"
    say(message)
    with suppress(OSError), open(call.log, "a") as log:
        print(json.dumps({"level": "error", "msg": message}), file=log)
    return REFUSED
