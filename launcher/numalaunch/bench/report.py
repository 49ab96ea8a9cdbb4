"""A result as one HTML page that needs no network."""

from __future__ import annotations

import shlex
from importlib import resources

import jinja2

from . import charts, phrases
from .result import Result


def render(result: Result) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    drawn = [draw(result) for draw in (charts.throughput, charts.first_token, charts.between_tokens)]
    return template.render(result=result, phrases=phrases, charts=drawn, join=shlex.join)
