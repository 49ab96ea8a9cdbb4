"""Set a plan's variables in this process, and take them back.

The counts are only defaults. They yield to a count that the program chooses later, and to a library that divides the
CPUs among workers of its own. Unlike those of a launch's hook they stay in `os.environ`, where the caller expects them.
"""

import os
import sys
from collections.abc import Mapping

from ..engines.libraries import FOLLOWERS, OPENMP
from ..model.parsers import natural

# These prepare their workers' variables. A worker gets its part of the CPUs only while they see no count.
_DIVIDERS = ("joblib._parallel_backends", "ray._private.services")

# The counts that `place` has set and that nobody else chose.
_defaults: dict[str, str] = {}


def set_variables(changes: Mapping[str, str | None], defaults: Mapping[str, str]) -> None:
    """Make these changes to `os.environ`, where None removes a variable. `defaults` are the counts among them."""
    _defaults.clear()
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _defaults.update(defaults)
    if defaults and not isinstance(os.environ, _WithDefaults):
        # A launch's hook may have given it a class of its own, which must go on working.
        os.environ.__class__ = type("_Environ", (_WithDefaults, type(os.environ)), {})


def changes_back(given: Mapping[str, str | None], before: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return the changes that take back the `given` variables, apart from those that the program has set since."""
    return {name: before[name] for name, value in given.items() if os.environ.get(name) == value}


def _is_default(name: str) -> bool:
    return name in _defaults and name in os.environ and os.environ[name] == _defaults[name]


def _is_asked_by_a_divider() -> bool:
    """Return whether the caller's caller is one of the libraries that divide the CPUs."""
    return sys._getframe(2).f_globals.get("__name__") in _DIVIDERS


class _WithDefaults(os._Environ):  # type: ignore[type-arg]
    def __setitem__(self, name: str, value: str) -> None:
        """Set a variable. A new count for OpenMP removes the defaults that its followers would prefer to it."""
        if name == OPENMP and value != _defaults.get(OPENMP):
            for follower in filter(_is_default, FOLLOWERS):
                del self[follower]
        super().__setitem__(name, value)

    def setdefault(self, key: str, value: str) -> str:  # type: ignore[override]
        """Take the program's own default in place of a higher count of ours."""
        if _is_default(key) and 0 < (natural(value) or 0) < (natural(self[key]) or 0):
            self[key] = value
        return str(super().setdefault(key, value))

    def get(self, key: str, default: object = None) -> object:
        if _is_default(key) and _is_asked_by_a_divider():
            return default
        return super().get(key, default)

    def copy(self) -> dict[str, str]:
        if _is_asked_by_a_divider():
            return {name: value for name, value in self.items() if not _is_default(name)}
        return super().copy()
