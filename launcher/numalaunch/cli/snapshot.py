from __future__ import annotations

import json

import click

from ..system.snapshot import open_machine, take_snapshot
from .common import machine_option

_EPILOG = """\b
Example:
  numalaunch snapshot > host.json
  numalaunch plan --machine host.json -- vllm serve MODEL"""


@click.command("snapshot", epilog=_EPILOG)
@machine_option
def command(machine: str | None) -> None:
    """Print what the probe reads here, as JSON.

    It holds no environment, host name or device serial, so it can go into a bug report.
    """
    click.echo(json.dumps(take_snapshot(open_machine(machine)), indent=1))
