"""Read the options from flags, NUMALAUNCH_* variables and the settings file, in that order of precedence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..model import parsers
from ..model.errors import LaunchError
from ..model.options import OPTIONS, Given, Options, variable
from ..model.phrases import nearest, quoted
from ..model.plan import Note, info, warning
from .local_rank import local_rank


def read_options(flags: Mapping[str, Given], env: Mapping[str, str]) -> tuple[Options, list[Note]]:
    return read_options_and_count(flags, env)[:2]


def read_options_and_count(
    flags: Mapping[str, Given], env: Mapping[str, str]
) -> tuple[Options, list[Note], Given | None]:
    """Also the settings file's `replicas`, which is for the commands that start several and means nothing to one."""
    count = None
    from_env = {name: given for name, option in OPTIONS.items() if (given := variable(env, option.variable))}
    options = Options().filled_from(flags).filled_from(from_env)
    if options.settings:
        from_file = _read_settings(options.settings, options.given["settings"].source)
        count = from_file.pop("replicas", None)
        options = options.filled_from(from_file)
    notes = _misspelt_variables(env)
    if isinstance(options.replica, str):
        found = local_rank(env)
        options = replace(options, replica=found or (0, 1))
        if not found:
            notes.append(info("no-replica-variables", "--replica auto found no torchrun, Slurm or MPI rank; using 0/1"))
    return options, notes, count


def read_flags(flags: Mapping[str, Given], env: Mapping[str, str]) -> dict[str, Given]:
    """The options of every source as flags, to hand on to launchers that should not read the sources again."""
    return read_flags_and_count(flags, env)[0]


def read_flags_and_count(flags: Mapping[str, Given], env: Mapping[str, str]) -> tuple[dict[str, Given], Given | None]:
    options, _, count = read_options_and_count(flags, env)
    return {name: given for name, given in options.given.items() if name != "settings"}, count


def _read_settings(path: str, source: str) -> dict[str, Given]:
    from .yamlfile import load_text_pairs

    names = ["replicas", *(name for name in OPTIONS if name != "settings")]
    found: dict[str, Given] = {}
    for key, text, line in load_text_pairs(path, source):
        name = parsers.name_of(key).removeprefix("--").removeprefix("numalaunch-")
        where = f"{path}, line {line}, key {key[:80]}"
        if name not in names:
            raise LaunchError(f"{where} is not a setting; the nearest is {nearest(name, names)}")
        if text is None:
            raise LaunchError(f"{where} holds nested keys; write one value, as in `{name}: VALUE`")
        if name in found and parsers.clean(found[name].text) != parsers.clean(text):
            raise LaunchError(f"{quoted(text)} from {where} contradicts {found[name]}; keep one of them")
        found[name] = Given(text, where)
    return {name: given for name, given in found.items() if parsers.clean(given.text)}


def _misspelt_variables(env: Mapping[str, str]) -> list[Note]:
    """Only near misses: Kubernetes makes variables such as NUMALAUNCH_PORT from a Service's name."""
    known = {option.variable: name for name, option in OPTIONS.items()}
    notes = []
    for name in env:
        if name[:11].upper() == "NUMALAUNCH_" and name not in known and variable(env, name):
            meant = nearest(parsers.name_of(name[11:]), OPTIONS, cutoff=0.75)
            if meant:
                message = f"{name} is not an option and is ignored; the nearest is {OPTIONS[meant].variable}"
                notes.append(warning("unknown-variable", message))
    return notes
