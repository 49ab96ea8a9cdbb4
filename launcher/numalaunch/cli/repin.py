from __future__ import annotations

import click

from ..live import arguments, repin, repin_text
from ..model.options import Given
from .common import wants_colour

_EPILOG = """\b
Run it while the server is under load: only then can it tell which threads compute.
Exit status: 0 when done, 1 when the system refused a move, 125 when it cannot look."""


@click.command("repin", epilog=_EPILOG)
@click.argument("pid", required=False)
@click.option("--dry-run", is_flag=True, help="Show the moves and make none.")
@click.option("--interval", metavar="SECONDS", default="1", help="How long to sample. Default: 1.")
def command(pid: str | None, dry_run: bool, interval: str) -> int:
    """Move a live server's threads and pages onto a fresh plan."""
    pids = [] if pid is None else [Given(pid, "the PID argument").parse(arguments.pid)]
    seconds = Given(interval, "--interval").parse(arguments.interval)
    outcome = repin.repin(pids, seconds, dry_run)
    click.echo(repin_text.as_text(outcome, colour=wants_colour()).encode())
    return int(bool(outcome.failures))
