"""What /proc says of processes and threads. One that has exited reads as None, or as nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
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
    """The fields of a thread's stat file. Times are in clock ticks, and `resident_pages` is the whole process's."""

    name: str
    state: str
    parent: int
    kernel: bool
    ticks: int
    started: int
    resident_pages: int
    cpu: int


def read_stat(reader: Reader, pid: int, tid: int | None = None) -> Stat | None:
    """Read the stat file of one thread, by default the main one."""
    return parse_stat(reader.text(f"/proc/{pid}/task/{tid or pid}/stat") or "")


def parse_stat(text: str) -> Stat | None:
    """Parse a stat file. The name in it is whatever the thread chose, parentheses and newlines included."""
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
    """Yield a live process and its ancestors, nearest first."""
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
    """Return the start of a command line, with NUL between its words."""
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read(_COMMAND_BYTES)).strip("\0 \t\r\n")
    return ""


def listening_ports(pid: int) -> tuple[int, ...] | None:
    """Return the TCP ports that a process listens on in its own network, or None if that may not be read."""
    try:
        sockets = _sockets_of(pid)
    except OSError:
        return None
    if not sockets:
        return ()
    ports = {port for table in ("tcp", "tcp6") for socket, port in _listeners(pid, table) if socket in sockets}
    return tuple(sorted(ports))


def _sockets_of(pid: int) -> set[str]:
    """Return the sockets among a process's lowest descriptors, each as `socket:[INODE]`. It raises OSError."""
    links = set()
    with os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in islice(entries, _MOST_DESCRIPTORS):
            with suppress(FileNotFoundError):
                links.add(os.readlink(entry.path))
    return {link for link in links if link.startswith("socket:")}


def _listeners(pid: int, table: str) -> Iterator[tuple[str, int]]:
    """Yield each listening socket of a process's network, with its port."""
    with suppress(OSError), open(f"/proc/{pid}/net/{table}") as lines:
        for line in islice(lines, 1, None):
            _, address, _, state, _, _, _, _, _, inode, *_ = line.split()
            if state != _LISTENING:  # the kernel lists those first, and the connections may be very many
                return
            yield f"socket:[{inode}]", int(address.partition(":")[2], 16)


def users_of(reader: Reader, pid: int) -> set[int]:
    """Return the real, effective, saved and filesystem user ids of a process."""
    return set(map(int, reader.fields(f"/proc/{pid}/status").get("Uid", "").split()))


def read_processes(reader: Reader) -> dict[int, Stat]:
    """Return every process in sight but the watchers, which are part of no server even where PID 1 adopted one."""
    stats = ((pid, read_stat(reader, pid)) for pid in process_ids(reader))
    return {pid: stat for pid, stat in stats if stat and stat.name != WATCHER_NAME}


def children_by_parent(reader: Reader) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid, stat in read_processes(reader).items():
        children.setdefault(stat.parent, []).append(pid)
    return children


def printable(text: str, most: int = 200) -> str:
    """Cut another process's text to length, and put `?` for whatever could start a line or steer a terminal."""
    if len(text) > most:
        text = text[:most] + "..."
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else "?" for letter in text)
