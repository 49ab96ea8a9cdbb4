"""Hide secrets in a command before it is shown or stored."""

from __future__ import annotations

import re
from collections.abc import Sequence

HIDDEN = "***"
# The name must end in the word, so that --tokenizer and --max-num-batched-tokens stay readable.
_NAME = r"[\w.-]*?(?:key|api[-_]?keys|token|secret|password|passwd|passphrase|credentials?|authorization|signature)"
_FLAG = rf"(?:--{_NAME}|--api[-_]ke?|--hf[-_]to?k?e?|-hft)"
_WORD = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|[^\s"';&|])+"""
_FLAGS = re.IGNORECASE | re.DOTALL
_WHOLE_FLAG = re.compile(_FLAG, _FLAGS)
_WHOLE_ASSIGNMENT = re.compile(rf"({_FLAG}=|{_NAME}=).*", _FLAGS)
_IN_TEXT = [
    re.compile(pattern, _FLAGS)
    for pattern in (
        rf"((?<![\w.-]){_FLAG}(?:\s|\\\n)+)(?!--){_WORD}(?:[ \t]+(?![-<>#\\]|\d>){_WORD})*",
        rf"((?<![\w.-])(?:{_FLAG}|{_NAME}) ?= ?){_WORD}",
        rf"""((?<![\w.-]){_NAME}\\?["']\s*:\s*)\d+""",
        rf"""((?<![\w.-]){_NAME}\\?["']\s*:\s*\[?\s*\\?["'])(?:[^"'\\]|\\[^"']|["']\s*,\s*["'](?![^"']*["']\s*:))*""",
        r"(\bBearer\s+)[^\s\"']+",
        r"(://)[^/\s@]+(?=@)",
    )
]


def redact_text(text: str) -> str:
    """For a shell script, a JSON value, a URL or a log."""
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def redact_command(words: Sequence[str]) -> list[str]:
    """A secret flag hides every word up to the next flag, since --api-key takes several."""
    shown = []
    hidden_words = None
    for word in words:
        if hidden_words is not None and not word.startswith("-" if hidden_words else "--"):
            shown.append(HIDDEN)
            hidden_words += 1
            continue
        hidden_words = 0 if _WHOLE_FLAG.fullmatch(word) else None
        assignment = _WHOLE_ASSIGNMENT.fullmatch(word)
        shown.append(assignment[1] + HIDDEN if assignment else redact_text(word))
    return shown
