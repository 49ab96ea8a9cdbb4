"""Keep the secrets of a command or an environment out of logs and results, also where a server repeats them."""

import os
import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

from ..model.redact import HIDDEN, Redactor

_SHORTEST_SECRET = 4
_SHORTEST_UNKNOWN = 8
# A server may print only a part of a value: the token of a header, the password of a URL, one line of several.
_PART = re.compile(r"""[^\s"'\\,;:=&?#@/(){}\[\]]{6,}""")
_ORDINARY = re.compile(r"[A-Za-z][a-z._-]{,10}(-\d{1,3})?")
_OF_THE_SESSION = re.compile(
    r"(OLD)?PWD|USER|LOGNAME|LC_[A-Z]+|LS_COLORS|LESS[A-Z]*|COLORTERM|XDG_[A-Z_]+|DEBIAN_FRONTEND"
)
# For a secret that the server read from a file, whose value is not known here.
_LABELLED = re.compile(
    r"""((?:api[-_]?keys?|[-_]token|secret|password|authorization)["']?\s*[=:]\s*\[?["']?(?:Bearer |Basic )?|Bearer )"""
    r"""[^\s"',\]]+|(://)[^/\s]+(?=@)""",
    re.IGNORECASE,
)


def secrets_in(commands: Sequence[Sequence[str]], env: Mapping[str, str]) -> list[str]:
    """Return all that is not known to be harmless, and its parts, longest first.

    What reads as an ordinary short word counts only if it was named as a secret, since hiding it would garble a log.
    """
    redactor = Redactor()
    for words in commands:
        redactor.command(words)
    for name, value in env.items():
        if not _OF_THE_SESSION.fullmatch(name):
            redactor.value(name, value)
    found: set[str] = set()
    for secret in redactor.secrets:
        found.update(text for text in (secret, *_parts(secret)) if len(text) >= _SHORTEST_SECRET)
    for unknown in redactor.hidden:
        if _is_path(unknown):
            continue
        if len(unknown) >= _SHORTEST_UNKNOWN:
            found.add(unknown)
        found.update(part for part in _parts(unknown) if not _ORDINARY.fullmatch(part))
    return sorted(found, key=len, reverse=True)


def holds_secret(words: Sequence[str]) -> bool:
    redactor = Redactor()
    redactor.command(words)
    return bool(redactor.secrets)


def _parts(value: str) -> list[str]:
    return [*_PART.findall(value), *_PART.findall(unquote(value))]


def _is_path(value: str) -> bool:
    return value.startswith("/") and any(map(os.path.exists, value.split(os.pathsep)))


def scrub(text: str, secrets: Sequence[str]) -> str:
    """Hide these secrets, and whatever is labelled as one, in what a program printed."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return _LABELLED.sub(lambda match: (match[1] or match[2]) + HIDDEN, text)


def flag_value(words: Sequence[str], flag: str) -> str | None:
    """Return the last value of a flag, in any of the spellings that the engines take."""
    found = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") == flag:
            found = value if equals else following
    return found
