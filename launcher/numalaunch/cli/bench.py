from typing import Any

import click

from ..bench.load import Load
from ..bench.request import BenchRequest
from ..launch.process import true_environment
from ..model.errors import LaunchError
from ..model.options import OPTIONS, Given
from ..model.parsers import whole
from ..replicas import values
from ..replicas.count import count_or_auto
from .common import TAKES_COMMAND, launch_options, option
from .measuring import measuring_options, percent, require_extra, seconds, take_load

_EPILOG = """\b
Examples:
  numalaunch bench --replicas 2 -- vllm serve MODEL --port {port}
  numalaunch bench --replicas 2 --arm 'by hand=taskset -c {replica}' -- llama-server -m m.gguf --port {port}
  numalaunch bench --replicas 1 --precision 5 -- vllm serve MODEL --port {port}
  numalaunch bench --compose stack/
  numalaunch bench --url http://127.0.0.1:8000 --requests-from requests.jsonl --json

It exits 0 when every request was served, 1 when some failed or were over --max-latency,
and 125 when it could not finish."""


@click.command("bench", context_settings=TAKES_COMMAND, epilog=_EPILOG)
@option("--replicas", "N|auto", count_or_auto, "Start N replicas of COMMAND; {port} and {replica} are filled in.")
@click.option("--compose", metavar="DIR", type=click.Path(), help="Run a folder that numalaunch compose wrote.")
@click.option("--url", metavar="URL", help="Only load an endpoint that already runs.")
@click.option(
    "--arm",
    "own_arms",
    metavar="NAME=PREFIX",
    multiple=True,
    help="Also measure COMMAND behind PREFIX. Repeat a name to give each replica its own prefix.",
)
@click.option("--without-default", is_flag=True, help="Leave out the default arm, and compare only with each --arm.")
@click.option("--interleave", is_flag=True, help="Keep all arms loaded and compare paired rounds, to cancel drift.")
@option("--precision", "PERCENT", percent, "Interleave, and add rounds until each ratio is known within PERCENT.")
@option("--time-budget", "SECONDS", seconds, "How long --precision may go on adding rounds. Default: 600.")
@option("--rounds", "N", whole(1), "Measured rounds of each arm, after the warm-up.", Load.rounds)
@measuring_options
@option("--port", "PORT", values.port, "nginx's port, with the replicas after it. Default: free ones.")
@click.option("--out", metavar="DIR", type=click.Path(), help="Where to save. Default: ./numalaunch-bench-TIME.")
@click.option("--force", is_flag=True, help="Overwrite an earlier result in --out.")
@click.option("--json", "as_json", is_flag=True, help="Print the result on stdout, and the table on stderr.")
@click.option("--from", "saved", metavar="FILE", type=click.Path(), help="Show a saved result; --out draws it again.")
@launch_options(*(name for name in OPTIONS if name != "replica"))
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def command(flags: dict[str, Given], saved: str | None, **given: Any) -> int:
    """Measure replicas behind nginx: the engine's default against the planned placement."""
    require_extra("bench")
    from ..bench import session  # only now, since it needs the extra

    if saved is not None:
        if given["server"] or any(given[name] for name in ("replicas", "compose", "url")):
            raise LaunchError("--from shows a saved result and measures nothing; leave out it or the target")
        return session.show_saved(saved, given["out"], given["force"], given["as_json"])
    load = take_load(given)
    request = BenchRequest(given.pop("server"), flags, true_environment(), load, **given)
    return session.measure(request)
