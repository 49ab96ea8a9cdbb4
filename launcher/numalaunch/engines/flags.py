"""Read a few flags from an engine's command as its argparse would, and leave all others alone."""

import json
from collections.abc import Iterable, Mapping, Sequence

from ..command.installation import Installation
from ..config.settings import file_value
from ..model import parsers
from ..model.cpuset import MAX_ID
from ..model.errors import LaunchError
from ..model.options import Given

_SWITCHED_OFF = "false"


class Flags:
    """The last value of each known flag. `spellings` maps a long flag, without its dashes, to its other spellings."""

    def __init__(self, args: Sequence[str], spellings: Mapping[str, str], *, prefixes: bool = True) -> None:
        self.args = tuple(args)
        self._names = {flag: name for name, others in spellings.items() for flag in (f"--{name}", *others.split())}
        self._prefixes = prefixes
        self._values: dict[str, Given] = {}
        self._positions: dict[str, int] = {}
        self.dotted: set[str] = set()
        for index, word in enumerate(self.args):
            if word == "--":
                break
            if word.startswith("-"):
                self._read(index, word)

    def read_config(self, installation: Installation) -> None:
        """Take the flags that the command lacks from `--config FILE`. The engines never load `--config=FILE`."""
        if "--config" in self.args[:-1]:
            path = self.args[self.args.index("--config") + 1]
            for key, value in installation.config(path, "--config").items():
                name = self._name(f"--{key}")
                if name and name not in self._positions and value is not None:
                    self._values[name] = file_value(_as_argument(value), f"{path}, key {key}")

    def get(self, name: str) -> Given | None:
        return self._values.get(name)

    def text(self, name: str) -> str:
        return self._values[name].text if name in self._values else ""

    def count(self, name: str, default: int = 1, least: int = 1) -> int:
        return self._values[name].parse(parsers.whole(least)) if name in self._values else default

    def product(self, *names: str) -> int:
        """The number of workers that several sizes make together."""
        workers = 1
        for name in names:
            workers *= self.count(name)
            if workers > MAX_ID:
                raise LaunchError(f"{self._values[name]} makes over {MAX_ID} workers; lower it")
        return workers

    def is_on(self, name: str) -> bool:
        return name in self._values and self._values[name].text != _SWITCHED_OFF

    def any_in_use(self, names: Iterable[str]) -> bool:
        """Whether one of these flags is given, also in its dotted form, and is neither off nor 0."""
        return any(name in self.dotted or (self.is_on(name) and self.text(name) != "0") for name in names)

    def extended(self, *words: str) -> tuple[str, ...]:
        """The arguments with more flags, which must stand before any `--`."""
        end = self.args.index("--") if "--" in self.args else len(self.args)
        return (*self.args[:end], *words, *self.args[end:])

    def replaced(self, name: str, value: str) -> tuple[str, ...]:
        """The arguments with a flag's value changed, or with the flag added."""
        if name not in self._positions:
            return self.extended(f"--{name}", value)
        index = self._positions[name]
        flag, equals, _ = self.args[index].partition("=")
        if equals:
            return (*self.args[:index], f"{flag}={value}", *self.args[index + 1 :])
        return (*self.args[: index + 1], value, *self.args[index + 2 :])

    def _read(self, index: int, word: str) -> None:
        flag, equals, text = word.partition("=")
        flag, dot, _ = flag.partition(".")
        name = self._name(flag)
        if name is None and flag.startswith(("--no-", "--no_")) and (name := self._name("--" + flag[5:])):
            equals, text = "=", _SWITCHED_OFF
        if name is None and word[:2] in self._names and word[2:].isdigit():
            name, equals, text = self._names[word[:2]], "=", word[2:]
        if name and dot:
            self.dotted.add(name)
        elif name:
            self._values[name] = Given(text if equals else "".join(self.args[index + 1 : index + 2]), flag)
            self._positions[name] = index

    def _name(self, flag: str) -> str | None:
        flag = flag.replace("_", "-")
        if flag in self._names or not self._prefixes or not flag.strip("-"):
            return self._names.get(flag)
        matches = {name for spelling, name in self._names.items() if spelling.startswith(flag)}
        return matches.pop() if len(matches) == 1 else None


def _as_argument(value: object) -> str:
    if isinstance(value, (dict, bool)):
        return json.dumps(value, default=str, skipkeys=True)
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
