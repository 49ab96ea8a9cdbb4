"""The variables through which a launch instructs its hooks.

All have one shape: the name begins with `_NUMALAUNCH_HOOK_`, and the value is a list of words joined by colons, as in
PATH. An empty list is an unset variable. So a shell and any Python can read them without importing anything, and no
script can trip over a quote in one. They are no part of the interface. The files in launch/hook/ and launch/shims/
cannot import this module, and spell out the names that they need.
"""

from collections.abc import Iterable, Mapping

PREFIX = "_NUMALAUNCH_HOOK_"
# The command that runs the launcher.
LAUNCHER = f"{PREFIX}LAUNCHER"
# How the names of engines' programs and modules begin. The launcher is asked about no other program.
ENGINES = f"{PREFIX}ENGINES"
# One word: the pool that is planned already, and whose master is to place its workers. The master removes it.
POOL = f"{PREFIX}POOL"
# NAME=VALUE for each thread count that is only a default. In a copy of `os.environ`, `copied` stands before them.
COUNTS = f"{PREFIX}COUNTS"
# The names of the counts that yield to a program's own OpenMP count.
FOLLOWING = f"{PREFIX}FOLLOWING"
# The names of the counts that their libraries look for in `os.environ`, and that therefore stay in it.
VISIBLE = f"{PREFIX}VISIBLE"
# MODULE=VARIABLE for each library whose import, while that count is 1, is to steady the heap.
HEAP = f"{PREFIX}HEAP"
# One word: the launch record in hex, from which an inner launch undoes this one.
RECORD = f"{PREFIX}RECORD"
# Those of the two words below that hold.
PYTHONPATH = f"{PREFIX}PYTHONPATH"

# PYTHONPATH was set, to nothing.
WAS_EMPTY = "was-empty"
# Our folder stands for an empty entry, which means the current folder, as `/app:$PYTHONPATH` would have left one.
EMPTY_ENTRY = "empty-entry"


def joined(lists: Mapping[str, Iterable[str]]) -> dict[str, str]:
    """Return the variables that hold these lists."""
    values = {name: ":".join(each) for name, each in lists.items()}
    return {name: value for name, value in values.items() if value}


def words(env: Mapping[str, str], name: str) -> list[str]:
    """Return the list that a variable holds."""
    return [word for word in env.get(name, "").split(":") if word]
