"""What /proc says of processes and threads. One that has exited reads as None, or as nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from typing import NamedTuple

from .reader import Reader

# The kernel cuts a process's name at this length.
NAME_BYTES = 15
WATCHER_NAME = "numalaunch-wait"
_KERNEL_THREAD = 0x00200000
_COMMAND_BYTES = 32 << 10
# A server opens its port before its connections, so the lowest descriptors are enough.
_MOST_DESCRIPTORS = 4096
_MOST_ANCESTORS = 64
_LISTENING = "0A"


class Stat(NamedTuple):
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


def lineage(reader: Reader, pid: int) -> Iterator[int]:
    """A live process and its ancestors, nearest first."""
    for _ in range(_MOST_ANCESTORS):
        if not (stat := read_stat(reader, pid)):
            return
        yield pid
        pid = stat.parent


def thread_ids(reader: Reader, pid: int) -> list[int]:
    return sorted(map(int, reader.names(f"/proc/{pid}/task")))


def process_ids(reader: Reader) -> list[int]:
    return sorted(int(name) for name in reader.names("/proc") if name.isdigit())


def read_command(pid: int) -> str:
    """The start of a command line, with NUL between its words."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read(_COMMAND_BYTES)).strip("\0 \t\r\n")
    return ""


def listening_ports(pid: int) -> tuple[int, ...] | None:
    """The TCP ports that a process listens on in its own network, or None if its descriptors may not be read."""
    held, ports = set[str](), set[int]()
    try:
        with os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in islice(entries, _MOST_DESCRIPTORS):
                with suppress(FileNotFoundError):
                    held.add(os.readlink(entry.path))
    except OSError:
        return None
    for name in ("tcp", "tcp6") if any(link.startswith("socket:") for link in held) else ():
        with suppress(OSError), open(f"/proc/{pid}/net/{name}") as table:
            # The kernel lists those that listen before the connections, which may be very many.
            rows = takewhile(lambda row: row[3] == _LISTENING, map(str.split, islice(table, 1, None)))
            ports.update(int(row[1].partition(":")[2], 16) for row in rows if f"socket:[{row[9]}]" in held)
    return tuple(sorted(ports))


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
