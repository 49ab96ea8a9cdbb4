"""Charts of a result, as SVG that needs no script, font or style sheet."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from . import wording
from .stored import DEFAULT, PLANNED, ArmResult, Result
from .wording import printable

_WIDTH = 760
# Where a bar begins, and where the longest ends.
_LEFT = 150
_RIGHT = 640

_INK = "#1f2328"
_FAINT = "#59636e"
_GRID = "#e3e7eb"
_SLOW = "#cf222e"
_COLOURS = {DEFAULT: "#8c959f", PLANNED: "#0969da"}
_OWN_ARM = "#bf8700"
_TITLES = {
    "tokens_per_second": "Output tokens a second",
    "requests_per_second": "Requests a second",
    "time_to_first_token": "Time to first token",
    "time_between_tokens": "Time between tokens",
    "request_latency": "Time for a request",
}


@dataclass(frozen=True)
class _Bar:
    """One bar of a chart. `reach` draws a whisker beyond it, and `marks` dots on it."""

    label: str
    value: float
    text: str
    colour: str
    minor: bool = False
    marks: Sequence[float] = ()
    reach: float = 0

    @property
    def end(self) -> float:
        return max(self.value, self.reach, *self.marks)


class _Style(NamedTuple):
    height: int
    font_size: int
    opacity: float
    ink: str


_MAJOR = _Style(height=26, font_size=14, opacity=1, ink=_INK)
_MINOR = _Style(height=14, font_size=12, opacity=0.45, ink=_FAINT)


def throughput(result: Result) -> str:
    """Draw each arm's and each replica's rate as a bar, with a dot for each round."""
    measure = wording.measure_of(result)
    bars = []
    for arm in result["arms"]:
        marks = [each[measure] for each in arm["rounds"]]
        bars.append(_Bar(arm["name"], arm[measure], wording.rate(arm[measure]), _colour(arm), marks=marks))
        for replica in wording.shown_replicas(arm):
            text = wording.rate(replica[measure])
            colour = _colour(arm)
            if replica["slow"]:
                text += " slow"
                colour = _SLOW
            bars.append(_Bar(replica["name"], replica[measure], text, colour, minor=True))
    footer = [wording.load_line(result), wording.host_line(result["host"]), *wording.cautions(result["arms"])]
    return _chart(_TITLES[measure], "higher is better; each dot is a round", bars, "{:,g}".format, footer)


def latency(result: Result, figure: wording.Latency) -> str:
    """Draw the p50 of one latency as a bar for each arm and replica, with a whisker to its p99."""
    bars = []
    for arm in result["arms"]:
        for figures in (arm, *wording.shown_replicas(arm)):
            if times := figures[figure]:
                text = wording.p50_and_p99(times)
                colour = _SLOW if figures.get("slow") else _colour(arm)
                is_replica = figures is not arm
                bars.append(_Bar(figures["name"], times["p50"], text, colour, minor=is_replica, reach=times["p99"]))
    return _chart(_TITLES[figure], "lower is better; the bar is p50 and the line p99", bars, _time_tick, [])


def _time_tick(seconds: float) -> str:
    return f"{seconds * 1000:g} ms" if 0 < seconds < 1 else f"{seconds:g} s"


def _colour(arm: ArmResult) -> str:
    return _COLOURS.get(arm["name"], _OWN_ARM)


def _chart(title: str, hint: str, bars: Sequence[_Bar], tick: Callable[[float], str], footer: Sequence[str]) -> str:
    ticks = _ticks_to(max((bar.end for bar in bars), default=0) or 1)
    scale = (_RIGHT - _LEFT) / ticks[-1]
    y = 42
    drawn = []
    for bar in bars:
        y += 3 if bar.minor else 14
        drawn += _draw(bar, y, scale)
        y += _style_of(bar).height
    grid = []
    for value in ticks:
        x = _LEFT + value * scale
        grid.append(f'<path d="M{x:.1f} 48V{y + 8}" stroke="{_GRID}"/>')
        grid.append(_text_at(x, y + 24, tick(value), 12, _FAINT, "middle"))
    notes = [_text_at(20, y + 50 + 17 * row, line, 12, _FAINT) for row, line in enumerate(filter(None, footer))]
    height = y + 40 + (17 * len(notes) + 8 if notes else 0)
    return _frame(title, hint, height, [*grid, *drawn, *notes])


def _frame(title: str, hint: str, height: int, parts: Sequence[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img" '
            'font-family="system-ui, sans-serif">',
            f"<title>{title}</title>",
            f'<rect width="{_WIDTH}" height="{height}" rx="8" fill="#fff"/>',
            _text_at(20, 30, title, 16, _INK, bold=True),
            _text_at(_WIDTH - 20, 30, hint, 12, _FAINT, "end"),
            *parts,
            "</svg>\n",
        ]
    )


def _style_of(bar: _Bar) -> _Style:
    style = _MINOR if bar.minor else _MAJOR
    if bar.colour == _SLOW:
        return style._replace(opacity=1, ink=_SLOW)
    return style


def _draw(bar: _Bar, top: int, scale: float) -> list[str]:
    height, size, opacity, ink = _style_of(bar)
    middle = top + height / 2
    label = bar.label if len(bar.label) <= 16 else bar.label[:15] + "\N{HORIZONTAL ELLIPSIS}"
    parts = [
        _text_at(_LEFT - 10, middle + size * 0.35, label, size, ink, "end", not bar.minor),
        f'<rect x="{_LEFT}" y="{top}" width="{bar.value * scale:.1f}" height="{height}" rx="2" '
        f'fill="{bar.colour}" fill-opacity="{opacity}"/>',
        _text_at(_LEFT + bar.end * scale + 9, middle + size * 0.35, bar.text, size - 1, ink, bold=not bar.minor),
    ]
    if bar.reach:
        start = _LEFT + bar.value * scale
        end = _LEFT + bar.reach * scale
        parts.append(f'<path d="M{start:.1f} {middle}H{end:.1f}m0 -4v8" stroke="{bar.colour}" fill="none"/>')
    dot = f'cy="{middle}" r="3" fill="#fff" stroke="{_INK}"'
    return parts + [f'<circle cx="{_LEFT + mark * scale:.1f}" {dot}/>' for mark in bar.marks]


def _text_at(x: float, y: float, text: str, size: int, ink: str, anchor: str = "start", bold: bool = False) -> str:
    style = f'font-size="{size}" fill="{ink}" text-anchor="{anchor}"'
    if bold:
        style += ' font-weight="600"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(printable(text))}</text>'


def _ticks_to(top: float) -> list[float]:
    """Return round steps from 0 that reach `top`."""
    power = 10.0 ** math.floor(math.log10(top / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= top / 6)
    return [step * count for count in range(math.ceil(top / step) + 1)]


def throughput_against_latency(result: Mapping[str, Any], figure: str, label: str) -> str:
    """Plot a search's layouts as numbered dots, against the latency `figure`."""
    left = 70
    right = 720
    top = 60
    bottom = 320
    measure = wording.measure_of(result)
    points = [(number, each) for number, each in enumerate(result["layouts"], 1) if each["rounds"]]
    slowest = max((each[figure] for _, each in points), default=0) or 1
    bound = result["goal"].get(figure) or 0
    if bound >= 3 * slowest:  # it would squeeze all layouts into a corner
        bound = 0
    times = _ticks_to(1.05 * max(slowest, bound))
    rates = _ticks_to(1.05 * max((each[measure] for _, each in points), default=1))

    def x_of(seconds: float) -> float:
        return left + (right - left) * seconds / times[-1]

    def y_of(rate: float) -> float:
        return bottom - (bottom - top) * rate / rates[-1]

    parts = [_text_at((left + right) / 2, bottom + 40, label, 12, _FAINT, "middle")]
    for seconds in times:
        parts.append(f'<path d="M{x_of(seconds):.1f} {top}V{bottom}" stroke="{_GRID}"/>')
        parts.append(_text_at(x_of(seconds), bottom + 18, _time_tick(seconds), 12, _FAINT, "middle"))
    for rate in rates:
        parts.append(f'<path d="M{left} {y_of(rate):.1f}H{right}" stroke="{_GRID}"/>')
        parts.append(_text_at(left - 8, y_of(rate) + 4, f"{rate:,g}", 12, _FAINT, "end"))
    if bound:
        parts.append(f'<path d="M{x_of(bound):.1f} {top}V{bottom}" stroke="{_SLOW}" stroke-dasharray="5 4"/>')
        parts.append(_text_at(x_of(bound), top - 6, "bound", 12, _SLOW, "middle"))
    winner = result["winner"]["name"] if result["winner"] else None
    for number, each in sorted(points, key=lambda point: point[1]["name"] == winner):
        x = x_of(each[figure])
        y = y_of(each[measure])
        colour = _COLOURS[PLANNED if each["name"] == winner else DEFAULT]
        if each["error"]:
            colour = _SLOW
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="10" fill="{colour}" stroke="#fff"/>')
        parts.append(_text_at(x, y + 4, str(number), 11, "#fff", "middle", bold=True))
    return _frame(f"{_TITLES[measure]} against latency", "up and left is better; blue is chosen", bottom + 56, parts)
