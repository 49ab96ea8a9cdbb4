from typing import Any

import click

from ..bench.request import TuneRequest
from ..launch.process import true_environment
from ..model.options import OPTIONS, Given
from ..model.parsers import whole
from ..replicas import values
from .common import TAKES_COMMAND, launch_options, option
from .measuring import latency, measuring_options, require_extra, seconds, take_load

_EPILOG = """\b
Examples:
  numalaunch autotune --out tuned -- vllm serve MODEL --port {port} -tp {ranks}
  numalaunch autotune --out tuned --max-first-token 2 -- llama-server -m m.gguf --port {port}
  numalaunch autotune --out tuned --api embeddings -- uvicorn app:app --port {port} --workers {ranks}
  numalaunch compose --settings tuned/settings.yaml --image IMAGE --out stack -- vllm serve MODEL

A launch option that you give stays as it is. The same command resumes an interrupted search.
It exits 0 with settings, 1 when they miss the latency bound, and 125 when no layout ran."""


@click.command("autotune", context_settings=TAKES_COMMAND, epilog=_EPILOG)
@click.option("--out", metavar="DIR", type=click.Path(), required=True, help="Gets settings.yaml and the report.")
@click.option("--force", is_flag=True, help="Start over, in place of resuming the search in --out.")
@click.option("--dry-run", is_flag=True, help="List the layouts and estimate the time; start and write nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the result on stdout, and the table on stderr.")
@option("--max-first-token", "SECONDS", latency, "A bound on the p99 time to the first token.")
@option("--max-between-tokens", "SECONDS", latency, "A bound on the p99 time between tokens.")
@option("--time-budget", "SECONDS", seconds, "How long this run may take.", 3600)
@option("--max-starts", "N", whole(1), "How many layouts to start at most, with the confirmation's.", 12)
@option("--rounds", "N", whole(1), "The most rounds of a trial; the confirmation has twice as many.", 5)
@option("--replicas", "N", values.replica_count, "Keep this many replicas. Default: search.")
@measuring_options
@launch_options(*(name for name in OPTIONS if name != "replica"))
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(flags: dict[str, Given], dry_run: bool, **given: Any) -> int:
    """Search for the fastest layout of COMMAND under a load; {port} and {ranks} are filled in."""
    require_extra("autotune")
    from ..bench.autotune import session  # only now, since it needs the extra

    load = take_load(given)
    request = TuneRequest(given.pop("server"), flags, true_environment(), load, **given)
    return session.tune(request, dry_run)
