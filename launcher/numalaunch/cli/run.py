"""`run` as click knows it, for help and completion. A real launch is parsed in arguments.py and never gets here."""

from __future__ import annotations

import click

from ..launch.process import true_environment
from ..launch.run import run
from ..model.options import Given
from .common import TAKES_COMMAND, launch_options

_EPILOG = """Each option is also a variable, such as NUMALAUNCH_MEM_POLICY, and a key of the --settings file.
A flag beats a variable, which beats the file.

\b
Examples:
  numalaunch -- vllm serve MODEL -tp 2
  numalaunch --reserve 2 --strict -- vllm serve MODEL
  torchrun --nproc-per-node 2 --no-python numalaunch --replica auto -- python train.py"""


@click.command("run", context_settings=TAKES_COMMAND, epilog=_EPILOG)
@launch_options()
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="[--] COMMAND...")
def command(flags: dict[str, Given], server: tuple[str, ...]) -> None:
    """Plan, apply and exec. The word `run` is optional."""
    run(flags, server, true_environment())
