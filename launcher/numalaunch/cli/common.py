"""Options that several subcommands share."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from ..model.options import OPTIONS, Given, Option
from ..model.parsers import clean

Callback = Callable[..., Any]

TAKES_COMMAND: dict[str, Any] = {"allow_interspersed_args": False}

machine_option = click.option(
    "--machine",
    metavar="PATH",
    type=click.Path(readable=False),
    help="Use a snapshot, or a folder that holds proc/ and sys/, in place of this machine.",
)


def option(
    name: str, metavar: str, parser: Callable[[str], object], help: str, default: object = None, **more: Any
) -> Callable[[Callback], Callback]:
    """A click option whose errors read like those of the launch options."""

    def parse(_context: click.Context, _parameter: click.Parameter, text: str | tuple[str, ...] | None) -> object:
        if isinstance(text, tuple):
            return [Given(each, name).parse(parser) for each in text]
        typed = default if text is None else text
        return None if typed is None else Given(str(typed), name).parse(parser)

    suffix = "" if default is None else f" Default: {default}."
    return click.option(name, metavar=metavar, help=help + suffix, callback=parse, **more)


def launch_options(*names: str) -> Callable[[Callback], Callback]:
    """Add launch options, all of them if none is named. The command gets those that were typed, as `flags`."""
    options = [OPTIONS[name] for name in names or OPTIONS]

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def collect(*args: Any, **kwargs: Any) -> Any:
            typed = {option.name: kwargs.pop(option.name.replace("-", "_")) for option in options}
            texts = {name: "true" if value is True else value or "" for name, value in typed.items()}
            return callback(
                *args, flags={n: Given(text, f"--{n}") for n, text in texts.items() if clean(text)}, **kwargs
            )

        for option in reversed(options):
            _click_option(option)(collect)
        return collect

    return decorate


def wants_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")


def _click_option(option: Option) -> Callable[[Callback], Callback]:
    if not option.metavar:
        return click.option(f"--{option.name}", is_flag=True, help=option.help)

    def complete(_context: click.Context, _parameter: click.Parameter, start: str) -> list[CompletionItem]:
        if option.metavar == "FILE":
            return [CompletionItem(start, type="file")]
        return [CompletionItem(choice) for choice in option.choices if choice.startswith(start)]

    values = f" One of {', '.join(option.choices)}." if option.choices else ""
    return click.option(f"--{option.name}", metavar=option.metavar, help=option.help + values, shell_complete=complete)
