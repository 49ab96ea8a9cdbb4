"""The program that a command will really run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ..model.options import Given
from ..model.phrases import quoted_program

SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
# How surely a Program is what will run:
#   exact     The command names it, perhaps behind wrappers or as the only command of a shell text.
#   forecast  A longer shell text will probably start it. That is shown by `plan`, but decides no launch.
#   opaque    It is a shell's script or text, and only running that will tell what it starts.
Certainty = Literal["exact", "forecast", "opaque"]


class Program(NamedTuple):
    """The command behind its wrappers. `words[0]` is a program, or what `kind` says."""

    words: tuple[str, ...]
    env: Mapping[str, str]
    # The whole command, wrappers included.
    typed: tuple[str, ...] = ()
    # Python runs a module, a file or code, and a shell its script file or a text that only running it can tell.
    kind: Literal["program", "module", "file", "code", "script", "text"] = "program"
    python: str = ""
    cwd: str = ""
    # Variables that a wrapper sets or removes after the launcher has gone, and whether one drops them all.
    overrides: frozenset[str] = frozenset()
    clears_env: bool = False
    # The `sh -c` text that the command stands in, if any.
    shell_text: str = ""
    certainty: Certainty = "exact"
    # Python is told to ignore PYTHONPATH or sitecustomize.
    isolated: bool = False
    # The files from which a wrapper takes variables.
    env_files: tuple[str, ...] = ()
    # The user that a wrapper such as gosu changes to: "" for none, and None where it may be anyone.
    user: str | None = ""
    # A second numalaunch further down the command: its flags, and how many words follow its name.
    inner_flags: Mapping[str, Given] | None = None
    inner_words: int = 0

    @property
    def name(self) -> str:
        """Return the module's name or the file's without its folder, or "" for inline code."""
        if not self.words or self.kind in ("code", "text"):
            return ""
        if self.kind == "module":
            return self.words[0]
        return self.words[0].removesuffix("/__main__.py").rpartition("/")[2]

    @property
    def title(self) -> str:
        """Return what messages call the program."""
        if not self.name:
            return "the inline script"
        # What follows the last slash of a URL or of a whole command could be a secret, and would not look like one.
        is_more_than_a_path = any(mark in self.words[0] for mark in " =@?")
        return quoted_program(self.words[0] if is_more_than_a_path else self.name)

    def with_variables(self, changes: Mapping[str, str | None]) -> Program:
        env = {name: value for name, value in {**self.env, **changes}.items() if value is not None}
        return self._replace(env=env, overrides=self.overrides | set(changes))

    def filled(self, placeholder: str, value: str) -> Program:
        """Return the program as if its command had been typed with the value in place of the placeholder."""
        if not any(placeholder in word for word in self.typed):
            return self

        def fill(text: str) -> str:
            return text.replace(placeholder, value)

        return self._replace(
            words=tuple(map(fill, self.words)),
            typed=tuple(map(fill, self.typed)),
            shell_text=fill(self.shell_text),
            env={name: fill(text) for name, text in self.env.items()},
        )

    def with_arguments(self, args: Sequence[str]) -> tuple[str, ...]:
        """Return the whole command, with the program's arguments replaced."""
        return (*self.typed[: len(self.typed) - len(self.words) + 1], *args)

    def path(self, relative: str) -> str:
        """Return a path of the program's as seen from the launcher's folder, since a wrapper may change folders."""
        return os.path.join(self.cwd, relative)

    def which(self, name: str) -> str | None:
        """Return the file that the program would run by this name or path."""
        return find_program(name, self.env.get("PATH", os.defpath), self.cwd)


def find_program(name: str, search_path: str, cwd: str = "") -> str | None:
    """Return the file that a name or path runs. This is `shutil.which`, whose module would cost a launch 2 ms."""
    folders = [""] if "/" in name else search_path.split(":")
    paths = (os.path.join(cwd, folder, name) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def head_of(path: str | None, size: int = 1 << 16) -> str | None:
    """Read the start of a regular file, or return None. Reading a pipe would take the text from the server."""
    if not path or not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(size))
    except OSError:
        return None
