"""The warnings and remarks that go with a plan."""

from enum import Enum, auto
from typing import Literal, NamedTuple


class Harm(Enum):
    """What a note foretells, for a caller that chooses among plans or describes one."""

    RANKS_NOT_APART = auto()
    OUT_OF_MEMORY = auto()
    COUNT_OVERRIDDEN = auto()
    SAME_ALLOCATOR = auto()


class Note(NamedTuple):
    """A message about a plan. Its code is a stable name for users' programs; the launcher decides nothing by it."""

    code: str
    level: Literal["warning", "info"]
    message: str
    # How a launch prints it without --verbose: not at all, on a line of its own, or at the end of the last rank's.
    logged: Literal["never", "line", "aside"] = "never"
    harm: Harm | None = None

    def as_document(self) -> dict[str, str]:
        return {"code": self.code, "level": self.level, "message": self.message}


def warning(code: str, message: str, harm: Harm | None = None) -> Note:
    return Note(code, "warning", message, "line", harm)


def info(code: str, message: str, *, logged: bool = False) -> Note:
    return Note(code, "info", message, "line" if logged else "never")
