from __future__ import annotations

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}
_EPILOG = """\b
Add one of these to your shell's start-up file:
  eval "$(numalaunch completion bash)"
  eval "$(numalaunch completion zsh)"
  numalaunch completion fish | source"""


@click.command("completion", epilog=_EPILOG)
@click.argument("shell", type=click.Choice(list(_SHELLS), case_sensitive=False))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a shell's completion script."""
    click.echo(_SHELLS[shell](context.find_root().command, {}, "numalaunch", "_NUMALAUNCH_COMPLETE").source())
