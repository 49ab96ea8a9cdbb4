from __future__ import annotations

import importlib.util
from typing import Any

import click

from ..bench.samples import Load
from ..launch.process import true_environment
from ..model.errors import LaunchError
from ..model.options import OPTIONS, Given
from ..model.parsers import whole
from ..replicas import values
from .common import TAKES_COMMAND, launch_options, option

_EXTRA = ("aiohttp", "jinja2", "rich")
_OUTPUT_TOKENS = "-".join(map(str, Load.output_tokens))
_EPILOG = """\b
Examples:
  numalaunch bench --replicas 2 -- vllm serve MODEL --port {port}
  numalaunch bench --replicas 2 --arm 'by hand=taskset -c {replica}' -- llama-server -m m.gguf --port {port}
  numalaunch bench --compose stack/
  numalaunch bench --url http://127.0.0.1:8000 --json

It exits 0 when every request was served, 1 when some failed, and 125 when it could not finish."""


@click.command("bench", context_settings=TAKES_COMMAND, epilog=_EPILOG)
@option("--replicas", "N", values.replica_count, "Start N replicas of COMMAND; {port} and {replica} are filled in.")
@click.option("--compose", metavar="DIR", type=click.Path(), help="Run a folder that numalaunch compose wrote.")
@click.option("--url", metavar="URL", help="Only load an endpoint that already runs.")
@click.option(
    "--arm",
    "own_arms",
    metavar="NAME=PREFIX",
    multiple=True,
    help="Also measure COMMAND behind PREFIX. Repeat a name to give each replica its own prefix.",
)
@click.option("--interleave", is_flag=True, help="Keep all arms loaded and alternate their rounds, to cancel drift.")
@option("--requests", "N", whole(1), "Requests in each round.", Load.requests)
@option("--concurrency", "N", whole(1), "Requests in flight.", Load.concurrency)
@option("--prompt-words", "N", whole(1), "Words in each prompt, about a token each.", Load.prompt_words)
@option("--output-tokens", "N[-M]", values.token_range, "Tokens that each request asks for.", _OUTPUT_TOKENS)
@option("--rounds", "N", whole(1), "Measured rounds of each arm, after the warm-up.", Load.rounds)
@option("--seed", "N", values.seed, "The seed of the prompts.", Load.seed)
@click.option("--model", metavar="NAME", help="The model to ask for. Default: the first in /v1/models.")
@click.option("--extra-body", metavar="JSON", help="More fields for each request; null removes one.")
@click.option("--api-key", metavar="KEY", envvar="NUMALAUNCH_API_KEY", help="Default: the key in COMMAND, if any.")
@option("--port", "PORT", values.port, "nginx's port, with the replicas after it. Default: free ones.")
@click.option("--nginx", metavar="PATH", type=click.Path(), help="The nginx program. Default: from PATH.")
@option("--health-path", "PATH", values.url_path, "Answers 200 when ready. Default: /health, else /v1/models.")
@option("--start-timeout", "SECONDS", values.seconds, "How long a replica may take to load.", 1800)
@option("--stall-timeout", "SECONDS", values.seconds, "How long a stream may be silent.", Load.stall_timeout)
@click.option("--out", metavar="DIR", type=click.Path(), help="Where to save. Default: ./numalaunch-bench-TIME.")
@click.option("--force", is_flag=True, help="Overwrite an earlier result in --out.")
@click.option("--json", "as_json", is_flag=True, help="Print the result on stdout, and the table on stderr.")
@click.option("--from", "saved", metavar="FILE", type=click.Path(), help="Show a saved result; --out draws it again.")
@launch_options(*(name for name in OPTIONS if name != "replica"))
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def command(
    flags: dict[str, Given], out: str | None, force: bool, as_json: bool, saved: str | None, **given: Any
) -> int:
    """Measure replicas behind nginx: the engine's default against the planned placement."""
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise LaunchError(f"bench needs {', '.join(missing)}; install numalaunch with its bench extra: '.[bench]'")
    from ..bench import session, setup

    if saved is not None:
        if given["server"] or any(given[name] for name in ("replicas", "compose", "url")):
            raise LaunchError("--from shows a saved result and measures nothing; leave out it or the target")
        return session.show_saved(saved, out, force, as_json)
    given["extra_body"] = setup.parse_extra_body(given["extra_body"])
    load = Load(**{name: given.pop(name) for name in Load.__dataclass_fields__})
    request = setup.BenchRequest(given.pop("server"), flags, true_environment(), load, **given)
    return session.measure(request, out, force, as_json)
