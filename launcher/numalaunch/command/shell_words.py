"""Split a shell text into simple commands and expand their words, in time and memory that are linear in its length."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

_NAME = "[A-Za-z0-9_]*"
_BLANKS = " \t\n"
_ENDS_A_WORD = _BLANKS + ";&|<>"
# Unquoted, these begin a substitution, a subshell, a home folder or a pattern.
_SPECIAL = "`()~*?[{"
_ALL_PARAMETERS = r'"\$(@|\{@\})"'
_PLACEHOLDER = r"\{(port|ranks|replica)\}"
_CONTINUATION = r"\\\n"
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
    """Reads quotes, $NAME, ${NAME:-word}, parameters, comments and redirections. All else raises Opaque."""

    def __init__(self, text: str, value_of: Callable[[str], str | None], parameters: Sequence[str]) -> None:
        self._text = text
        self._value_of = value_of
        self._parameters = parameters
        self._at = 0
        # The operator that ended the last command, and whether the words of this one are a guess.
        self._operator = ";"
        self._guessed = False
        # How many letters all expansions have given so far.
        self._expanded = 0

    def at_end(self) -> bool:
        """Skip blanks and comments, and say whether the text is used up."""
        self._take(r"([ \t\n]|#.*)*")
        return self._at == len(self._text)

    def next_command(self) -> Command | None:
        """Read the next simple command, or return None at the end."""
        if self.at_end():
            return None
        after = self._operator
        self._operator = ";"
        self._guessed = False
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
        """Read `NAME=` if it stands here, and return the name or ""."""
        if self._take(r"[A-Za-z0-9_]+\+="):
            raise Opaque
        return self._take(rf"[A-Za-z_]{_NAME}=").removesuffix("=")

    def _skip_redirection(self) -> bool:
        """Skip a redirection with its target, and say whether there was one."""
        operator = self._take(r"[0-9]*([<>]|&>)[<>&|]*[ \t]*")
        if "<<" in operator:
            raise Opaque
        if operator:
            self._guessed |= "&>" in operator  # in dash it ends the command
            self._word(split=False)
        return bool(operator)

    def _word(self, *, split: bool, harmless: bool = False) -> list[str]:
        """Read one word, and return the fields that it expands to: none, one or several.

        With `split`, blanks in an unquoted expansion separate fields. A `harmless` word may hold a substitution.
        """
        fields = _Fields()
        if self._is_at("~/"):
            self._at += 1
            fields.add(self._value_of("HOME") or "")
        while self._at < len(self._text) and self._text[self._at] not in _ENDS_A_WORD:
            if self._take(_ALL_PARAMETERS):
                self._counted(self._parameter("*"))
                fields.add_each(self._parameters[1:])
            elif placeholder := self._take(_PLACEHOLDER):
                fields.add(placeholder)
            elif self._take('"'):
                fields.add(self._double_quoted(harmless))
            elif self._take("'"):
                fields.add(self._until("'"))
            elif self._take(_CONTINUATION):
                continue
            elif self._take(r"\\"):
                fields.add(self._next())
            elif not self._take(r"\$"):
                fields.add(self._plain_letter())
            elif split:
                fields.add_split(self._after_dollar(harmless))
            else:
                fields.add(self._after_dollar(harmless))
        return fields.finished()

    def _double_quoted(self, harmless: bool) -> str:
        """Read up to the closing quote, and return the expanded text."""
        pieces = []
        while (letter := self._next()) != '"':
            if letter == "`":
                raise Opaque
            if letter == "$":
                pieces.append(self._after_dollar(harmless))
            elif letter == "\\":
                pieces.append(self._escaped_in_quotes())
            else:
                pieces.append(letter)
        return "".join(pieces)

    def _escaped_in_quotes(self) -> str:
        """Read the letter after a backslash in double quotes, where only a few lose the backslash."""
        letter = self._next()
        if letter == "\n":
            return ""
        return letter if letter in '$`"\\' else "\\" + letter

    def _plain_letter(self) -> str:
        """Read an unquoted letter that stands for itself."""
        letter = self._next()
        is_test_command = letter == "[" and self._is_at(" ")
        if letter in _SPECIAL and not is_test_command:
            raise Opaque
        return letter

    def _after_dollar(self, harmless: bool) -> str:
        """Read what follows a `$`, and return its value."""
        if harmless and self._is_at("("):
            return self._skip_substitution()
        return self._counted(self._expansion())

    def _expansion(self) -> str:
        """Read a parameter, a name or a form in braces, and return its value."""
        letter = self._next()
        if letter in "0123456789*" or (letter == "@" and not self._is_at('"')):
            return self._parameter(letter)
        if re.fullmatch(_NAME, letter):
            return self._value_of(letter + self._take(_NAME)) or ""
        if letter != "{":
            raise Opaque
        name = self._take(_NAME)
        rest = self._until("}")
        default = rest.removeprefix(":-")
        has_other_operator = bool(rest) and default == rest
        default_needs_expanding = any(special in default for special in "$`'\"\\~{")
        if not name or has_other_operator or default_needs_expanding:
            raise Opaque
        if name.isdigit():
            return self._parameter(name) or default
        return self._value_of(name) or default

    def _parameter(self, name: str) -> str:
        """Return a numbered parameter, or all of them for `*` and `@`."""
        self._value_of(name)  # it raises Opaque once the parameters are no longer known
        if not name.isdigit():
            return " ".join(self._parameters[1:])
        index = int(name[:9])
        return "".join(self._parameters[index : index + 1])

    def _counted(self, expansion: str) -> str:
        """Return an expansion, unless all of them together have grown too long."""
        self._expanded += len(expansion)
        if self._expanded > _MOST_EXPANDED:
            raise Opaque
        return expansion

    def _skip_substitution(self) -> str:
        """Skip a `$(...)`, and return a stand-in for its output."""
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
        """Read past the closing letter, and return what stood before it."""
        if not (found := self._take(f"[^{closer}]*{closer}")):
            raise Opaque
        return found[:-1]


class _Fields:
    """The fields that one word expands to. A field exists once anything is added to it, even an empty text."""

    def __init__(self) -> None:
        self._pieces: list[list[str]] = [[]]

    def add(self, text: str) -> None:
        """Extend the last field."""
        self._pieces[-1].append(text)

    def add_each(self, texts: Sequence[str]) -> None:
        """Extend the last field with the first text, and begin a field with each of the others."""
        self._pieces[-1] += texts[:1]
        self._pieces += ([text] for text in texts[1:])

    def add_split(self, expansion: str) -> None:
        """Add an unquoted expansion, in which each blank ends a field."""
        for letter in expansion:
            if letter in "*?[":
                raise Opaque
            if letter in _BLANKS:
                self._pieces.append([])
            else:
                self.add(letter)

    def finished(self) -> list[str]:
        """Return the fields."""
        return ["".join(pieces) for pieces in self._pieces if pieces]
