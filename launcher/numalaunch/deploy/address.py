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
_BOTH = re.compile(r"(?:https?://)?(?P<host>\[[^]]*\]|[^:/]*)(?::(?P<port>[^/]*))?/?")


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
    """The arguments and variables that set a host, and perhaps a port. Empty where the command cannot be told."""
    serving = engine.serving
    if serving.port_variable and serving.port_variable == serving.host_variable:
        return [], {serving.port_variable: f"{host}:{port}"}
    is_plain_command = words_of(engine) == list(engine.program.typed) and engine.recognises(engine.program)
    can_add = is_plain_command and not serving.has_other_ports
    if shared_flags := [flag for flag in serving.host_flags if flag in serving.port_flags]:
        return ([shared_flags[0], f"{host}:{port}"] if can_add else []), {}
    wanted = [(serving.host_flags, serving.host_variable, host)]
    if set_port:
        wanted.append((serving.port_flags, serving.port_variable, str(port)))
    words, variables = [], {}
    for flags, name, value in wanted:
        if name:
            variables[name] = value
        elif flags and can_add:
            words += [flags[0], value]
    return words, variables


def _given(engine: Engine, flags: Sequence[str], name: str, part: Literal["host", "port"]) -> Given | None:
    words = words_of(engine)
    typed = [(flag, text) for flag in flags if (text := flag_value(words, flag.replace("_", "-"))) is not None]
    if typed:
        flag, text = typed[0]
        given = Given(text, f"the command's {flag}")
        holds_both = flag in engine.serving.host_flags and flag in engine.serving.port_flags
    elif found := variable(engine.env, name):
        given, holds_both = found, engine.serving.host_variable == engine.serving.port_variable
    else:
        return None
    if holds_both and (parts := _BOTH.fullmatch(given.text)):
        given = given._replace(text=parts[part] or ("0.0.0.0" if part == "host" else ""))
    return given if given.text else None


def words_of(engine: Engine) -> list[str]:
    """The command's words, with those of a `sh -c` script among them."""
    command = engine.program.typed
    if len(command) > 2 and re.fullmatch(r"(.*/)?(ba|da|z|a)?sh", command[0]) and command[1].endswith("c"):
        try:
            return shlex.split(command[2])
        except ValueError:
            pass
    return list(command)
