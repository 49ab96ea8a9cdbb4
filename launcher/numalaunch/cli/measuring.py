"""The options that `bench` and `autotune` share, and the parsers of their values."""

import importlib.util
import json
from typing import Any

import click

from ..bench.load import MOST_TOKENS, ROUTES, Load
from ..bench.request import base_url
from ..bench.requests_file import read_requests
from ..model.errors import LaunchError
from ..model.parsers import amount, natural, whole
from ..model.phrases import quoted
from ..model.redact import redact_text
from ..replicas import values
from .common import option, together

_EXTRA = ("aiohttp", "jinja2", "rich")
_OUTPUT_TOKENS = "-".join(map(str, Load.output_tokens))

seconds = amount(0.001, 7 * 24 * 3600, "seconds, such as 90 or 0.5,", {"s": 1})
percent = amount(0.1, 100, "a percentage, such as 5,", {"%": 1})
rate = amount(0.001, 100_000, "requests a second, such as 4 or 0.5,", {"/s": 1})
latency = amount(0.001, 3600, "seconds, such as 2, 0.5 or 80ms,", {"ms": 1000, "s": 1})


def token_range(text: str) -> tuple[int, int]:
    first, dash, last = text.partition("-")
    least, most = natural(first.strip()), natural((last if dash else first).strip())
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


measuring_options = together(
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
)


def take_load(given: dict[str, Any]) -> Load:
    """Takes the load's options out of `given`. A --url that names an API's route chooses that API."""
    api, path, fields = given["api"], given.pop("requests_from"), extra_body(given["extra_body"])
    url = base_url(given["url"]) if given.get("url") else ""
    named = next((name for name, route in ROUTES.items() if url.partition("://")[2].endswith(route)), api)
    if api and path is not None:
        raise LaunchError("--api generates requests, and --requests-from sends yours; leave one of them out")
    if api and named != api:
        raise LaunchError(f"--url names the route of {named}, and --api is {api}; leave out the route or --api")
    model = {"model": given["model"]} if given["model"] else {}
    own = () if path is None else read_requests(path, model | fields)
    given.update(api=named or Load.api, own=own, extra_body=fields)
    return Load(**{name: given.pop(name) for name in Load.__dataclass_fields__})


def require_extra(subcommand: str) -> None:
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise LaunchError(
            f"{subcommand} needs {', '.join(missing)}; install numalaunch with its bench extra: '.[bench]'"
        )
