from __future__ import annotations

import json

import click

from ..launch.process import true_environment
from ..model.options import Given
from ..render.explain import as_document, explain
from ..resolve.resolution import read_invocation, resolve
from ..system.snapshot import open_machine
from .common import TAKES_COMMAND, launch_options, machine_option, wants_colour

_EPILOG = """\b
Examples:
  numalaunch plan -- vllm serve MODEL -tp 2
  numalaunch plan --engine sglang --ranks 4 --json
  numalaunch plan --machine other-host.json -- llama-server -m model.gguf"""


@click.command("plan", context_settings=TAKES_COMMAND, epilog=_EPILOG)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@machine_option
@launch_options()
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def command(as_json: bool, machine: str | None, flags: dict[str, Given], server: tuple[str, ...]) -> None:
    """Show where a command would run, and start nothing."""
    reader = open_machine(machine)
    resolution = resolve(read_invocation(flags, server, true_environment(), reader.live), reader, thorough=not as_json)
    if as_json:
        click.echo(json.dumps(as_document(resolution.plan), indent=2))
    else:
        text = explain(resolution.plan, resolution.machine, colour=wants_colour())
        click.echo(text.encode(errors="backslashreplace"))
