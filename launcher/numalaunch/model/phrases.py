"""The small phrases that messages share."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from .redact import Redactor, redact_text

GIB = 1 << 30


def quoted(text: str) -> str:
    """A user's value or path inside a message: on one line, short, and without a secret if it is more than a value."""
    if any(mark in text for mark in ("=", "://", ": ", " -", '{"')):
        return quoted_program(text)
    return _shortened(text)


def quoted_program(word: str) -> str:
    """The first word of a command, which by mistake may be an assignment or the whole command."""
    if not re.fullmatch(r"[\w/.+-]*", word):
        word = redact_text(word[:1000])
    return _shortened(word)


def unopened(path: str) -> str:
    """A path that could not be opened, perhaps because it is a URL, with credentials or a query."""
    if not set(path) & set("@?#"):
        return path
    return Redactor().value("path", path)


def _shortened(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def plural(count: float, noun: str) -> str:
    number = f"{count:g}" if isinstance(count, float) else count
    return f"{number} {noun}" if count == 1 else f"{number} {noun}s"


def gibibytes(size: float) -> str:
    return f"{round(size / GIB, 1 if size >= GIB else 3):g} GiB"


def nearest(word: str, names: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The name most like a word. One that the word begins is preferred, since an abbreviation resembles little."""
    known = list(names)
    begun = [name for name in known if name.startswith(word)]
    return next(iter(get_close_matches(word[:80], begun or known, 1, cutoff)), None)
