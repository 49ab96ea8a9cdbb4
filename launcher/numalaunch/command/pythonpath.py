"""Judge whether a command behaves the same with our folder at the front of PYTHONPATH.

Only a short list of forms is known to be safe. Any other mention may test the variable, give it a default or use it as
one path, and then the hook would change what runs.
"""

import re
from enum import Enum, auto

from ..model.patterns import lazy_pattern
from .scripts import Scripts, only_prints
from .sources import Source, statements


class Use(Enum):
    """What a statement does with PYTHONPATH."""

    # It replaces, exports, unsets or prints the variable.
    HARMLESS = auto()
    # As `/app:$PYTHONPATH`, which leaves an empty entry if the variable was empty.
    EXTENDS = auto()
    # As `/app${PYTHONPATH:+:$PYTHONPATH}`, which leaves none.
    EXTENDS_IF_SET = auto()
    UNKNOWN = auto()


_MENTION = lazy_pattern(r"(?<!\w)PYTHONPATH\b")
_READ = r"(?:\$PYTHONPATH\b|\$\{PYTHONPATH(?::?-)?\})"
_READ_AS_ENTRIES = lazy_pattern(rf"(?<![^:]){_READ}(?![^:])")
_READ_IF_SET = lazy_pattern(rf"\$\{{PYTHONPATH:\+(?::{_READ}|{_READ}:)\}}")
_ASSIGNMENT = lazy_pattern(r"""(?<![\w${])PYTHONPATH=((?:"[^"]*"|'[^']*'|\$\([^)]{0,200}\)|[^\s"'])*)""")
_EXPORTS_OR_UNSETS = lazy_pattern(r"[\s{(]*((then|else|do) +)?(export|unset)( +\w+)+[\s})]*")
_EXPORTS_LATER = lazy_pattern(r"\bexport [\w ]{0,200}\bPYTHONPATH\b|\bset +(-\w*a|-o allexport)")
_ASSIGNMENT_IN_PYTHON = lazy_pattern(r"""\[["']PYTHONPATH["']\] *=(?!=)""")
# These give the same result for any value that is not empty.
_TEST_FOR_EMPTY = lazy_pattern(r"""(-[zn]|\[|\btest) +"?(\$PYTHONPATH|\$\{PYTHONPATH(:?[-+]\w*)?\})"?(?= *(\]|$))""")
_DEFAULT = lazy_pattern(r"\$\{PYTHONPATH:?[-=][^}]*\}")


def uses_in(scripts: Scripts) -> set[Use]:
    """Return the ways in which a command's texts and files use PYTHONPATH."""
    sources = [source for source in scripts.sources if "PYTHONPATH" in source.text]
    if scripts.program.env.get("PYTHONPATH"):
        # No default applies with or without us, so only a shell that reads the value can tell.
        lines = [line for source in sources if source.kind == "shell" for line in statements(source.text)]
        return {_use_in_shell(_without_defaults(line), is_exported=True) for line in lines}
    is_exported = "PYTHONPATH" in scripts.program.env or bool(_EXPORTS_LATER.search(scripts.all_text))
    uses = {use for source in sources for use in _uses_while_empty(source, is_exported)}
    if {Use.EXTENDS, Use.EXTENDS_IF_SET} <= uses:  # whether an empty entry is left depends on which runs first
        return {Use.UNKNOWN}
    return uses


def _uses_while_empty(source: Source, is_exported: bool) -> set[Use]:
    if source.kind == "shell":
        return {_use_in_shell(line, is_exported) for line in statements(source.text)}
    rest = source.text
    if source.kind == "python":
        rest = _ASSIGNMENT_IN_PYTHON.sub("", rest)
    # In an env file or a Makefile even an assignment is unsafe, since most tools let the environment win.
    return {Use.UNKNOWN if _MENTION.search(rest) else Use.HARMLESS}


def _without_defaults(statement: str) -> str:
    """Return a statement as it acts on a variable that is not empty."""
    if statement.strip().startswith(": "):  # as in `: ${PYTHONPATH:=/app}`
        return ""
    return _DEFAULT.sub("$PYTHONPATH", _TEST_FOR_EMPTY.sub("", statement))


def _use_in_shell(statement: str, is_exported: bool) -> Use:
    if not _MENTION.search(statement) or _EXPORTS_OR_UNSETS.fullmatch(statement):
        return Use.HARMLESS
    if only_prints(statement):
        has_operator = "${PYTHONPATH" in re.sub(_READ, "", statement)
        return Use.UNKNOWN if has_operator else Use.HARMLESS
    assignment = _ASSIGNMENT.search(statement)
    if not assignment:
        return Use.UNKNOWN
    before = statement[: assignment.start()]
    after = statement[assignment.end() :]
    # Otherwise the value would stay in the shell, whereas a variable that we have exported takes it to every child.
    reaches_children = is_exported or "export" in before.split() or after.strip()
    if _MENTION.search(before + " " + after) or not reaches_children:
        return Use.UNKNOWN
    return _use_in_value(assignment[1].replace('"', ""))


def _use_in_value(value: str) -> Use:
    if not _MENTION.search(value):
        return Use.HARMLESS
    if not _MENTION.search(_READ_IF_SET.sub("", value)):
        return Use.EXTENDS_IF_SET
    if not _MENTION.search(_READ_AS_ENTRIES.sub("", value)):
        return Use.EXTENDS
    return Use.UNKNOWN
