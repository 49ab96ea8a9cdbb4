"""Text for a terminal: colour, tables and wrapped paragraphs."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

WIDTH = 100
_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}


def styled(text: str, style: str, colour: bool = True) -> str:
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if colour and style else text


def paragraph(text: str, indent: str = "") -> str:
    """Paths, flags and CPU lists stay in one piece."""
    hanging = indent + "  "
    return textwrap.fill(
        text, WIDTH, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False, break_long_words=False
    )


def page(sections: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(section) for section in sections if section)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], colour: bool, indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    first, *rest = (indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return [styled(first, "dim", colour), *rest]
