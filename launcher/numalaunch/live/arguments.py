"""What check and repin are asked, checked before anything is sampled."""

from __future__ import annotations

import sys

from ..model import parsers
from ..model.errors import LaunchError
from ..model.phrases import nearest
from .findings import CODES

_LARGEST_PID = 1 << 22
_INTERVALS = (0.1, 3600.0)


def pid(text: str) -> int:
    number = parsers.natural(text)
    if not number or number > _LARGEST_PID:
        raise ValueError(f"write a process id from 1 to {_LARGEST_PID}")
    return number


def interval(text: str) -> float:
    number = text.removesuffix("s")
    if parsers.natural(number.replace(".", "", 1)) is None or not _INTERVALS[0] <= float(number) <= _INTERVALS[1]:
        raise ValueError("write a number of seconds from {:g} to {:g}".format(*_INTERVALS))
    return float(number)


def codes(text: str) -> tuple[str, ...]:
    names = [parsers.name_of(word) for word in text.split(",") if word.strip()]
    unknown = [name for name in names if name not in CODES]
    if unknown or not names:
        raise ValueError(f"the nearest finding is {nearest([*unknown, ''][0], CODES)}; choose from {', '.join(CODES)}")
    return tuple(names)


def require_psutil(command: str) -> None:
    """psutil has compiled code, so the zipapp cannot carry it."""
    try:
        import psutil  # noqa: F401
    except ImportError as error:
        raise LaunchError(
            f"{command} needs psutil, which {sys.executable} cannot import ({error}); install it with"
            f" `{sys.executable} -m pip install psutil`, or run this file with the engine's own Python"
        ) from None
