"""What /proc says of processes and threads. One that has exited reads as None, or as nothing."""

import os
from dataclasses import dataclass

from .reader import Reader

# The kernel cuts a process's name at this length.
NAME_BYTES = 15
WATCHER_NAME = "numalaunch-wait"
_KERNEL_THREAD = 0x00200000


@dataclass(frozen=True, slots=True)
class Stat:
    """Times are in clock ticks. `resident_pages` is the whole process's."""

    name: str
    state: str
    parent: int
    kernel: bool
    ticks: int
    started: int
    resident_pages: int
    cpu: int


def read_stat(reader: Reader, pid: int, tid: int | None = None) -> Stat | None:
    """Of one thread, by default the main one."""
    return parse_stat(reader.text(f"/proc/{pid}/task/{tid or pid}/stat") or "")


def parse_stat(text: str) -> Stat | None:
    """The name is whatever the thread chose, parentheses and newlines included."""
    head, _, tail = text.rpartition(") ")
    fields = tail.split()
    if not head or len(fields) < 37:
        return None
    return Stat(
        name=printable(os.fsencode(head.partition("(")[2]).decode(errors="replace")),
        state=fields[0],
        parent=int(fields[1]),
        kernel=bool(int(fields[6]) & _KERNEL_THREAD),
        ticks=int(fields[11]) + int(fields[12]),
        started=int(fields[19]),
        resident_pages=int(fields[21]),
        cpu=int(fields[36]),
    )


def thread_ids(reader: Reader, pid: int) -> list[int]:
    return sorted(map(int, reader.names(f"/proc/{pid}/task")))


def process_ids(reader: Reader) -> list[int]:
    return sorted(int(name) for name in reader.names("/proc") if name.isdigit())


def users_of(reader: Reader, pid: int) -> set[int]:
    """The real, effective, saved and filesystem user ids of a process."""
    return set(map(int, reader.fields(f"/proc/{pid}/status").get("Uid", "").split()))


def read_processes(reader: Reader) -> dict[int, Stat]:
    """Every process in sight, in one pass over /proc. A watcher is part of no server, even where PID 1 adopted it."""
    stats = ((pid, read_stat(reader, pid)) for pid in process_ids(reader))
    return {pid: stat for pid, stat in stats if stat and stat.name != WATCHER_NAME}


def children_by_parent(reader: Reader) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid, stat in read_processes(reader).items():
        children.setdefault(stat.parent, []).append(pid)
    return children


def printable(text: str, most: int = 200) -> str:
    """Another process's text, cut to length and with `?` for whatever could start a line or steer a terminal."""
    text = text if len(text) <= most else text[:most] + "..."
    return text if text.isprintable() else "".join(letter if letter.isprintable() else "?" for letter in text)
