"""A result as one HTML page that needs no network."""

from __future__ import annotations

import shlex

import jinja2

from . import charts, phrases
from .coremap import core_map
from .result import Result


def render(result: Result) -> str:
    drawn = [draw(result) for draw in (charts.throughput, charts.first_token, charts.between_tokens)]
    return render_page("bench.html", result=result, charts=drawn)


def render_page(name: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name).render(phrases=phrases, core_map=core_map, join=shlex.join, **values)
