"""Options that several subcommands share, and the choice of colour."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem

from ..engines.registry import ENGINE_OPTION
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
    """Return a click option whose errors read like those of the launch options."""

    def parse(_context: click.Context, _parameter: click.Parameter, text: str | tuple[str, ...] | None) -> object:
        if isinstance(text, tuple):
            return [Given(each, name).parse(parser) for each in text]
        if text is not None:
            return Given(text, name).parse(parser)
        if default is not None:
            return Given(str(default), name).parse(parser)
        return None

    if default is not None:
        help += f" Default: {default}."
    return click.option(name, metavar=metavar, help=help, callback=parse, **more)


def together(*decorators: Callable[[Callback], Callback]) -> Callable[[Callback], Callback]:
    """Return one decorator for several options, which the help lists in this order."""

    def decorate(callback: Callback) -> Callback:
        for decorator in reversed(decorators):
            callback = decorator(callback)
        return callback

    return decorate


def launch_options(*names: str, listed: bool = False) -> Callable[[Callback], Callback]:
    """Add launch options, all of them if none is named. The command gets those that were typed, as `flags`.

    Unless they are `listed`, the help has one row for them all, which points to the help of `run`.
    """
    options = [OPTIONS[name] for name in names or OPTIONS]
    option_class = click.Option if listed else _UnlistedOption

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def collect(*args: Any, **kwargs: Any) -> Any:
            flags = {}
            for option in options:
                value = kwargs.pop(option.name.replace("-", "_"))
                if value is True:  # a switch
                    value = "true"
                if value and clean(value):
                    flags[option.name] = Given(value, f"--{option.name}")
            return callback(*args, flags=flags, **kwargs)

        for option in reversed(options):
            _click_option(option, option_class)(collect)
        return collect

    return decorate


class _UnlistedOption(click.Option):
    """A launch option without a row of its own in the help. click's `hidden` would also drop it from completion."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        unlisted = [parameter for parameter in ctx.command.params if isinstance(parameter, _UnlistedOption)]
        if self is not unlisted[0]:
            return None
        taken = {parameter.opts[0] for parameter in unlisted}
        left_out = [f"--{name}" for name in OPTIONS if f"--{name}" not in taken]
        which = f"All but {', '.join(left_out)}" if left_out else "All of them"
        return "LAUNCH OPTIONS", f"{which}; see `numalaunch run --help`."


def wants_colour() -> bool:
    """Return whether standard output should have colours."""
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _click_option(option: Option, cls: type[click.Option]) -> Callable[[Callback], Callback]:
    """Return the click form of a launch option, with the completion of its values."""
    if option.name == ENGINE_OPTION.name:
        option = ENGINE_OPTION
    if not option.metavar:
        return click.option(f"--{option.name}", cls=cls, is_flag=True, help=option.help)

    def complete(_context: click.Context, _parameter: click.Parameter, start: str) -> list[CompletionItem]:
        if option.metavar == "FILE":
            return [CompletionItem(start, type="file")]
        return [CompletionItem(choice) for choice in option.choices if choice.startswith(start)]

    help = option.help
    if option.choices:
        help += f" One of {', '.join(option.choices)}."
    return click.option(f"--{option.name}", cls=cls, metavar=option.metavar, help=help, shell_complete=complete)
