"""What the text of a command and its scripts shows. Comments and docstrings do not count."""

import os
import re
from collections.abc import Iterable
from functools import cached_property

from ..model.patterns import lazy_pattern
from .program import SHELLS, Program, head_of
from .sources import NamedFiles, Source, local_modules, statements, without_comments, words_of

# So many of the Python files and of the modules that a command names are read, which bounds a launch's time.
_MOST_NAMED = 8
_PROFILES = ("/etc/profile", "~/.bash_profile", "~/.profile", "~/.bashrc")
_LOGIN_FLAGS = ("-l", "--login", "-il", "-i")
_MODULE_OR_APP = lazy_pattern(r"(?:\s-\w*m +|\spython:|\s(?=[\w.]+:\w))([A-Za-z_][\w.]*)")
# A module that imports an engine only for a helper or a type starts none.
_BUILDS_AN_ENGINE = lazy_pattern(r"LLM|Engine")
_PRINTS = lazy_pattern(r"\s*(echo|printf?|log\w*)\b")
# These give the count of the whole mask or host, which is what ours is there to replace.
_COUNTS_CPUS = lazy_pattern(r"nproc|cpu_count|_NPROCESSORS|cpuinfo|lscpu")


class Scripts:
    """A command's own script or text, and the shell and env files that it names."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @cached_property
    def own(self) -> str | None:
        """Return the start of the command's script: "" for a compiled program, and None if it cannot be read."""
        program = self.program
        if program.kind in ("code", "text"):
            return program.words[0]
        head = head_of(self._own_path)
        return "" if head and "\0" in head else head

    @cached_property
    def _own_path(self) -> str:
        program = self.program
        if program.kind in ("code", "text", "module") or not program.words:
            return ""
        if program.kind == "program":
            return program.which(program.words[0]) or ""
        return program.path(program.words[0])

    @property
    def shebang(self) -> str:
        first_line = (self.own or "").partition("\n")[0]
        return first_line if first_line.startswith("#!") and self.program.kind == "program" else ""

    @cached_property
    def text(self) -> str:
        """Return the own script and the arguments, among which a wrapper such as numactl can have an engine."""
        return f"{self.own_source.text}\n{self._arguments.text}"

    @cached_property
    def own_source(self) -> Source:
        """Return the own script without its comments."""
        path = self._own_path and os.path.normpath(self._own_path)
        return Source("python" if self.is_python else "shell", without_comments(self.own or ""), path)

    @cached_property
    def _arguments(self) -> Source:
        words = self.program.words[1:] if self.program.kind in ("code", "text") else self.program.words
        return Source("shell", " ".join(words))

    @cached_property
    def _in_the_command(self) -> list[Source]:
        return [Source("shell", without_comments(self.program.shell_text)), self.own_source, self._arguments]

    @cached_property
    def files(self) -> NamedFiles:
        """Return the shell scripts and env files that the command names, or that its programs read unasked."""
        program = self.program
        files = NamedFiles(program, self._in_the_command)
        for name in program.env_files:
            for each in (name, *name.split()):  # uv takes a list
                files.add("settings", each)
        if program.kind == "text" and any(word.startswith(_LOGIN_FLAGS) for word in program.typed):
            for name in _PROFILES:
                files.add("shell", name)
        files.add("shell", program.env.get("BASH_ENV", ""))
        files.read_all()
        return files

    @cached_property
    def sources(self) -> list[Source]:
        """Return the shell text around the command, its own script, its arguments, and the files that those name."""
        return [*self._in_the_command, *self.files.sources]

    @cached_property
    def all_text(self) -> str:
        """Return the text of all the sources."""
        return "\n".join(source.text for source in self.sources)

    def python_sources(self, *unnamed: str) -> list[Source]:
        """Return the user's Python files that the command runs, with those that they import.

        `unnamed` are files that the program loads without being told to.
        """
        return self._read_python_sources(unnamed) if unnamed else self._named_python_sources

    @cached_property
    def _named_python_sources(self) -> list[Source]:
        return self._read_python_sources(())

    def _read_python_sources(self, unnamed: Iterable[str]) -> list[Source]:
        program = self.program
        commands = "\n".join(source.text for source in self.sources if source.kind != "python")
        words = [word.rpartition("=")[2].removeprefix("file:") for word in words_of(commands)]
        names = dict.fromkeys([*unnamed, *(word for word in words if word.endswith(".py"))])
        paths = [path for name in list(names)[:_MOST_NAMED] for path in self.files.paths_of(name)]
        first = [Source("python", without_comments(head_of(path) or ""), path) for path in paths]
        if self.is_python:
            first.append(self.own_source)
        modules = _MODULE_OR_APP.findall(commands)[:_MOST_NAMED]
        if program.kind == "module":
            modules.append(program.name)
        roots = [program.path(folder) for folder in ("", *program.env.get("PYTHONPATH", "").split(":"))]
        return local_modules(first, [f"{name}.__main__" for name in modules], list(dict.fromkeys(roots)))

    @cached_property
    def _engine_builders(self) -> str:
        """Return the text of those of the user's Python files that may build an engine in their own process."""
        return "\n".join(source.text for source in self.python_sources() if _BUILDS_AN_ENGINE.search(source.text))

    @property
    def is_shell(self) -> bool:
        if self.program.kind != "program":
            return self.program.certainty == "opaque"
        if self.own is None:
            return self.program.name.endswith(".sh")
        return bool(self.own) and "python" not in self.shebang

    @property
    def is_python(self) -> bool:
        return bool(self.program.python) or "python" in self.shebang

    def shown(self, phrases: Iterable[str]) -> list[str]:
        """Return the phrases that the text has. An import also counts in a module that the program loads."""
        return [phrase for phrase in phrases if phrase in self.text or self._is_imported(phrase)]

    def _is_imported(self, phrase: str) -> bool:
        if not phrase.startswith(("import ", "from ")) or phrase not in self._engine_builders:
            return False
        return bool(re.search(rf"^[ \t]*{re.escape(phrase)}\b", self._engine_builders, re.MULTILINE))

    def may_start_programs(self) -> bool:
        """Say whether it is a shell script, a wrapper with a program among its arguments, or cannot be read."""
        if self.own != "":
            return self.own is None or self.is_shell
        arguments = self.program.words[1:]
        return self.program.name in SHELLS or any(
            word.endswith((".sh", ".py")) or self.program.which(word) for word in arguments
        )

    def chooses(self, variable: str) -> bool:
        """Say whether it sets or unsets this count, also as a default, by a rule other than counting the CPUs."""
        if variable not in self.all_text:
            return False
        setting = re.compile(
            rf"""(?<![\w$]){variable}["']?\]?\s*(:?-|[:?]?=)(?!=|\s*["']?(\$\{{?{variable}\b|\}}))
            | \b(setdefault|putenv|unset)\b[\w\s("']*\b{variable}\b""",
            re.VERBOSE,
        )
        return any(
            setting.search(statement) and not _PRINTS.match(statement) and not _COUNTS_CPUS.search(statement)
            for statement in statements(self.all_text)
        )

    def may_assign(self, variable: str) -> bool:
        """Say whether a script or a file that it reads may assign this count, with whatever value.

        Only reading it as `$NAME` and printing its name are known not to. Python's assignments are seen as they happen.
        """
        if self.files.is_incomplete:
            return True
        ending = variable.partition("_")[2]
        computed_name = rf"\$(\{{\w+\}}|\w+\")\"?_{ending}\b"  # as in `export ${library}_NUM_THREADS=2`
        mention = re.compile(rf"(?<!\w){variable}\b|{computed_name}")
        reading = re.compile(rf"\${variable}\b|\$\{{{variable}(:?-[^}}$]*)?\}}")
        texts = (source.text for source in self.sources if source.kind != "python" and ending in source.text)
        return any(
            mention.search(reading.sub("", statement)) and not only_prints(statement)
            for text in texts
            for statement in statements(text)
        )


def only_prints(statement: str) -> bool:
    """Say whether a shell statement only writes to the log, and neither to a file nor to another command."""
    return bool(_PRINTS.match(statement)) and not re.search(r"[|`]|\$\(|>(?!&2)|:=", statement)
