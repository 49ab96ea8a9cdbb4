"""The launcher's own command line, read without click so that `run` needs only the standard library."""

import os
from collections.abc import Mapping, Sequence

from ..model.errors import NOT_FOUND, LaunchError
from ..model.options import OPTIONS, Given
from ..model.parsers import clean, name_of
from ..model.phrases import nearest, quoted

SUBCOMMANDS = (
    "plan",
    "check",
    "repin",
    "snapshot",
    "compose",
    "systemd-units",
    "install-runtime",
    "kube-inject",
    "bench",
    "autotune",
    "completion",
)
_FOR_CLICK = ("-h", "--help", "--version")


def parse_run(argv: Sequence[str]) -> tuple[dict[str, Given], tuple[str, ...]] | None:
    """Split `[run] [OPTIONS] [--] COMMAND...` into flags and command. None means another subcommand, or help."""
    if not argv or argv[0] in SUBCOMMANDS:
        return None
    words = list(argv)
    says_run = words[0] == "run"
    if says_run:
        del words[0]
    flags: dict[str, Given] = {}
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "--":
            return _without_empty(flags), tuple(words)
        if word in _FOR_CLICK:
            return None
        name, text = _take_option(word, words)
        flags[name] = Given(text, f"--{name}")
    if not says_run and words and words[0] in SUBCOMMANDS:
        raise LaunchError(f"options go after the subcommand: write numalaunch {words[0]} OPTIONS, or put -- before it")
    return _without_empty(flags), tuple(words)


def _take_option(word: str, following: list[str]) -> tuple[str, str]:
    """Return an option's name and value. A value that is a word of its own is taken out of `following`."""
    flag, equals, text = word.partition("=")
    name = _option_name(flag)
    if equals:
        return name, text
    if not OPTIONS[name].metavar:  # a switch
        return name, "true"
    if not following or following[0].startswith("--"):
        raise LaunchError(f"{flag} needs a value: write --{name} {OPTIONS[name].metavar}")
    return name, following.pop(0)


def refuse_misspelt_command(argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Suggest the subcommand that `numalaunch chek` or `numalaunch help` means, before a plan is logged for it.

    A word behind `--`, a path and a program on PATH are never taken for a mistake.
    """
    parsed = parse_run(argv)
    if not parsed or not (command := parsed[1]):
        return
    word = command[0]
    before = argv[: -len(command)]
    if "--" in before or "/" in word:
        return
    if any(os.path.isfile(os.path.join(folder, word)) for folder in os.get_exec_path(env)):
        return
    if meant := nearest(word.lower(), (*SUBCOMMANDS, "help", "version"), cutoff=0.7):
        suggestion = meant if meant in SUBCOMMANDS else f"--{meant}"
        raise LaunchError(f"{quoted(word)} is not on PATH; did you mean numalaunch {suggestion}?", NOT_FOUND)


def _without_empty(flags: dict[str, Given]) -> dict[str, Given]:
    return {name: given for name, given in flags.items() if clean(given.text)}


def _option_name(flag: str) -> str:
    name = name_of(flag.removeprefix("--"))
    if name in OPTIONS:
        return name
    if name in ("machine", "json"):
        raise LaunchError(f"--{name} does not apply to a real launch; use numalaunch plan --{name}")
    raise LaunchError(
        f"unknown option {quoted(flag)}; the nearest is --{nearest(name.lstrip('-'), OPTIONS)}. "
        "The server's own flags go after its command"
    )
