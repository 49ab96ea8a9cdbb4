"""The options that `bench` and `autotune` share."""

from __future__ import annotations

import importlib.util
from typing import Any

import click

from ..bench.samples import Load
from ..bench.values import extra_body, rate
from ..model.errors import LaunchError
from ..model.parsers import whole
from ..replicas import values
from .common import Callback, option

_EXTRA = ("aiohttp", "jinja2", "rich")
_OUTPUT_TOKENS = "-".join(map(str, Load.output_tokens))
_OPTIONS = (
    option("--requests", "N", whole(1), "Requests in each round.", Load.requests),
    option("--concurrency", "N", whole(1), "Requests in flight.", Load.concurrency),
    option("--rate", "N", rate, "Send N requests a second, however many are in flight."),
    option("--prompt-words", "N", whole(1), "Words in each prompt, about a token each.", Load.prompt_words),
    option("--output-tokens", "N[-M]", values.token_range, "Tokens that each request asks for.", _OUTPUT_TOKENS),
    option("--seed", "N", values.seed, "The seed of the prompts.", Load.seed),
    click.option("--model", metavar="NAME", help="The model to ask for. Default: the first in /v1/models."),
    click.option("--extra-body", metavar="JSON", help="More fields for each request; null removes one."),
    click.option("--api-key", metavar="KEY", envvar="NUMALAUNCH_API_KEY", help="Default: the key in COMMAND, if any."),
    click.option("--nginx", metavar="PATH", type=click.Path(), help="The nginx program. Default: from PATH."),
    option("--health-path", "PATH", values.url_path, "Answers 200 when ready. Default: the engine's, else /v1/models."),
    option("--start-timeout", "SECONDS", values.seconds, "How long a replica may take to load.", 1800),
    option("--stall-timeout", "SECONDS", values.seconds, "How long a stream may be silent.", Load.stall_timeout),
)


def measuring_options(callback: Callback) -> Callback:
    for add in reversed(_OPTIONS):
        callback = add(callback)
    return callback


def take_load(given: dict[str, Any]) -> Load:
    """Takes the load's options out of `given`."""
    given["extra_body"] = extra_body(given["extra_body"])
    return Load(**{name: given.pop(name) for name in Load.__dataclass_fields__})


def require_extra(subcommand: str) -> None:
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise LaunchError(
            f"{subcommand} needs {', '.join(missing)}; install numalaunch with its bench extra: '.[bench]'"
        )
