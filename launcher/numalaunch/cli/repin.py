import click

from ..launch.process import say
from ..live import arguments, watcher
from ..live.repin import as_text, repin
from ..model.errors import LaunchError
from ..model.options import Given
from .common import option, wants_colour

_EPILOG = """\b
Run it while the server is under load: only then can it tell which threads compute.
Exit status: 0 when done, 1 when the system refused a move, 125 when it cannot look."""


@click.command("repin", epilog=_EPILOG)
@click.argument("pid", required=False)
@click.option("--dry-run", is_flag=True, help="Show the moves and make none.")
@option("--interval", "SECONDS", arguments.interval, "How long to sample.", 1)
@click.option("--watch", is_flag=True, help="Stay, and repair whenever the cpuset or quota changes.")
@click.option("--restart", is_flag=True, help="With --watch: stop the server where only a new thread count helps.")
@click.option("--quiet", is_flag=True, hidden=True)
@click.option("--from-launch", is_flag=True, hidden=True)
def command(
    pid: str | None, dry_run: bool, interval: float, watch: bool, restart: bool, quiet: bool, from_launch: bool
) -> int:
    """Move a live server's threads and pages onto a fresh plan."""
    pids = [] if pid is None else [Given(pid, "the PID argument").parse(arguments.pid)]
    if restart and not watch:
        raise LaunchError("--restart is what the watcher does when a repair is not enough; add --watch")
    if watch and dry_run:
        raise LaunchError("--watch makes the moves that --dry-run only shows; choose one")
    if watch:
        watcher.watch(pids, interval, say, restart=restart, quiet=quiet, from_launch=from_launch and bool(pids))
        return 0
    outcome = repin(pids, interval, dry_run)
    print(as_text(outcome, colour=wants_colour()))
    return int(bool(outcome.failures))
