"""Charts of a result, as SVG that needs no script, font or style sheet."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from . import phrases
from .result import DEFAULT, PLANNED, ArmResult, Result
from .supervisor import printable

_WIDTH, _LEFT, _RIGHT = 760, 150, 640
INK, FAINT, GRID, SLOW = "#1f2328", "#59636e", "#e3e7eb", "#cf222e"
COLOURS = {DEFAULT: "#8c959f", PLANNED: "#0969da"}
_OWN_ARM = "#bf8700"


@dataclass(frozen=True)
class _Bar:
    """`reach` draws a whisker beyond the bar, and `marks` dots on it."""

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


def throughput(result: Result) -> str:
    bars = []
    for arm in result["arms"]:
        total, marks = arm["tokens_per_second"], [each["tokens_per_second"] for each in arm["rounds"]]
        bars.append(_Bar(arm["name"], total, phrases.rate(total), _colour(arm), marks=marks))
        for replica in arm["replicas"] if len(arm["replicas"]) > 1 else ():
            value, slow = replica["tokens_per_second"], replica["slow"]
            text = phrases.rate(value) + (" slow" if slow else "")
            bars.append(_Bar(replica["name"], value, text, SLOW if slow else _colour(arm), minor=True))
    footer = [phrases.load_line(result), phrases.host_line(result["host"])]
    return _chart("Output tokens a second", "higher is better; each dot is a round", bars, "{:,g}".format, footer)


def first_token(result: Result) -> str:
    return _latency("Time to first token", result, between=False)


def between_tokens(result: Result) -> str:
    return _latency("Time between tokens", result, between=True)


def _latency(title: str, result: Result, between: bool) -> str:
    bars = []
    for arm in result["arms"]:
        for figures in (arm, *(arm["replicas"] if len(arm["replicas"]) > 1 else ())):
            if times := figures["time_between_tokens"] if between else figures["time_to_first_token"]:
                text = f"{phrases.duration(times['p50'])} / {phrases.duration(times['p99'])}"
                colour = SLOW if figures.get("slow") else _colour(arm)
                bars.append(_Bar(figures["name"], times["p50"], text, colour, figures is not arm, reach=times["p99"]))
    return _chart(title, "lower is better; the bar is p50 and the line p99", bars, time_tick, [])


def time_tick(seconds: float) -> str:
    return f"{seconds * 1000:g} ms" if 0 < seconds < 1 else f"{seconds:g} s"


def _colour(arm: ArmResult) -> str:
    return COLOURS.get(arm["name"], _OWN_ARM)


def _chart(title: str, hint: str, bars: Sequence[_Bar], tick: Callable[[float], str], footer: Sequence[str]) -> str:
    ticks = ticks_to(max((bar.end for bar in bars), default=0) or 1)
    scale = (_RIGHT - _LEFT) / ticks[-1]
    y, drawn = 42, []
    for bar in bars:
        y += 3 if bar.minor else 14
        drawn += _draw(bar, y, scale)
        y += 14 if bar.minor else 26
    grid = []
    for value in ticks:
        x = _LEFT + value * scale
        grid.append(f'<path d="M{x:.1f} 48V{y + 8}" stroke="{GRID}"/>')
        grid.append(text_at(x, y + 24, tick(value), 12, FAINT, "middle"))
    notes = [text_at(20, y + 50 + 17 * row, line, 12, FAINT) for row, line in enumerate(filter(None, footer))]
    height = y + 40 + (17 * len(notes) + 8 if notes else 0)
    return frame(title, hint, height, [*grid, *drawn, *notes])


def frame(title: str, hint: str, height: int, parts: Sequence[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" role="img" '
            'font-family="system-ui, sans-serif">',
            f"<title>{title}</title>",
            f'<rect width="{_WIDTH}" height="{height}" rx="8" fill="#fff"/>',
            text_at(20, 30, title, 16, INK, bold=True),
            text_at(_WIDTH - 20, 30, hint, 12, FAINT, "end"),
            *parts,
            "</svg>\n",
        ]
    )


def _draw(bar: _Bar, top: int, scale: float) -> list[str]:
    height, size, opacity = (14, 12, 1 if bar.colour == SLOW else 0.45) if bar.minor else (26, 14, 1)
    middle = top + height / 2
    ink = SLOW if bar.colour == SLOW else FAINT if bar.minor else INK
    label = bar.label if len(bar.label) <= 16 else bar.label[:15] + "\N{HORIZONTAL ELLIPSIS}"
    parts = [
        text_at(_LEFT - 10, middle + size * 0.35, label, size, ink, "end", not bar.minor),
        f'<rect x="{_LEFT}" y="{top}" width="{bar.value * scale:.1f}" height="{height}" rx="2" '
        f'fill="{bar.colour}" fill-opacity="{opacity}"/>',
        text_at(_LEFT + bar.end * scale + 9, middle + size * 0.35, bar.text, size - 1, ink, bold=not bar.minor),
    ]
    if bar.reach:
        start, end = _LEFT + bar.value * scale, _LEFT + bar.reach * scale
        parts.append(f'<path d="M{start:.1f} {middle}H{end:.1f}m0 -4v8" stroke="{bar.colour}" fill="none"/>')
    dot = f'cy="{middle}" r="3" fill="#fff" stroke="{INK}"'
    return parts + [f'<circle cx="{_LEFT + mark * scale:.1f}" {dot}/>' for mark in bar.marks]


def text_at(x: float, y: float, text: str, size: int, ink: str, anchor: str = "start", bold: bool = False) -> str:
    style = f'font-size="{size}" fill="{ink}" text-anchor="{anchor}"' + (' font-weight="600"' if bold else "")
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(printable(text))}</text>'


def ticks_to(top: float) -> list[float]:
    """Round steps from 0 that reach `top`."""
    power = 10.0 ** math.floor(math.log10(top / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= top / 6)
    return [step * count for count in range(math.ceil(top / step) + 1)]
