"""Keep the secrets of a command or an environment out of logs and results, also where a server repeats them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from ..engines.registry import all_engines
from ..model.redact import HIDDEN, redact_command, redact_text


def secrets_in(commands: Sequence[Sequence[str]], env: Mapping[str, str]) -> list[str]:
    """The values that redaction would hide, longest first. Hiding very short ones would garble the logs."""
    typed = {value for words in commands for value in _hidden(words) if len(value) >= 4}
    inherited = {value for name in env for value in _hidden([f"{name}={env[name]}"]) if len(value) >= 8}
    return sorted(typed | inherited, key=len, reverse=True)


def _hidden(words: Sequence[str]) -> Iterator[str]:
    for word, shown in zip(words, redact_command(words), strict=True):
        pattern = "(.*?)".join(map(re.escape, shown.split(HIDDEN)))
        if word != shown and (match := re.fullmatch(pattern, word, re.DOTALL)):
            yield from (value.strip("\"'") for value in match.groups())


def scrub(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return redact_text(text)


def server_key(words: Sequence[str], env: Mapping[str, str]) -> str | None:
    """The API key that a server started like this will ask for."""
    keys = (
        flag_value(words, "--api-key"),
        *(env.get(name) for engine in all_engines() for name in engine.key_variables),
    )
    return next((key for key in keys if key), None)


def flag_value(words: Sequence[str], flag: str) -> str | None:
    """The last value of a flag, in any of the spellings that the engines take."""
    found = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") == flag:
            found = value if equals else following
    return found
