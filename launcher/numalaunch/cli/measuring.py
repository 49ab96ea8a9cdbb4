"""The subcommands that measure: `bench` and `autotune`."""

import importlib.util
import json
from typing import Any

import click

from ..bench.load import MOST_TOKENS, ROUTES, Load
from ..bench.request import BenchRequest, TuneRequest, base_url
from ..bench.requests_file import read_requests
from ..launch.process import true_environment
from ..model.errors import LaunchError
from ..model.options import OPTIONS, Given
from ..model.parsers import amount, natural, whole
from ..model.phrases import quoted
from ..model.redact import redact_text
from ..replicas import values
from ..replicas.count import count_or_auto
from .common import TAKES_COMMAND, launch_options, option, together

_EXTRA = ("aiohttp", "jinja2", "rich")
_OUTPUT_TOKENS = "-".join(map(str, Load.output_tokens))

seconds = amount(0.001, 7 * 24 * 3600, "seconds, such as 90 or 0.5,", {"s": 1})
percent = amount(0.1, 100, "a percentage, such as 5,", {"%": 1})
rate = amount(0.001, 100_000, "requests a second, such as 4 or 0.5,", {"/s": 1})
latency = amount(0.001, 3600, "seconds, such as 2, 0.5 or 80ms,", {"ms": 1000, "s": 1})


def token_range(text: str) -> tuple[int, int]:
    first, dash, last = text.partition("-")
    least = natural(first.strip())
    most = natural(last.strip()) if dash else least
    if not least or not most or not least <= most <= MOST_TOKENS:
        raise ValueError(f"write a count such as 64, or a range such as 32-96, from 1 to {MOST_TOKENS}")
    return least, most


def extra_body(text: str | None) -> dict[str, object]:
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        shown = quoted(redact_text(text or ""))
        raise LaunchError(f"""{shown} from --extra-body is not a JSON object; write one like '{{"top_p": 0.9}}'""")
    return fields


_measuring_options = together(
    click.option("--api", type=click.Choice(sorted(ROUTES)), help="The requests to generate. Default: completions."),
    click.option("--requests-from", metavar="FILE", type=click.Path(), help="Send these: JSON lines of url and body."),
    option("--max-latency", "SECONDS", latency, "A bound on the p99 time of a whole request."),
    option("--requests", "N", whole(1), "Requests in each round.", Load.requests),
    option("--concurrency", "N", whole(1), "Requests in flight.", Load.concurrency),
    option("--rate", "N", rate, "Send N requests a second, however many are in flight."),
    option("--prompt-words", "N", whole(1), "Words in each prompt, about a token each.", Load.prompt_words),
    option("--output-tokens", "N[-M]", token_range, "Tokens that each request asks for.", _OUTPUT_TOKENS),
    option("--seed", "N", whole(0, 2**53), "The seed of the prompts.", Load.seed),
    click.option("--model", metavar="NAME", help="The model to ask for. Default: the first in /v1/models."),
    click.option("--extra-body", metavar="JSON", help="More fields for each request; null removes one."),
    click.option("--api-key", metavar="KEY", envvar="NUMALAUNCH_API_KEY", help="Default: the key in COMMAND, if any."),
    click.option("--nginx", metavar="PATH", type=click.Path(), help="The nginx program. Default: from PATH."),
    option("--health-path", "PATH", values.url_path, "Answers 200 when ready. Default: the engine's, else /v1/models."),
    option("--start-timeout", "SECONDS", seconds, "How long a replica may take to load.", 1800),
    option("--stall-timeout", "SECONDS", seconds, "How long a stream may be silent.", Load.stall_timeout),
    click.option("--json", "as_json", is_flag=True, help="Print the result on stdout, and the table on stderr."),
    launch_options(*(name for name in OPTIONS if name != "replica")),
)


def _take_load(given: dict[str, Any]) -> Load:
    """Take the load's options out of `given`. A --url that names an API's route chooses that API."""
    api = given["api"]
    path = given.pop("requests_from")
    fields = extra_body(given["extra_body"])
    named = _api_named_by(given.get("url")) or api
    if api and path is not None:
        raise LaunchError("--api generates requests, and --requests-from sends yours; leave one of them out")
    if api and named != api:
        raise LaunchError(f"--url names the route of {named}, and --api is {api}; leave out the route or --api")
    model = {"model": given["model"]} if given["model"] else {}
    own = () if path is None else read_requests(path, model | fields)
    given.update(api=named or Load.api, own=own, extra_body=fields)
    return Load(**{name: given.pop(name) for name in Load.__dataclass_fields__})


def _api_named_by(url: str | None) -> str | None:
    """Return the API with whose route a --url ends, if any."""
    if not url:
        return None
    after_scheme = base_url(url).partition("://")[2]
    return next((name for name, route in ROUTES.items() if after_scheme.endswith(route)), None)


def _require_extra(subcommand: str) -> None:
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise LaunchError(
            f"{subcommand} needs {', '.join(missing)}; install numalaunch with its bench extra: '.[bench]'"
        )


_BENCH_EPILOG = """\b
Examples:
  numalaunch bench --replicas 2 -- vllm serve MODEL --port {port}
  numalaunch bench --replicas 2 --arm 'by hand=taskset -c {replica}' -- llama-server -m m.gguf --port {port}
  numalaunch bench --replicas 1 --precision 5 -- vllm serve MODEL --port {port}
  numalaunch bench --compose stack/
  numalaunch bench --url http://127.0.0.1:8000 --requests-from requests.jsonl --json

It exits 0 when every request was served, 1 when some failed or were over --max-latency,
and 125 when it could not finish."""


@click.command("bench", context_settings=TAKES_COMMAND, epilog=_BENCH_EPILOG)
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
@option("--port", "PORT", values.port, "nginx's port, with the replicas after it. Default: free ones.")
@click.option("--out", metavar="DIR", type=click.Path(), help="Where to save. Default: ./numalaunch-bench-TIME.")
@click.option("--force", is_flag=True, help="Overwrite an earlier result in --out.")
@click.option("--from", "saved", metavar="FILE", type=click.Path(), help="Show a saved result; --out draws it again.")
@_measuring_options
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def bench(flags: dict[str, Given], saved: str | None, **given: Any) -> int:
    """Measure replicas behind nginx: the engine's default against the planned placement."""
    _require_extra("bench")
    from ..bench import session  # only now, since it needs the extra

    if saved is not None:
        has_a_target = any(given[name] for name in ("server", "replicas", "compose", "url"))
        if has_a_target:
            raise LaunchError("--from shows a saved result and measures nothing; leave out it or the target")
        return session.show_saved(saved, given["out"], given["force"], given["as_json"])
    load = _take_load(given)
    request = BenchRequest(given.pop("server"), flags, true_environment(), load, **given)
    return session.measure(request)


_AUTOTUNE_EPILOG = """\b
Examples:
  numalaunch autotune --out tuned -- vllm serve MODEL --port {port} -tp {ranks}
  numalaunch autotune --out tuned --max-first-token 2 -- llama-server -m m.gguf --port {port}
  numalaunch autotune --out tuned --api embeddings -- uvicorn app:app --port {port} --workers {ranks}
  numalaunch compose --settings tuned/settings.yaml --image IMAGE --out stack -- vllm serve MODEL

A launch option that you give stays as it is. The same command resumes an interrupted search.
It exits 0 with settings, 1 when they miss the latency bound, and 125 when no layout ran."""


@click.command("autotune", context_settings=TAKES_COMMAND, epilog=_AUTOTUNE_EPILOG)
@click.option("--out", metavar="DIR", type=click.Path(), required=True, help="Gets settings.yaml and the report.")
@click.option("--force", is_flag=True, help="Start over, in place of resuming the search in --out.")
@click.option("--dry-run", is_flag=True, help="List the layouts and estimate the time; start and write nothing.")
@option("--max-first-token", "SECONDS", latency, "A bound on the p99 time to the first token.")
@option("--max-between-tokens", "SECONDS", latency, "A bound on the p99 time between tokens.")
@option("--time-budget", "SECONDS", seconds, "How long this run may take.", 3600)
@option("--max-starts", "N", whole(1), "How many layouts to start at most, with the confirmation's.", 12)
@option("--rounds", "N", whole(1), "The most rounds of a trial; the confirmation has twice as many.", 5)
@option("--replicas", "N", values.replica_count, "Keep this many replicas. Default: search.")
@_measuring_options
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def autotune(flags: dict[str, Given], dry_run: bool, **given: Any) -> int:
    """Search for the fastest layout of COMMAND under a load; {port} and {ranks} are filled in."""
    _require_extra("autotune")
    from ..bench.autotune import session  # only now, since it needs the extra

    load = _take_load(given)
    request = TuneRequest(given.pop("server"), flags, true_environment(), load, **given)
    return session.tune(request, dry_run)
