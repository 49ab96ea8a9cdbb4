"""Split a shell text into simple commands and expand their words, in time and memory that are linear in its length."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

_NAME = "[A-Za-z0-9_]*"
_BLANKS = " \t\n"
_PATTERN = "*?[{"
# No plan depends on their values, so a forecast lets those come from a command substitution.
_HARMLESS_FLAGS = ("--api-key", "--hf-token", "--host", "--port", "--served-model-name")
_MOST_EXPANDED = 1 << 20


class Opaque(Exception):
    """The text has something that only running it could tell."""


class Command(NamedTuple):
    """`after` and `then` are the operators around it, with ";" for a line's or the text's start or end."""

    assigned: dict[str, str]
    words: tuple[str, ...]
    after: str
    then: str
    # Its words depend on a command substitution, or on which shell it is.
    guessed: bool


class Scanner:
    """It knows quotes, $NAME, ${NAME:-word}, parameters, comments and redirections. All else raises Opaque."""

    def __init__(self, text: str, value_of: Callable[[str], str | None], parameters: Sequence[str]) -> None:
        self._text, self._at = text, 0
        self._value_of, self._parameters = value_of, parameters
        self._operator, self._guessed, self._expanded = ";", False, 0

    def at_end(self) -> bool:
        self._take(r"([ \t\n]|#.*)*")
        return self._at == len(self._text)

    def next_command(self) -> Command | None:
        if self.at_end():
            return None
        after, self._operator, self._guessed = self._operator, ";", False
        assigned: dict[str, str] = {}
        words: list[str] = []
        while self._at < len(self._text):
            if self._take(r"[ \t]+|\\\n|#.*") or self._skip_redirection():
                continue
            if operator := self._take(r"&&|\|\||[;\n&|]"):
                self._operator = operator.replace("\n", ";")
                break
            if not words and (name := self._assigned_name()):
                start = self._at
                value = " ".join(self._word(split=False))
                if assigned and "$" in self._text[start : self._at]:
                    raise Opaque  # it may use a variable that this very command sets
                assigned[name] = value
            else:
                harmless = any(words[-1:] == [flag] or self._is_at(f"{flag}=") for flag in _HARMLESS_FLAGS)
                words += self._word(split=words[:1] != ["export"], harmless=harmless)
        return Command(assigned, tuple(words), after, self._operator, self._guessed)

    def _assigned_name(self) -> str:
        if self._take(r"[A-Za-z0-9_]+\+="):
            raise Opaque
        return self._take(rf"[A-Za-z_]{_NAME}=").removesuffix("=")

    def _skip_redirection(self) -> bool:
        operator = self._take(r"[0-9]*([<>]|&>)[<>&|]*[ \t]*")
        if "<<" in operator:
            raise Opaque
        if operator:
            self._guessed |= "&>" in operator  # in dash it ends the command
            self._word(split=False)
        return bool(operator)

    def _word(self, *, split: bool, harmless: bool = False) -> list[str]:
        """One word after expansion: no field, one, or several."""
        fields: list[list[str]] = [[]]
        quoted = False
        if self._is_at("~/"):
            self._at += 1
            fields[-1].append(self._value_of("HOME") or "")
        while self._at < len(self._text) and (quoted or self._text[self._at] not in " \t\n;&|<>"):
            if not quoted and self._take(r'"\$(@|\{@\})"'):
                self._counted(self._parameter("*"))
                fields[-1] += self._parameters[1:2]
                fields += ([parameter] for parameter in self._parameters[2:])
                continue
            if not quoted and (placeholder := self._take(r"\{(port|replica)\}")):
                fields[-1].append(placeholder)
                continue
            letter = self._next()
            if letter == "`" or (not quoted and (letter in "()~" or self._is_pattern(letter))):
                raise Opaque
            if letter == '"':
                quoted = not quoted
                fields[-1].append("")
            elif letter == "'" and not quoted:
                fields[-1].append(self._until("'"))
            elif letter == "\\":
                if (escaped := self._next()) != "\n":
                    fields[-1].append("\\" + escaped if quoted and escaped not in '$`"\\' else escaped)
            elif letter != "$":
                fields[-1].append(letter)
            elif harmless and self._is_at("("):
                fields[-1].append(self._skip_substitution())
            elif quoted or not split:
                fields[-1].append(self._counted(self._expansion()))
            else:
                _add_split(fields, self._counted(self._expansion()))
        if quoted:
            raise Opaque
        return ["".join(pieces) for pieces in fields if pieces]

    def _is_pattern(self, letter: str) -> bool:
        return letter in _PATTERN and not (letter == "[" and self._is_at(" "))

    def _expansion(self) -> str:
        letter = self._next()
        if letter in "0123456789*" or (letter == "@" and not self._is_at('"')):
            return self._parameter(letter)
        if re.fullmatch(_NAME, letter):
            return self._value_of(letter + self._take(_NAME)) or ""
        if letter != "{":
            raise Opaque
        name, rest = self._take(_NAME), self._until("}")
        default = rest.removeprefix(":-")
        if not name or (rest and default == rest) or any(special in default for special in "$`'\"\\~{"):
            raise Opaque
        return (self._parameter(name) if name.isdigit() else self._value_of(name)) or default

    def _parameter(self, name: str) -> str:
        self._value_of(name)
        return " ".join(self._parameters[int(name[:9]) :][:1] if name.isdigit() else self._parameters[1:])

    def _counted(self, expansion: str) -> str:
        self._expanded += len(expansion)
        if self._expanded > _MOST_EXPANDED:
            raise Opaque
        return expansion

    def _skip_substitution(self) -> str:
        self._guessed = True
        depth = 0
        while depth := depth + {"(": 1, ")": -1}.get(self._next(), 0):
            pass
        return "..."

    def _is_at(self, *starts: str) -> bool:
        return self._text.startswith(starts, self._at)

    def _next(self) -> str:
        if self._at == len(self._text):
            raise Opaque
        self._at += 1
        return self._text[self._at - 1]

    def _take(self, pattern: str) -> str:
        """Read on as far as the pattern matches here, and return that."""
        found = re.compile(pattern).match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _until(self, closer: str) -> str:
        if not (found := self._take(f"[^{closer}]*{closer}")):
            raise Opaque
        return found[:-1]


def _add_split(fields: list[list[str]], expansion: str) -> None:
    for letter in expansion:
        if letter in "*?[":
            raise Opaque
        if letter in _BLANKS:
            fields.append([])
        else:
            fields[-1].append(letter)
