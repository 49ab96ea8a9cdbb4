"""Where a server's command and variables tell it to listen."""

import re
import shlex
from collections.abc import Sequence
from typing import Literal

from ..engines.base import Engine
from ..model.errors import LaunchError
from ..model.options import Given, variable
from ..replicas.secrets import flag_value
from ..replicas.values import port

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[?::1\]?")
_SHELL = re.compile(r"(.*/)?(ba|da|z|a)?sh")
_HOST_AND_PORT = re.compile(r"(?:https?://)?(?P<host>\[[^]]*\]|[^:/]*)(?::(?P<port>[^/]*))?/?")


def given_host(engine: Engine) -> Given | None:
    return _given(engine, engine.serving.host_flags, engine.serving.host_variable, "host")


def given_port(engine: Engine) -> Given | None:
    return _given(engine, engine.serving.port_flags, engine.serving.port_variable, "port")


def is_loopback(host: str) -> bool:
    return bool(_LOOPBACK.fullmatch(host))


def port_of(engine: Engine) -> int:
    given = given_port(engine)
    if given is None or given.text == "{port}":
        return engine.serving.port
    try:
        return port(given.text)
    except ValueError:
        raise LaunchError(f"{given} is no port; name the server's port with --server-port") from None


def listening_on(engine: Engine, host: str, port: int, set_port: bool) -> tuple[list[str], dict[str, str]]:
    """Return the arguments and variables that set a host, and perhaps a port. Both are empty if nothing can."""
    serving = engine.serving
    if serving.port_variable and serving.port_variable == serving.host_variable:
        return [], {serving.port_variable: f"{host}:{port}"}
    is_plain_command = words_of(engine) == list(engine.program.typed) and engine.recognises(engine.program)
    can_add = is_plain_command and not serving.has_other_ports
    if shared_flags := [flag for flag in serving.host_flags if flag in serving.port_flags]:
        if not can_add:
            return [], {}
        return [shared_flags[0], f"{host}:{port}"], {}

    wanted = [(serving.host_flags, serving.host_variable, host)]
    if set_port:
        wanted.append((serving.port_flags, serving.port_variable, str(port)))
    words = []
    variables = {}
    for flags, name, value in wanted:
        if name:
            variables[name] = value
        elif flags and can_add:
            words += [flags[0], value]
    return words, variables


def _given(engine: Engine, flags: Sequence[str], name: str, part: Literal["host", "port"]) -> Given | None:
    """Return the host or the port from the first of these flags that was typed, or else from the variable."""
    serving = engine.serving
    if typed := _first_typed(words_of(engine), flags):
        flag, text = typed
        given = Given(text, f"the command's {flag}")
        holds_both = flag in serving.host_flags and flag in serving.port_flags
    elif found := variable(engine.env, name):
        given = found
        holds_both = serving.host_variable == serving.port_variable
    else:
        return None
    if holds_both and (match := _HOST_AND_PORT.fullmatch(given.text)):
        parts = {"host": match["host"] or "0.0.0.0", "port": match["port"] or ""}
        given = given._replace(text=parts[part])
    return given if given.text else None


def _first_typed(words: Sequence[str], flags: Sequence[str]) -> tuple[str, str] | None:
    for flag in flags:
        text = flag_value(words, flag.replace("_", "-"))
        if text is not None:
            return flag, text
    return None


def words_of(engine: Engine) -> list[str]:
    """Return the command's words, with those of a `sh -c` script among them."""
    command = engine.program.typed
    is_shell_text = len(command) > 2 and _SHELL.fullmatch(command[0]) and command[1].endswith("c")
    if is_shell_text:
        try:
            return shlex.split(command[2])
        except ValueError:
            pass
    return list(command)
