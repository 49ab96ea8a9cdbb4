from __future__ import annotations

import json

import click

from ..config.settings import read_flags
from ..launch.process import true_environment
from ..model.errors import LaunchError
from ..model.options import Given
from ..render.explain import as_document, explain
from ..render.replicas import explain_replicas, replicas_document
from ..replicas.count import count_or_auto
from ..replicas.host import plan_host
from ..resolve.resolution import read_invocation, resolve
from ..system.snapshot import open_machine
from .common import TAKES_COMMAND, launch_options, machine_option, option, wants_colour

_EPILOG = """\b
Examples:
  numalaunch plan -- vllm serve MODEL -tp 2
  numalaunch plan --replicas auto -- vllm serve MODEL
  numalaunch plan --engine sglang --ranks 4 --json
  numalaunch plan --machine other-host.json -- llama-server -m model.gguf"""


@click.command("plan", context_settings=TAKES_COMMAND, epilog=_EPILOG)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@option("--replicas", "N|auto", count_or_auto, "Show this many replicas on one map.")
@machine_option
@launch_options()
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def command(
    as_json: bool, replicas: int | str | None, machine: str | None, flags: dict[str, Given], server: tuple[str, ...]
) -> None:
    """Show where a command would run, and start nothing."""
    reader, env, colour = open_machine(machine), true_environment(), wants_colour()
    if replicas is None:
        one = resolve(read_invocation(flags, server, env, reader.live), reader, thorough=not as_json)
        shown = as_document(one.plan) if as_json else explain(one.plan, one.machine, colour=colour)
    elif "replica" in flags:
        raise LaunchError("--replica shows one replica and --replicas shows all; leave one of them out")
    else:
        host = plan_host(read_flags(flags, env), server, env, replicas, reader)
        shown = (
            replicas_document(host.plans, host.notes)
            if as_json
            else explain_replicas(host.plans, host.machine, host.notes, colour=colour)
        )
    print(shown if isinstance(shown, str) else json.dumps(shown, indent=2))
