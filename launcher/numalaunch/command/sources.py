"""Find and read the files that a command's text names: shell scripts, env files and the user's Python modules.

Nothing is run, so a path that a script computes is a guess, and the number and the size of the files are bounded.
"""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from ..model.patterns import lazy_pattern
from .program import SHELLS, Program, head_of

# A shell runs a "shell" text line by line. Some tool reads "settings", by rules of its own about which value wins.
Kind = Literal["shell", "settings", "python"]

_MOST_FILES = 16
_MOST_MODULES = 32
_MOST_NAMES = 256
_MOST_FOLDERS = 8
_LONGEST_PATH = 4096
_LONG_STRING = r"""(?:"{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3})"""
_COMMENT = lazy_pattern(
    rf"""^[ \t]*r?{_LONG_STRING}[ \t]*$ | (?<![^\s;])\#.*
    | (?P<kept> {_LONG_STRING} | \\. | "(?:\\.|[^"\\\n])*" | '[^'\n]*' )""",
    re.MULTILINE | re.VERBOSE,
)
# What a script computes stands as one `$` in a word, which is most often the script's own folder.
_OWN_FOLDER = lazy_pattern(r"\$\((?:dirname|cd|pwd|realpath|readlink|conda)\b(?:[^()\n]|\([^()\n]{0,200}\)){0,200}\)")
_WORD = lazy_pattern(r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s"';()`|&<>])+|<""")
_VARIABLE = lazy_pattern(r"^~|\$(\w+)|\$\{(\w+)(?::?[-=]([^}]*))?\}")
_ASSIGNMENT = lazy_pattern(r"(\w+)=(.*)")
_ENV_FILE_FLAGS = ("--env-file", "--env-files", "--envfile", "UV_ENV_FILE")
_ENV_FILE_NAME = lazy_pattern(r"(^|/)\.env\.[\w.-]+$|\.env$")
# Any word of such a statement may name a file that holds variables.
_READS_VARIABLES = lazy_pattern(
    r"""\b(export|eval|env)\s+"?(\$\(|`) | (\bsource|\.)\s+<\( | \bxargs\s.{0,80}\benv\s
    | \bdotenv\s.*\brun\b | ^-?include\s""",
    re.VERBOSE,
)
_MAKE = lazy_pattern(r"(?<![\w.-])g?make(?![\w.-])")
_MAKES_FLAG = lazy_pattern(r"\s(?:(-C|--directory)|-f|--file|--makefile)[= ]?(\S+)")
# The files that a program reads from its folder without being told to.
_READ_UNASKED = {
    _MAKE: ("GNUmakefile", "makefile", "Makefile"),
    re.compile(r"(?<![\w.-])just(?![\w.-])"): ("justfile", "Justfile", ".env"),
    re.compile(r"dotenv|(?<![\w.-])(pipenv|pdm|honcho|foreman|flask|mise|bun)(?![\w.-])"): (".env",),
}
# They set up a Python environment, and their many branches would only mislead. Only lines that people add are read.
_ACTIVATION = ("/activate", "/conda.sh")
_ADDED_LINE = lazy_pattern(r"PYTHONPATH|THREADS")
_IMPORT = lazy_pattern(
    r"(?:^|;)[ \t]*(?:from +([\w.]+) +import +(\([\w\s,]*|[\w ,]*)|import +([\w., ]+))",
    re.MULTILINE,
)


class Source(NamedTuple):
    """A text without its comments. `path` is empty for one that stands in the command."""

    kind: Kind
    text: str
    path: str = ""


def without_comments(text: str) -> str:
    """Return a shell or Python text without its comments and docstrings."""
    return _COMMENT.sub(lambda found: found["kept"] or "", text)


def statements(text: str) -> list[str]:
    """Split a text roughly into its statements. A pipeline stays whole."""
    return re.split(r"[;\n]|&&|\|\|", text.replace("\\\n", " "))


def words_of(statement: str) -> list[str]:
    """Split a statement roughly into its words, without their quotes."""
    words = _WORD.findall(_OWN_FOLDER.sub("$", statement))
    return [word.replace('"', "").replace("'", "").rstrip(",") for word in words]


class NamedFiles:
    """Follows the names of files from some first texts, and from each file that it finds."""

    def __init__(self, program: Program, first: Sequence[Source]) -> None:
        self._program = program
        self._variables = dict(program.env)
        # Where a relative path may lead: the command's folder, each script's own, and those that one changes to.
        self._folders = [program.cwd]
        self._seen = {source.path for source in first}
        self._waiting: list[tuple[Kind, str]] = []
        self._named: set[tuple[Kind, str]] = set()
        self.sources: list[Source] = []
        # A script sources a file that could not be worked out, or there are more files than are read.
        self.is_incomplete = False
        for source in first:
            self._scan(source)
        for flag, value in pairwise(program.typed):
            if flag in _ENV_FILE_FLAGS:
                self.add("settings", value)

    def add(self, kind: Kind, name: str) -> None:
        """Note a file that is to be read."""
        if name and len(self._named) < _MOST_NAMES and (kind, name) not in self._named:
            self._named.add((kind, name))
            self._waiting.append((kind, name))

    def read_all(self) -> None:
        """Read the files that are noted, and those that they name in turn."""
        while self._waiting:
            kind, name = self._waiting.pop(0)
            for path in self.paths_of(name):
                self._read(kind, path)

    def paths_of(self, name: str) -> list[str]:
        """Return the existing files that a word may stand for."""
        name = self.expanded(name)
        if "$" in name:
            name = name.rpartition("$")[2].partition("/")[2]
        paths = (path for folder in self._folders for path in _matches(os.path.normpath(os.path.join(folder, name))))
        return [path for path in dict.fromkeys(paths) if os.path.isfile(path)]

    def expanded(self, word: str) -> str:
        """Return a word with the values of the variables that are known."""

        def value(found: re.Match[str]) -> str:
            name = found[1] or found[2] or "HOME"
            return self._variables.get(name) or found[3] or found[0]

        return _VARIABLE.sub(value, word[:_LONGEST_PATH])[:_LONGEST_PATH]

    def _read(self, kind: Kind, path: str) -> None:
        # A file that a shell sources may be handed to a tool as well, so it is read once as each.
        is_known = path in self._seen or any(each.path == path and each.kind == kind for each in self.sources)
        if is_known:
            return
        if len(self.sources) == _MOST_FILES:
            self.is_incomplete = True
            return
        head = head_of(path) or ""
        if path.endswith(_ACTIVATION):
            head = "\n".join(filter(_ADDED_LINE.search, head.splitlines()))
        if head and "\0" not in head:
            self.sources.append(Source(kind, without_comments(head), path))
            self._scan(self.sources[-1])

    def _scan(self, source: Source) -> None:
        """Note the files that one text names."""
        if source.path:
            self._add_folder(os.path.dirname(source.path))
        for reader, names in _READ_UNASKED.items():
            if reader.search(source.text):
                for name in names:
                    self.add("settings", name)
        for statement in statements(source.text):
            for before, word in pairwise(["", *words_of(statement)]):
                self._scan_word(before, word, source.kind)
            if _READS_VARIABLES.search(statement):
                self._scan_for_settings(statement)
            if _MAKE.search(statement):
                self._scan_make(statement)

    def _scan_for_settings(self, statement: str) -> None:
        """Note each word of a statement as a file of settings, also those inside a quoted `$(...)`."""
        for word in (*words_of(statement), *words_of(statement.replace('"', ""))):
            if not word.endswith((".py", ".sh")):
                self.add("settings", word)

    def _scan_make(self, statement: str) -> None:
        """Note the folder and the Makefile that make's flags name."""
        for names_a_folder, value in _MAKES_FLAG.findall(" ".join(words_of(statement))):
            if names_a_folder:
                self._add_folder(os.path.join(self._program.cwd, self.expanded(value)))
            else:
                self.add("settings", value)

    def _scan_word(self, before: str, word: str, kind: Kind) -> None:
        flag, _, value = word.partition("=")
        in_shell = kind != "python"
        is_only_tested = before in ("-f", "-e", "-r")
        is_env_file = _ENV_FILE_NAME.search(word) and not is_only_tested
        is_input = in_shell and before == "<"
        if before in _ENV_FILE_FLAGS:
            self.add("settings", word)
        elif flag in _ENV_FILE_FLAGS:
            for name in (value, *value.split()):
                self.add("settings", name)
        elif in_shell and before in (".", "source"):
            self._add_sourced(word)
        elif in_shell and before == "cd":
            self._add_folder(os.path.join(self._program.cwd, self.expanded(word)))
        elif in_shell and (assignment := _ASSIGNMENT.fullmatch(word)):
            self._variables[assignment[1]] = self.expanded(assignment[2])
        elif word.endswith(".sh"):
            self.add("shell", word)
        elif is_env_file or is_input:
            self.add("settings", word)
        elif in_shell and self._is_shell_script(before, word):
            self.add("shell", word)

    def _add_sourced(self, word: str) -> None:
        self.add("shell", word)
        is_computed = "$" in self.expanded(word) and not word.endswith(_ACTIVATION)
        if is_computed and not self.paths_of(word):
            self.is_incomplete = True

    def _add_folder(self, folder: str) -> None:
        if folder not in self._folders and len(self._folders) < _MOST_FOLDERS:
            self._folders.append(folder)

    def _is_shell_script(self, before: str, word: str) -> bool:
        """Say whether a word is a script that a shell is given, or the path of one that is run."""
        if os.path.basename(before) in SHELLS:
            return not word.startswith("-")
        if "/" not in word or "*" in word or len(self._named) == _MOST_NAMES:
            return False
        programs = (path for path in self.paths_of(word) if os.access(path, os.X_OK))
        shebangs = ((head_of(path, 128) or "").partition("\n")[0] for path in programs)
        return any(re.match(r"#!.*\b(ba|da|a|z|k)?sh\b", shebang) for shebang in shebangs)


def _matches(path: str) -> list[str]:
    """Return the paths that a `*` in the last part stands for, as in `env.d/*.sh`."""
    folder, pattern = os.path.split(path)
    if "*" not in pattern:
        return [path]
    try:
        names = fnmatch.filter(sorted(os.listdir(folder or ".")), pattern)
    except (OSError, ValueError):
        return []
    return [os.path.join(folder, name) for name in names[: _MOST_FILES + 1]]


def local_modules(first: Iterable[Source], names: Iterable[str], roots: Sequence[str]) -> list[Source]:
    """Return these Python sources, the modules with these names, and all that those import from the folders `roots`.

    Installed packages are not among them.
    """
    found = list(first)
    seen = {source.path for source in found}
    waiting = [path for name in names for path in _module_paths(name, roots)]
    for source in found:
        waiting += _imported_paths(source, roots)
    while waiting and len(found) < _MOST_MODULES:
        path = waiting.pop(0)
        if path not in seen:
            seen.add(path)
            found.append(Source("python", without_comments(head_of(path) or ""), path))
            waiting += _imported_paths(found[-1], roots)
    return found


def _imported_paths(source: Source, roots: Sequence[str]) -> Iterator[str]:
    """Yield the files that a Python source imports, from its own folder or from `roots`."""
    folder = os.path.dirname(source.path)
    for package, members, modules in _IMPORT.findall(source.text)[:_MOST_NAMES]:
        dots = len(package) - len(package.lstrip("."))
        searched = [os.path.join(folder, *[".."] * (dots - 1))] if dots else list(dict.fromkeys([folder, *roots]))
        for name in re.findall(r"(?:^|[,(])\s*([\w.]+)", members or modules)[:_MOST_NAMES] or [""]:
            yield from _module_paths(f"{package}.{name}", searched)


def _module_paths(name: str, roots: Sequence[str]) -> Iterator[str]:
    """Yield the files that run when a dotted name is imported."""
    for root in roots:
        path = root
        for part in filter(None, name.split(".")):
            path = os.path.normpath(os.path.join(path, part))
            yield from filter(os.path.isfile, (f"{path}.py", f"{path}/__init__.py"))
            if not os.path.isdir(path):
                break
