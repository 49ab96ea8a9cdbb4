"""Plan every replica of one command, with the planner that `run` uses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..model.errors import LaunchError
from ..model.options import OPTIONS, Given
from ..model.phrases import quoted
from ..model.plan import Note, Plan
from ..resolve.resolution import resolve
from ..system.reader import Reader


def replica_name(index: int) -> str:
    return f"replica-{index}"


def fill(words: Iterable[str], index: int, port: int) -> list[str]:
    """Only these two placeholders are replaced, so other braces, as in JSON, stay."""
    return [word.replace("{port}", str(port)).replace("{replica}", str(index)) for word in words]


def require_command(command: Sequence[str]) -> None:
    if not command or not command[0] or command[0].startswith("-"):
        found = f"the command starts with {quoted(command[0].partition('=')[0])}" if command else "no command was given"
        raise LaunchError(f"{found}; write the server's whole command after --, as in -- vllm serve MODEL")


def plan_replicas(
    flags: Mapping[str, Given], commands: Sequence[Sequence[str]], env: Mapping[str, str], reader: Reader
) -> list[Plan]:
    return [
        resolve({**flags, "replica": Given(f"{index}/{len(commands)}", "--replicas")}, command, env, reader).plan
        for index, command in enumerate(commands)
    ]


def as_words(flags: Mapping[str, Given]) -> list[str]:
    """Launch options as `run` takes them."""
    return [f"--{name}={flags[name].text}" for name in OPTIONS if name in flags]


def warnings_of(plans: Iterable[Plan]) -> list[Note]:
    """Each warning once, however many replicas have it."""
    notes = {note.message: note for plan in plans for note in plan.notes if note.level == "warning"}
    return list(notes.values())
