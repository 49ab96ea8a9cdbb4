"""Keep the launcher's thread counts as defaults, which yield to any count that the program chooses.

They stay in the C environment, where maths libraries read them, and leave `os.environ`, where a program looks before
it sets a default of its own.
"""

import os

_LISTED = "_NUMALAUNCH_HOOK_COUNTS"
_OPENMP = "OMP_NUM_THREADS"
# The launcher fills both lists from its table of libraries. The first follow OpenMP's count only while they are unset.
_FOLLOWERS = os.environ.get("_NUMALAUNCH_HOOK_FOLLOWING", "").split(",")
# Their libraries are written in Python and may read all of `os.environ`, so these defaults stay in it.
_READ_IN_PYTHON = os.environ.get("_NUMALAUNCH_HOOK_VISIBLE", "").split(",")

_defaults: "dict[str, str]" = {}


def adopt() -> None:
    """Take as defaults the counts that the launcher has listed, unless something has changed them since."""
    counts = dict(pair.split("=") for pair in os.environ.get(_LISTED, "").split(",") if pair)
    for name, value in counts.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    set_defaults(counts)


def set_defaults(counts: "dict[str, str]") -> None:
    """Set each of these counts that the program has not chosen."""
    os.environ.__class__ = _Environ
    for name, value in counts.items():
        if not (_is_chosen(name) or (name in _FOLLOWERS and _OPENMP in counts and _is_chosen(_OPENMP))):
            _defaults[name] = value
            if name in _READ_IN_PYTHON:
                os._Environ.__setitem__(os.environ, name, value)
            else:
                os.putenv(name, value)
    _list_for_children()


def _is_chosen(name: str) -> bool:
    return name in os.environ and name not in _defaults


def _withdraw(name: str) -> None:
    for each in (name, *_FOLLOWERS) if name == _OPENMP else (name,):
        if not _defaults.pop(each, None):
            continue
        if each in _READ_IN_PYTHON:
            del os.environ[each]
        else:
            os.unsetenv(each)
    _list_for_children()


def _list_for_children() -> None:
    os.environ[_LISTED] = ",".join(f"{name}={value}" for name, value in _defaults.items())


class _Environ(os._Environ):  # type: ignore[type-arg]
    """`os.environ[name]` still gives a default, so that a program which relies on it does not fail."""

    def __getitem__(self, name: str) -> str:
        return _defaults[name] if name in _defaults else str(super().__getitem__(name))

    def __contains__(self, name: object) -> bool:
        return name in _READ_IN_PYTHON if name in _defaults else super().__contains__(name)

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
