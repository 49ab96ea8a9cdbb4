from __future__ import annotations

import json

import click

from ..live import arguments, report_json, report_prometheus, report_text
from ..live.check import check
from ..live.findings import CODES
from ..model.errors import LaunchError
from ..model.options import Given
from .common import wants_colour

_EPILOG = f"""\b
Exit status: 0 with no finding, 1 with one, 125 when it cannot look.

Findings: {", ".join(CODES)}.

\b
Examples:
  numalaunch check                          the server in this container
  numalaunch check --json --strict 812 977  two replicas, as a gate under load
  numalaunch check --only cpuset-changed --interval 0.1"""


@click.command("check", epilog=_EPILOG)
@click.argument("pids", nargs=-1, metavar="[PID]...")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--prometheus", is_flag=True, help="Print the report as Prometheus metrics.")
@click.option("--strict", is_flag=True, help="Also exit 1 when a server is idle or only partly seen.")
@click.option("--only", metavar="CODE,...", multiple=True, help="Look for these findings alone.")
@click.option("--interval", metavar="SECONDS", default="1", help="How long to sample. Default: 1.")
def command(
    pids: tuple[str, ...], as_json: bool, prometheus: bool, strict: bool, only: tuple[str, ...], interval: str
) -> int:
    """Show where a live server's threads and pages really are."""
    if as_json and prometheus:
        raise LaunchError("--json and --prometheus both print to standard output; choose one")
    numbers = [Given(text, "the PID argument").parse(arguments.pid) for text in pids]
    seconds = Given(interval, "--interval").parse(arguments.interval)
    chosen = Given(",".join(only), "--only").parse(arguments.codes) if only else CODES
    report = check(numbers, seconds, chosen)
    if as_json:
        text = json.dumps(report_json.as_document(report), indent=2)
    elif prometheus:
        text = report_prometheus.as_metrics(report)
    else:
        text = report_text.as_text(report, strict=strict, colour=wants_colour())
    click.echo(text.encode())
    return report.exit_status(strict)
