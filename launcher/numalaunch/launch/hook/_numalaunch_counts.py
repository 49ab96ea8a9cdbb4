"""Keep the launcher's thread counts as defaults, which yield to any count that the program chooses.

They stay in the C environment, where maths libraries read them, and leave `os.environ`, where a program looks before
it sets a default of its own.
"""

import os

import _numalaunch_heap as heap

_LISTED = "_NUMALAUNCH_HOOK_COUNTS"
_COPIED = "copied"
_OPENMP = "OMP_NUM_THREADS"
# The launcher fills both lists from its table of libraries. The first follow OpenMP's count only while they are unset.
_FOLLOWERS = os.environ.get("_NUMALAUNCH_HOOK_FOLLOWING", "").split(":")
# Their libraries are written in Python and may read all of `os.environ`, so these defaults stay in it.
_READ_IN_PYTHON = os.environ.get("_NUMALAUNCH_HOOK_VISIBLE", "").split(":")

_defaults: "dict[str, str]" = {}


def adopt() -> None:
    """Take as defaults the counts that the launcher has listed, unless something has set them since."""
    words = os.environ.get(_LISTED, "").split(":")
    counts = dict(word.split("=") for word in words if word and word != _COPIED)
    for name, value in counts.items():
        # A copy of a parent's `os.environ` lacks the hidden defaults, so such a count that came with it was chosen.
        may_be_ours = _COPIED not in words or name in _READ_IN_PYTHON
        if may_be_ours and os.environ.get(name) == value:
            del os.environ[name]
    set_defaults(counts)


def set_defaults(counts: "dict[str, str]") -> None:
    """Set each of these counts that the program has not chosen."""
    os.environ.__class__ = _Environ
    for name, value in counts.items():
        follows_a_choice = name in _FOLLOWERS and _is_chosen(_OPENMP)
        if _is_chosen(name) or follows_a_choice:
            continue
        _defaults[name] = value
        if name in _READ_IN_PYTHON:
            os._Environ.__setitem__(os.environ, name, value)
        else:
            os.putenv(name, value)
    _list_for_children()
    heap.watch()


def _is_chosen(name: str) -> bool:
    return name in os.environ and name not in _defaults


def _withdraw(name: str) -> None:
    """Remove a default that the program is about to replace, and those that must follow it."""
    names = [name]
    if name == _OPENMP:
        names += _FOLLOWERS
    for each in names:
        if not _defaults.pop(each, None):
            continue
        if each in _READ_IN_PYTHON:
            del os.environ[each]
        else:
            os.unsetenv(each)
    _list_for_children()


def _list_for_children() -> None:
    """List the defaults for a child, which gets either a copy of `os.environ` or the C environment."""
    words = [f"{name}={value}" for name, value in _defaults.items()]
    os.environ[_LISTED] = ":".join([_COPIED, *words])
    os.putenv(_LISTED, ":".join(words))


class _Environ(os._Environ):  # type: ignore[type-arg]
    """`os.environ[name]` still gives a default, so that a program which relies on it does not fail."""

    def __getitem__(self, name: str) -> str:
        if name in _defaults:
            return _defaults[name]
        return str(super().__getitem__(name))

    def __contains__(self, name: object) -> bool:
        if name in _defaults:
            return name in _READ_IN_PYTHON
        return super().__contains__(name)

    def __setitem__(self, name: str, value: str) -> None:
        if name in _defaults:
            _withdraw(name)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        if name in _defaults:
            _withdraw(name)
        else:
            super().__delitem__(name)

    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, value: str) -> str:  # type: ignore[override]
        if not _is_chosen(key):
            self[key] = value
        return self[key]
