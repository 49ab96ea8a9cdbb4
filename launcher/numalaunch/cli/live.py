"""The subcommands for a live server: `check` and `repin`."""

import json

import click

from ..launch.process import say
from ..live import repin, repin_text, report_text, watcher
from ..live.check import check, check_all, with_host_map
from ..live.discovery import pids_of_containers
from ..live.exporter import serve
from ..live.findings import CODES, Code
from ..live.report_data import as_document, as_metrics
from ..live.views import OneLook
from ..model import parsers
from ..model.errors import LaunchError
from ..model.options import Given
from ..model.phrases import nearest
from ..replicas.values import LAST_PORT
from .common import option, wants_colour

_LONGEST_LABEL = 63
_pid = parsers.whole(1, 1 << 22, "a process id")
_seconds = parsers.amount(0.1, 3600, "a number of seconds", {"s": 1})


def address(text: str) -> tuple[str, int]:
    """Read the host and port of `--listen`. A port alone means loopback."""
    host, _, digits = text.removeprefix("http://").removesuffix("/metrics").rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    port = parsers.natural(digits)
    is_ipv6_without_port = host.endswith(":") and "[" not in text
    if port is None or port > LAST_PORT or is_ipv6_without_port or not _may_be_a_host(host):
        raise ValueError("write a port such as 9477 for loopback, or 0.0.0.0:9477 or [::]:9477 for every address")
    return host or "127.0.0.1", port


def _may_be_a_host(host: str) -> bool:
    """Tell whether the resolver would take this text, or it is empty."""
    if not host.isascii():
        return False
    if not host or ":" in host:
        return True
    return all(0 < len(label) <= _LONGEST_LABEL for label in host.removesuffix(".").split("."))


def codes(text: str) -> tuple[Code, ...]:
    """Read the findings that `--only` names."""
    names = [parsers.name_of(word) for word in text.split(",") if word.strip()]
    unknown = [name for name in names if name not in CODES]
    if unknown or not names:
        mistyped = unknown[0] if unknown else ""
        raise ValueError(f"the nearest finding is {nearest(mistyped, CODES)}; choose from {', '.join(CODES)}")
    return tuple(code for code in CODES if code in names)


_CONTAINER_HELP = "From the host: the server in the container with this name or id."
_CHECK_EPILOG = f"""\b
Exit status: 0 with no finding, 1 with one, 125 when it cannot look.

Findings: {", ".join(CODES)}.

\b
Examples:
  numalaunch check                          the server in this container
  numalaunch check --container llm          that container's, from the host
  numalaunch check --json --strict 812 977  two replicas, as a gate under load
  numalaunch check --only cpuset-changed --interval 0.1
  numalaunch check --all                    every inference server on this node
  numalaunch check --all --listen 9477      the same, for Prometheus to scrape"""


@click.command("check", epilog=_CHECK_EPILOG)
@click.argument("pids", nargs=-1, metavar="[PID]...")
@click.option("--container", "containers", metavar="NAME", multiple=True, help=_CONTAINER_HELP)
@click.option("--all", "every", is_flag=True, help="Find every inference server in sight.")
@option("--listen", "ADDRESS:PORT", address, "With --all: serve /metrics. A port alone binds to loopback.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--prometheus", is_flag=True, help="Print the report as Prometheus metrics.")
@click.option("--strict", is_flag=True, help="Also exit 1 when a server is idle or only partly seen.")
@click.option("--only", metavar="CODE,...", multiple=True, help="Look for these findings alone.")
@option("--interval", "SECONDS", _seconds, "How long to sample.", 1)
def check_command(
    pids: tuple[str, ...],
    containers: tuple[str, ...],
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
    if every and containers:
        raise LaunchError("--all finds the servers by itself; leave out --container, or --all")
    if listen is not None and (not every or as_json or strict):
        raise LaunchError(
            "--listen serves the metrics of --all; write check --all --listen, without --json or --strict"
        )
    numbers = [Given(text, "the PID argument").parse(_pid) for text in pids]
    chosen = Given(",".join(only), "--only").parse(codes) if only else CODES
    if containers:
        numbers += pids_of_containers(OneLook(), containers)
    if listen is not None:
        serve(listen, lambda: check_all(interval, chosen), say)
    report = check_all(interval, chosen) if every else check(numbers, interval, chosen)
    if every and not prometheus:
        report = with_host_map(report)
    if as_json:
        text = json.dumps(as_document(report), indent=2)
    elif prometheus:
        text = as_metrics(report, with_totals=every)
    elif every:
        text = report_text.as_overview(report, strict=strict, colour=wants_colour())
    else:
        text = report_text.as_text(report, strict=strict, colour=wants_colour())
    print(text)
    if missing := [report.unseen[pid] for pid in numbers if pid in report.unseen]:
        raise LaunchError(missing[0])
    return report.exit_status(strict)


_REPIN_EPILOG = """\b
Run it while the server is under load: only then can it tell which threads compute.
Exit status: 0 when done, 1 when the system refused a move, 125 when it cannot look."""


@click.command("repin", epilog=_REPIN_EPILOG)
@click.argument("pid", required=False)
@click.option("--container", "containers", metavar="NAME", multiple=True, help=_CONTAINER_HELP)
@click.option("--dry-run", is_flag=True, help="Show the moves and make none.")
@option("--interval", "SECONDS", _seconds, "How long to sample.", 1)
@click.option("--watch", is_flag=True, help="Stay, and repair whenever the cpuset or quota changes.")
@click.option("--restart", is_flag=True, help="With --watch: stop the server where only a new thread count helps.")
@click.option("--quiet", is_flag=True, hidden=True)
@click.option("--from-launch", is_flag=True, hidden=True)
def repin_command(
    pid: str | None,
    containers: tuple[str, ...],
    dry_run: bool,
    interval: float,
    watch: bool,
    restart: bool,
    quiet: bool,
    from_launch: bool,
) -> int:
    """Move a live server's threads and pages onto a fresh plan."""
    pids = [] if pid is None else [Given(pid, "the PID argument").parse(_pid)]
    if len(pids) + len(containers) > 1:
        raise LaunchError("repin takes one server at a time; give one PID, or one --container")
    if restart and not watch:
        raise LaunchError("--restart is what the watcher does when a repair is not enough; add --watch")
    if watch and dry_run:
        raise LaunchError("--watch makes the moves that --dry-run only shows; choose one")
    if containers:
        pids = pids_of_containers(OneLook(), containers)
    if watch:
        watcher.watch(pids, interval, say, restart=restart, quiet=quiet, from_launch=from_launch and bool(pids))
        return 0
    outcome = repin.repin(pids, interval, dry_run)
    print(repin_text.as_text(outcome, colour=wants_colour()))
    return 1 if outcome.failures else 0
