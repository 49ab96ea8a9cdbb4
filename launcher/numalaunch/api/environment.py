"""Set a plan's variables in this process, and take them back."""

import os
import sys
from collections.abc import Mapping

# The counts that `place` has set and that nobody else chose.
_defaults: dict[str, str] = {}


def set_variables(changes: Mapping[str, str | None], defaults: Mapping[str, str]) -> None:
    """Make these changes to `os.environ`, where None removes a variable. `defaults` are hidden from joblib."""
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _defaults.clear()
    _defaults.update(defaults)
    if defaults:
        os.environ.get = _get_unless_for_joblib  # type: ignore[method-assign,assignment]


def changes_back(given: Mapping[str, str | None], before: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return the changes that take back the `given` variables, apart from those that the program has set since."""
    return {name: before[name] for name, value in given.items() if os.environ.get(name) == value}


def _get_unless_for_joblib(key: str, default: str | None = None) -> str | None:
    """Do as `os.environ.get` does, but hide our counts where joblib prepares its workers.

    It divides the CPUs among them only while it sees no count, and else gives each of them the whole count.
    """
    value = type(os.environ).get(os.environ, key, default)
    is_ours = key in _defaults and value == _defaults[key]
    if is_ours and sys._getframe(1).f_globals.get("__name__") == "joblib._parallel_backends":
        return default
    return value
