"""The small phrases that messages share."""

import re
from collections.abc import Iterable

from .redact import Redactor, redact_text

GIB = 1 << 30
# A message shows this many characters of a value, so no more than a little beyond that need be redacted.
_LONGEST_SHOWN = 80
_LONGEST_REDACTED = 1000
# These show that a text is more than one value: an assignment, a URL, a header, a command or JSON.
_MARKS_OF_MORE = ("=", "://", ": ", " -", '{"')


def quoted(text: str) -> str:
    """Quote a user's value or path for a message, short and on one line.

    A text that is more than one value is redacted, since it may hold a secret.
    """
    if any(mark in text for mark in _MARKS_OF_MORE):
        return quoted_program(text)
    return _shortened(text)


def quoted_program(word: str) -> str:
    """Quote the first word of a command, which by mistake may be an assignment or the whole command."""
    if not re.fullmatch(r"[\w/.+-]*", word):
        word = redact_text(word[:_LONGEST_REDACTED])
    return _shortened(word)


def unopened(path: str) -> str:
    """Show a path that could not be opened. It may be a URL, whose credentials and query are then hidden."""
    if not set(path) & set("@?#"):
        return path
    return Redactor().value("path", path)


def _shortened(text: str) -> str:
    if len(text) > _LONGEST_SHOWN:
        text = text[: _LONGEST_SHOWN - len("...")] + "..."
    return repr(text)


def plural(count: float, noun: str) -> str:
    number = f"{count:g}" if isinstance(count, float) else count
    return f"{number} {noun}" if count == 1 else f"{number} {noun}s"


def gibibytes(size: float) -> str:
    return f"{round(size / GIB, 1 if size >= GIB else 3):g} GiB"


def nearest(word: str, names: Iterable[str], cutoff: float = 0.0) -> str | None:
    """Return the name most like a word. A name that it abbreviates is preferred, however little they resemble."""
    from difflib import get_close_matches  # only a mistake needs it

    known = list(names)
    abbreviated = [name for name in known if name.startswith(word)]
    matches = get_close_matches(word[:_LONGEST_SHOWN], abbreviated or known, n=1, cutoff=cutoff)
    return matches[0] if matches else None
