"""Each layout's throughput against its latency, as SVG."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..charts import COLOURS, FAINT, GRID, SLOW, frame, text_at, ticks_to, time_tick
from ..result import DEFAULT, PLANNED

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 720, 60, 320
_LATENCIES = {"first_token": "time to first token", "between_tokens": "time between tokens"}


def throughput_against_latency(result: Mapping[str, Any]) -> str:
    """The latency is the one with a bound, if only one has. Each dot has its layout's number."""
    goal = result["goal"]
    latency = "between_tokens" if goal["between_tokens"] and not goal["first_token"] else "first_token"
    points = [(number, each) for number, each in enumerate(result["layouts"], 1) if each["rounds"]]
    slowest = max((each[latency] for _, each in points), default=0) or 1
    # A bound far beyond every layout would squeeze them into a corner.
    bound = goal[latency] if goal[latency] and goal[latency] < 3 * slowest else 0
    times = ticks_to(1.05 * max(slowest, bound))
    rates = ticks_to(1.05 * max((each["tokens_per_second"] for _, each in points), default=1))

    def x_of(seconds: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * seconds / times[-1]

    def y_of(rate: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * rate / rates[-1]

    parts = [text_at((_LEFT + _RIGHT) / 2, _BOTTOM + 40, f"{_LATENCIES[latency]}, p99", 12, FAINT, "middle")]
    for seconds in times:
        parts.append(f'<path d="M{x_of(seconds):.1f} {_TOP}V{_BOTTOM}" stroke="{GRID}"/>')
        parts.append(text_at(x_of(seconds), _BOTTOM + 18, time_tick(seconds), 12, FAINT, "middle"))
    for rate in rates:
        parts.append(f'<path d="M{_LEFT} {y_of(rate):.1f}H{_RIGHT}" stroke="{GRID}"/>')
        parts.append(text_at(_LEFT - 8, y_of(rate) + 4, f"{rate:,g}", 12, FAINT, "end"))
    if bound:
        parts.append(f'<path d="M{x_of(bound):.1f} {_TOP}V{_BOTTOM}" stroke="{SLOW}" stroke-dasharray="5 4"/>')
        parts.append(text_at(x_of(bound), _TOP - 6, "bound", 12, SLOW, "middle"))
    winner = result["winner"] and result["winner"]["name"]
    for number, each in sorted(points, key=lambda point: point[1]["name"] == winner):
        x, y = x_of(each[latency]), y_of(each["tokens_per_second"])
        colour = SLOW if each["error"] else COLOURS[PLANNED if each["name"] == winner else DEFAULT]
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="10" fill="{colour}" stroke="#fff"/>')
        parts.append(text_at(x, y + 4, str(number), 11, "#fff", "middle", bold=True))
    return frame("Output tokens a second against latency", "up and left is better; blue is chosen", _BOTTOM + 56, parts)
