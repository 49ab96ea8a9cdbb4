"""Read a `sh -c` text far enough to find its server. Whatever only running it could tell leaves it opaque."""

from __future__ import annotations

from .program import Program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

_KEYWORDS = ("if", "for", "while", "until", "case", "function", "{", "!", "[[")
_SETS_ANYTHING = ("source", ".", "eval", "read", "declare", "typeset", "local", "readonly", "shift")
# No plan depends on their values, so those may come from a command substitution.
_HARMLESS_FLAGS = ("--api-key", "--hf-token", "--host", "--port", "--served-model-name")
_NAME = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"


class _Opaque(Exception):
    pass


def simple_commands(shell: Program, text: str, parameters: Sequence[str]) -> list[Program]:
    """The commands of a text, each with its environment and folder. None at all if the text is opaque."""
    try:
        return list(_Script(shell, text, parameters).commands())
    except _Opaque:
        return []


class _Script:
    """A list of simple commands, with quotes, variables, redirections, pipes, cd and export."""

    def __init__(self, shell: Program, text: str, parameters: Sequence[str]) -> None:
        self.state = shell.replace(shell_text=f"{shell.shell_text}\n{text}")
        self.text, self.at = text, 0
        self.parameters = list(parameters) or [shell.words[0]]
        self.unexported: dict[str, str] = {}
        self.variables_known = True
        self.separator = ";"

    def commands(self) -> Iterator[Program]:
        conditional = False
        while self.at < len(self.text):
            before = self.separator
            assigned, words = self._simple_command()
            name, *args = words or [""]
            # What `a && X=1` sets is certain only for as long as the chain of && goes on.
            conditional |= before != ";" and (name in ("export", "unset") if words else bool(assigned))
            if conditional and (before == "||" or self.separator != "&&"):
                self.variables_known = False
            if name in _KEYWORDS:
                raise _Opaque
            if not words:
                self.unexported.update(assigned)
                self.state = self.state.with_variables({k: v for k, v in assigned.items() if k in self.state.env})
            elif name == "export":
                pairs = (arg.partition("=") for arg in args)
                self.state = self.state.with_variables({k: v if equals else self._value(k) for k, equals, v in pairs})
            elif name == "unset":
                self.state = self.state.with_variables(dict.fromkeys(args))
                self.unexported = {k: v for k, v in self.unexported.items() if k not in args}
            elif name == "cd":
                self.state = self.state.replace(cwd=self.state.path(args[-1] if args else self._value("HOME")))
            elif name in ("source", ".") and args and args[0].endswith("/bin/activate"):
                path = f"{self.state.path(args[0]).rpartition('/')[0]}:{self.state.env.get('PATH', '')}"
                self.state = self.state.with_variables({"PATH": path})
            elif name in _SETS_ANYTHING or (name == "set" and "--" in args):
                self.variables_known = False
            elif name not in ("set", "ulimit", "umask", "trap"):
                yield self.state.with_variables(assigned).replace(words=tuple(words))

    def _simple_command(self) -> tuple[dict[str, str], list[str]]:
        assigned: dict[str, str] = {}
        words: list[str] = []
        while self.at < len(self.text):
            ahead = self.text[self.at : self.at + 256]
            name = ahead[: len(ahead) - len(ahead.lstrip(_NAME))]
            if ahead[0] in " \t" or ahead.startswith("\\\n"):
                self.at += 1 + (ahead[0] == "\\")
            elif ahead[0] == "#":
                self.at = (self.text + "\n").index("\n", self.at)
            elif ahead.lstrip("0123456789")[:1] in ("<", ">") or ahead.startswith("&>"):
                self._skip_redirection()
            elif ahead[0] in ";&|\n":
                if words or assigned:
                    self.separator = ahead[:2] if ahead.startswith(("&&", "||")) else ";"
                self.at += 1 + ahead.startswith(("&&", "||"))
                break
            elif not words and name and ahead[len(name) :].startswith("="):
                self.at += len(name) + 1
                assigned[name] = " ".join(self._word(split=False))
            else:
                harmless = any(words[-1:] == [flag] or ahead.startswith(f"{flag}=") for flag in _HARMLESS_FLAGS)
                words += self._word(split=words[:1] != ["export"], harmless=harmless)
        return assigned, words

    def _skip_redirection(self) -> None:
        start = self.at
        self._take("0123456789")
        self._take("<>&|")
        if "<<" in self.text[start : self.at]:
            raise _Opaque
        self._take(" \t")
        self._word(split=False)

    def _word(self, *, split: bool, harmless: bool = False) -> list[str]:
        """One word after expansion: no field, one, or several."""
        fields: list[str | None] = [None]
        quoted = False

        def add(text: str) -> None:
            fields[-1] = (fields[-1] or "") + text

        if self.text.startswith("~/", self.at):
            self.at += 1
            add(self.state.env.get("HOME", ""))
        while self.at < len(self.text) and (quoted or self.text[self.at] not in " \t\n;&|<>"):
            if not quoted and self.text.startswith(('"$@"', '"${@}"'), self.at):
                self.at = self.text.index('"', self.at + 1) + 1
                self._require_known()
                for index, parameter in enumerate(self.parameters[1:]):
                    if index:
                        fields.append(None)
                    add(parameter)
                continue
            letter = self._next()
            if letter == "`" or (letter in "()" and not quoted):
                raise _Opaque
            if letter == '"':
                quoted = not quoted
                add("")
            elif letter == "'" and not quoted:
                add(self._until("'"))
            elif letter == "\\":
                escaped = self._next()
                if escaped != "\n":
                    add("\\" + escaped if quoted and escaped not in '$`"\\' else escaped)
            elif letter != "$":
                add(letter)
            elif harmless and self.text.startswith("(", self.at):
                add(self._skip_substitution())
            elif quoted or not split:
                add(self._expansion())
            else:
                for piece in self._expansion():
                    if piece in " \t\n":
                        fields.append(None)
                    else:
                        add(piece)
        if quoted:
            raise _Opaque
        return [field for field in fields if field is not None]

    def _expansion(self) -> str:
        letter = self._next()
        if letter.isdigit() or letter in "@*":
            return self._value(letter)
        if letter in _NAME:
            return self._value(letter + self._take(_NAME))
        if letter != "{":
            raise _Opaque
        name, rest = self._take(_NAME), self._until("}")
        default = rest.removeprefix(":-")
        if not name or (rest and default == rest) or any(special in default for special in "$`'\"\\"):
            raise _Opaque
        return self._value(name) or default

    def _skip_substitution(self) -> str:
        depth = 0
        while True:
            depth += {"(": 1, ")": -1}.get(self._next(), 0)
            if not depth:
                return "..."

    def _value(self, name: str) -> str:
        self._require_known()
        if name in ("@", "*"):
            return " ".join(self.parameters[1:])
        if name.isascii() and name.isdigit():
            return "".join(self.parameters[int(name[:9]) :][:1])
        return self.state.env.get(name, self.unexported.get(name, ""))

    def _require_known(self) -> None:
        if not self.variables_known:
            raise _Opaque

    def _next(self) -> str:
        if self.at == len(self.text):
            raise _Opaque
        self.at += 1
        return self.text[self.at - 1]

    def _take(self, letters: str) -> str:
        start = self.at
        while self.at < len(self.text) and self.text[self.at] in letters:
            self.at += 1
        return self.text[start : self.at]

    def _until(self, closer: str) -> str:
        end = self.text.find(closer, self.at)
        if end < 0:
            raise _Opaque
        found, self.at = self.text[self.at : end], end + 1
        return found
