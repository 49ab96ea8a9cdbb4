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
    """This holds the last value of each known flag.

    `spellings` maps a long flag, without its dashes, to its other spellings, which spaces separate.
    """

    def __init__(self, args: Sequence[str], spellings: Mapping[str, str], *, prefixes: bool = True) -> None:
        self.args = tuple(args)
        self._names: dict[str, str] = {}
        for name, others in spellings.items():
            for spelling in (f"--{name}", *others.split()):
                self._names[spelling] = name
        self._prefixes = prefixes
        self._values: dict[str, Given] = {}
        self._positions: dict[str, int] = {}
        # The flags that are given key by key, as in `--kv-transfer-config.kv_role both`.
        self.dotted: set[str] = set()
        for index, word in enumerate(self.args):
            if word == "--":
                break
            if word.startswith("-"):
                self._read(index, word)

    def read_config(self, installation: Installation) -> None:
        """Take the flags that the command lacks from `--config FILE`. The engines never load `--config=FILE`."""
        if "--config" not in self.args[:-1]:
            return
        path = self.args[self.args.index("--config") + 1]
        for key, value in installation.config(path, "--config").items():
            name = self._name(f"--{key}")
            is_in_command = name in self._positions
            if name and not is_in_command and value is not None:
                self._values[name] = file_value(_as_argument(value), f"{path}, key {key}")

    def get(self, name: str) -> Given | None:
        return self._values.get(name)

    def text(self, name: str) -> str:
        return self._values[name].text if name in self._values else ""

    def count(self, name: str, default: int = 1, least: int = 1) -> int:
        return self._values[name].parse(parsers.whole(least)) if name in self._values else default

    def product(self, *names: str) -> int:
        """Return the number of workers that several sizes make together."""
        workers = 1
        for name in names:
            workers *= self.count(name)
            if workers > MAX_ID:
                raise LaunchError(f"{self._values[name]} makes over {MAX_ID} workers; lower it")
        return workers

    def is_on(self, name: str) -> bool:
        return name in self._values and self._values[name].text != _SWITCHED_OFF

    def any_in_use(self, names: Iterable[str]) -> bool:
        """Return whether one of these flags is given, also in its dotted form, and is neither off nor 0."""
        return any(map(self._is_in_use, names))

    def _is_in_use(self, name: str) -> bool:
        if name in self.dotted:
            return True
        return self.is_on(name) and self.text(name) != "0"

    def extended(self, *words: str) -> tuple[str, ...]:
        """Return the arguments with more flags, which must stand before any `--`."""
        end = self.args.index("--") if "--" in self.args else len(self.args)
        return (*self.args[:end], *words, *self.args[end:])

    def replaced(self, name: str, value: str) -> tuple[str, ...]:
        """Return the arguments with a flag's value changed, or with the flag added."""
        if name not in self._positions:
            return self.extended(f"--{name}", value)
        index = self._positions[name]
        flag, equals, _ = self.args[index].partition("=")
        if equals:
            return (*self.args[:index], f"{flag}={value}", *self.args[index + 1 :])
        return (*self.args[: index + 1], value, *self.args[index + 2 :])

    def _read(self, index: int, word: str) -> None:
        """Record the flag at this position, if it is a known one."""
        flag, equals, text = word.partition("=")
        flag, dot, _ = flag.partition(".")
        if not equals:
            text = "".join(self.args[index + 1 : index + 2])  # the next word, if there is one
        name = self._name(flag)

        is_negated = flag.startswith(("--no-", "--no_"))
        if name is None and is_negated:
            name = self._name("--" + flag[len("--no-") :])
            text = _SWITCHED_OFF
        has_attached_number = word[:2] in self._names and word[2:].isdigit()  # as in -w4
        if name is None and has_attached_number:
            name = self._names[word[:2]]
            text = word[2:]

        if name and dot:
            self.dotted.add(name)
        elif name:
            self._values[name] = Given(text, flag)
            self._positions[name] = index

    def _name(self, flag: str) -> str | None:
        """Return the name of the known flag that a word spells, or that it abbreviates where prefixes are taken."""
        flag = flag.replace("_", "-")
        if flag in self._names:
            return self._names[flag]
        if not self._prefixes or not flag.strip("-"):
            return None
        matches = {name for spelling, name in self._names.items() if spelling.startswith(flag)}
        return matches.pop() if len(matches) == 1 else None


def _as_argument(value: object) -> str:
    """Write a config file's value as it would stand in a command."""
    if isinstance(value, (dict, bool)):
        return json.dumps(value, default=str, skipkeys=True)
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value)
