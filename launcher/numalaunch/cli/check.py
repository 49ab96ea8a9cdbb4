import json

import click

from ..launch.process import say
from ..live import arguments
from ..live.check import check, check_all
from ..live.exporter import serve
from ..live.findings import CODES
from ..live.report_data import as_document, as_metrics
from ..live.report_text import as_overview, as_text
from ..model.errors import LaunchError
from ..model.options import Given
from .common import option, wants_colour

_EPILOG = f"""\b
Exit status: 0 with no finding, 1 with one, 125 when it cannot look.

Findings: {", ".join(CODES)}.

\b
Examples:
  numalaunch check                          the server in this container
  numalaunch check --json --strict 812 977  two replicas, as a gate under load
  numalaunch check --only cpuset-changed --interval 0.1
  numalaunch check --all                    every inference server on this node
  numalaunch check --all --listen 9477      the same, for Prometheus to scrape"""


@click.command("check", epilog=_EPILOG)
@click.argument("pids", nargs=-1, metavar="[PID]...")
@click.option("--all", "every", is_flag=True, help="Find every inference server in sight.")
@option("--listen", "ADDRESS:PORT", arguments.address, "With --all: serve /metrics. A port alone binds to loopback.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--prometheus", is_flag=True, help="Print the report as Prometheus metrics.")
@click.option("--strict", is_flag=True, help="Also exit 1 when a server is idle or only partly seen.")
@click.option("--only", metavar="CODE,...", multiple=True, help="Look for these findings alone.")
@option("--interval", "SECONDS", arguments.interval, "How long to sample.", 1)
def command(
    pids: tuple[str, ...],
    every: bool,
    listen: tuple[str, int] | None,
    as_json: bool,
    prometheus: bool,
    strict: bool,
    only: tuple[str, ...],
    interval: float,
) -> int:
    """Show where a live server's threads and pages really are."""
    if as_json and prometheus:
        raise LaunchError("--json and --prometheus both print to standard output; choose one")
    if every and pids:
        raise LaunchError("--all finds the servers by itself; leave out the PIDs, or --all")
    if listen is not None and (not every or as_json or strict):
        raise LaunchError(
            "--listen serves the metrics of --all; write check --all --listen, without --json or --strict"
        )
    numbers = [Given(text, "the PID argument").parse(arguments.pid) for text in pids]
    chosen = Given(",".join(only), "--only").parse(arguments.codes) if only else CODES
    if listen is not None:
        serve(listen, lambda: check_all(interval, chosen), say)
    report = check_all(interval, chosen) if every else check(numbers, interval, chosen)
    if as_json:
        text = json.dumps(as_document(report), indent=2)
    elif prometheus:
        text = as_metrics(report, with_totals=every)
    else:
        text = (as_overview if every else as_text)(report, strict=strict, colour=wants_colour())
    print(text)
    if missing := [report.unseen[pid] for pid in numbers if pid in report.unseen]:
        raise LaunchError(missing[0])
    return report.exit_status(strict)
