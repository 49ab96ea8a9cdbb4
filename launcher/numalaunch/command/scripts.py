"""What the text of a command and its scripts shows. Comments and docstrings do not count."""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise

from .program import SHELLS, Program, head_of

_MOST_FILES = 16
_PROFILES = ("/etc/profile", "~/.bash_profile", "~/.profile", "~/.bashrc")
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_LONG_STRING = r"""(?:"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3})"""
_COMMENT = re.compile(
    rf"""^[ \t]*r?{_LONG_STRING}[ \t]*$ | (?<![^\s;])\#.*
    | (?P<kept> {_LONG_STRING} | \\. | "(?:\\.|[^"\\\n])*" | '[^'\n]*' )""",
    re.MULTILINE | re.VERBOSE,
)
_PRINTS = re.compile(r"\s*(echo|printf?|log\w*)\b")
# These give the count of the whole mask or host, which is what ours is there to replace.
_COUNTS_CPUS = re.compile(r"nproc|cpu_count|_NPROCESSORS|cpuinfo|lscpu")


class Scripts:
    """A command's own script or text, and the shell and env files that it names."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def own(self) -> str | None:
        """The start of the script that the command runs: "" for a compiled program, None if it cannot be read."""
        program = self.program
        if program.kind in ("code", "text"):
            return program.words[0]
        if program.kind == "module" or not program.words:
            return None
        head = head_of(program.which(program.words[0]) if program.kind == "program" else program.path(program.words[0]))
        return "" if head and "\0" in head else head

    @property
    def shebang(self) -> str:
        first_line = (self.own or "").partition("\n")[0]
        return first_line if first_line.startswith("#!") and self.program.kind == "program" else ""

    @cached_property
    def text(self) -> str:
        """The own script and the arguments, among which an unknown wrapper such as numactl can have an engine."""
        words = self.program.words[1:] if self.program.kind in ("code", "text") else self.program.words
        return f"{_without_comments(self.own or '')}\n{' '.join(words)}"

    @cached_property
    def all_text(self) -> str:
        """`text`, the shell text around the command, and the files that those name."""
        program = self.program
        texts = [_without_comments(program.shell_text), self.text]
        waiting = [*_files_named("\n".join(texts)), *program.env_files, *(_MAKEFILES if program.name == "make" else ())]
        if program.kind == "text" and any(word.startswith(("-l", "--login", "-il", "-i")) for word in program.typed):
            waiting += _PROFILES
        seen: set[str] = set()
        while waiting and len(seen) < _MOST_FILES:
            path = program.path(re.sub(r"\$HOME|\$\{HOME\}|~", lambda _: program.env.get("HOME", ""), waiting.pop(0)))
            if path not in seen and not path.endswith("/activate") and os.path.isfile(path):
                seen.add(path)
                texts.append(_without_comments(head_of(path) or ""))
                waiting += _files_named(texts[-1])
        return "\n".join(texts)

    @property
    def is_shell(self) -> bool:
        if self.program.kind != "program":
            return self.program.kind in ("script", "text")
        if self.own is None:
            return self.program.name.endswith(".sh")
        return bool(self.own) and "python" not in self.shebang

    @property
    def is_python(self) -> bool:
        return bool(self.program.python) or "python" in self.shebang

    def shown(self, phrases: Iterable[str]) -> list[str]:
        return [phrase for phrase in phrases if phrase in self.text]

    def may_start_programs(self) -> bool:
        """Whether it is a shell script, a wrapper with a program among its arguments, or cannot be read."""
        if self.own != "":
            return self.own is None or self.is_shell
        arguments = self.program.words[1:]
        return self.program.name in SHELLS or any(
            word.endswith((".sh", ".py")) or self.program.which(word) for word in arguments
        )

    def chooses(self, variable: str) -> bool:
        """Whether it sets or unsets this count, also as a default, by a rule other than counting the CPUs."""
        if variable not in self.all_text:
            return False
        setting = re.compile(
            rf"""(?<![\w$]){variable}["']?\]?\s*(:?-|[:?]?=)(?!=|\s*["']?(\$\{{?{variable}\b|\}}))
            | \b(setdefault|putenv|unset)\b[\w\s("']*\b{variable}\b""",
            re.VERBOSE,
        )
        statements = re.split(r"[;\n]|&&|\|\|", self.all_text)
        return any(
            setting.search(statement) and not _PRINTS.match(statement) and not _COUNTS_CPUS.search(statement)
            for statement in statements
        )


def _without_comments(text: str) -> str:
    return _COMMENT.sub(lambda found: found["kept"] or "", text)


def _files_named(text: str) -> list[str]:
    words = [word.strip("\"';()") for word in text.replace("--env-file=", "--env-file ").split()]
    return [
        word
        for before, word in pairwise(["", *words])
        if before in (".", "source", "--env-file") or word.endswith((".sh", ".env"))
    ]
