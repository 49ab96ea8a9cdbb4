"""click wiring for everything but a launch. A subcommand's module is loaded when it is used."""

import importlib
import os
import signal
from collections.abc import Sequence

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from .. import __version__
from ..model.errors import LaunchError
from .streams import guarded_streams

_COMPLETE = "_NUMALAUNCH_COMPLETE"  # a shell sets this variable when it asks for completions
_EXAMPLES = """\b
Examples:
  numalaunch -- vllm serve MODEL               bind to this container's CPUs
  numalaunch plan -- vllm serve MODEL -tp 2    show the placement, start nothing
  numalaunch --replica 1/4 -- llama-server -m model.gguf
  numalaunch --engine vllm --ranks 2 -- ./start.sh
  numalaunch check                             where the live server really runs

`numalaunch run --help` lists the launch options."""

# The module and function of each subcommand.
_DEFINED_IN = {
    "run": ("plan", "run"),
    "plan": ("plan", "plan"),
    "check": ("live", "check_command"),
    "repin": ("live", "repin_command"),
    "snapshot": ("plan", "snapshot"),
    "compose": ("generate", "compose"),
    "systemd-units": ("generate", "systemd_units"),
    "install-runtime": ("install", "install_runtime"),
    "kube-inject": ("kube", "kube_inject"),
    "bench": ("measuring", "bench"),
    "autotune": ("measuring", "autotune"),
    "completion": ("main", "completion"),
}


class _Subcommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_DEFINED_IN)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _DEFINED_IN:
            return None
        module, function = _DEFINED_IN[cmd_name]
        command: click.Command = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        return command


@click.group(
    cls=_Subcommands,
    epilog=_EXAMPLES,
    options_metavar="[OPTIONS] [--] SERVER...\n   or: numalaunch",
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda name: name.lower().replace("_", "-"),
    },
)
@click.version_option(__version__, prog_name="numalaunch", message="%(prog)s %(version)s")
@click.pass_context
def group(context: click.Context) -> None:
    """Start an inference server bound to the CPUs and memory that it was given."""
    # While modules load, Ctrl-C just ends the process. From here on there may be something to clean up.
    if callable(handler := signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        context.call_on_close(lambda: signal.signal(signal.SIGINT, handler))


_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}
_COMPLETION_EPILOG = """\b
Add one of these to your shell's start-up file:
  eval "$(numalaunch completion bash)"
  eval "$(numalaunch completion zsh)"
  numalaunch completion fish | source"""


@click.command("completion", epilog=_COMPLETION_EPILOG)
@click.argument("shell", type=click.Choice(list(_SHELLS), case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script."""
    completer = _SHELLS[shell](context.find_root().command, {}, "numalaunch", _COMPLETE)
    click.echo(completer.source())


def main(argv: Sequence[str]) -> int:
    """Run a subcommand and return its exit status. click's usage errors become LaunchErrors."""
    if _COMPLETE in os.environ:
        _complete_as_run()
    elif not argv:
        raise LaunchError("no command to run; write numalaunch -- vllm serve MODEL, or see numalaunch --help")
    try:
        with guarded_streams():
            status = group.main(_for_click(argv), "numalaunch", _COMPLETE, standalone_mode=False)
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "numalaunch"
        raise LaunchError(f"{error.format_message()} See {command} --help") from None
    except click.Abort:
        return 130
    return status if isinstance(status, int) else 0


def _for_click(argv: Sequence[str]) -> list[str]:
    """Return the words for click. Launch options come here only together with a request for help or the version."""
    begins_with_option = bool(argv) and argv[0].startswith("-")
    if not begins_with_option or argv[0] in ("-h", "--help"):
        return list(argv)
    if "--version" in argv:
        return ["--version"]
    return ["run", "--help"]


def _complete_as_run() -> None:
    """Insert the word `run`, which people leave out, since click completes the launch options only behind it."""
    words = os.environ.get("COMP_WORDS", "").split(None, 1)
    if len(words) == 2 and words[1].startswith("-"):
        os.environ["COMP_WORDS"] = f"{words[0]} run {words[1]}"
        if not os.environ[_COMPLETE].startswith("fish"):  # fish passes the word itself, not its index
            os.environ["COMP_CWORD"] = str(int(os.environ.get("COMP_CWORD", "1")) + 1)
