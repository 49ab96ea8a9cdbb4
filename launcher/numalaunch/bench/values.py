"""Parsers for the options that only measuring has. Their errors say what to write instead."""

from __future__ import annotations

import json

from ..model.errors import LaunchError
from ..model.parsers import natural
from ..model.phrases import quoted
from ..model.redact import redact_text


def percent(text: str) -> float:
    return _number(text.removesuffix("%").strip(), 0.1, 100, "a percentage, such as 5,")


def rate(text: str) -> float:
    return _number(text.removesuffix("/s").strip(), 0.001, 100_000, "requests a second, such as 4 or 0.5,")


def latency(text: str) -> float:
    number, scale = (text[:-2], 1000) if text.endswith("ms") else (text.removesuffix("s"), 1)
    return _number(number.strip(), 0.001, 3600, "seconds, such as 2, 0.5 or 80ms,", scale)


def extra_body(text: str | None) -> dict[str, object]:
    try:
        fields = json.loads(text or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        shown = quoted(redact_text(text or ""))
        raise LaunchError(f"""{shown} from --extra-body is not a JSON object; write one like '{{"top_p": 0.9}}'""")
    return fields


def _number(text: str, least: float, most: float, what: str, scale: int = 1) -> float:
    if natural(text.replace(".", "", 1)) is None or not least <= float(text) / scale <= most:
        raise ValueError(f"write {what} from {least:g} to {most:g}")
    return float(text) / scale
