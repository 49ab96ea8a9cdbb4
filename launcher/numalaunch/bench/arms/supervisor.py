"""Start processes that cannot outlive the bench, and say how one of them ended."""

import asyncio
import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from subprocess import DEVNULL

from ...model.errors import LaunchError
from ...system.files import remove, write_whole
from ..results.wording import printable

_TAIL_LINES = 20
_TAIL_BYTES = 16384
_LOG_CLOSED = b"numalaunch: the rest is left out, since it may repeat the requests from --requests-from\n"
_REMOVE_FOLDER = "import shutil, sys; shutil.rmtree(sys.argv[1])"


@dataclass
class KeptProcess:
    """A command under a keeper."""

    label: str
    log: Path
    keeper: subprocess.Popen[bytes]
    connection: Connection
    pid: int = 0

    def read_number(self) -> int | None:
        """Read the keeper's next number, which is first the PID and then the status, or None if it has gone."""
        try:
            return int(self.connection.recv())
        except (EOFError, ConnectionError):
            return None

    @functools.cached_property
    def ending(self) -> str:
        """Wait for the end, and say in words how it came."""
        status = self.read_number()
        if status is None:
            return "lost the process that supervised it"
        if status >= 0:
            return f"exited with status {status}"
        number = -status
        words = f"was ended by signal {number} ({signal.strsignal(number)})"
        if number == signal.SIGKILL:
            words += ", which is how the kernel ends a process that runs out of memory"
        return words

    def tail(self, count: int = _TAIL_LINES) -> list[str]:
        try:
            with self.log.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - _TAIL_BYTES))
                text = file.read().decode(errors="replace")
        except OSError:
            return []
        return [line[:400] for line in printable(text).splitlines() if line.strip()][-count:]

    def close_log(self) -> None:
        """End the log here, since a server may print the user's requests. The keeper writes on, to a removed file."""
        try:
            kept = self.log.read_bytes()
            if not kept.endswith(_LOG_CLOSED):
                write_whole(str(self.log), kept + _LOG_CLOSED, 0o600)
        except OSError:
            remove(str(self.log))

    def log_ending(self) -> str:
        lines = self.tail()
        if not lines:
            return f"Its log, {self.log}, is empty."
        return "\n    ".join([f"The end of {self.log}:", *lines])


@dataclass
class Supervisor:
    """The processes of one arm. `cpus` confines them all."""

    arm: str
    logs: Path
    env: Mapping[str, str]
    secrets: Sequence[str]
    cpus: Iterable[int] = ()
    processes: dict[str, KeptProcess] = field(default_factory=dict)

    def start(self, name: str, command: Sequence[str], cleanup: Sequence[str] = ()) -> KeptProcess:
        """Start a command under a keeper. `cleanup` runs at the end, however that comes, even with no command."""
        connection, theirs = Pipe()
        with theirs:
            # Isolated from the working folder and PYTHONPATH, and then given this installation's path.
            code = f"import sys; sys.path[:] = {sys.path!r}; from {__package__}.keeper import main; main()"
            keeper_command = [sys.executable, "-I", "-c", code]
            keeper = subprocess.Popen(keeper_command, stdin=theirs.fileno(), stdout=DEVNULL, start_new_session=True)
        log = self.logs / f"{slug(self.arm)}-{slug(name)}.log"
        process = KeptProcess(f"{name} of the {self.arm} arm", log, keeper, connection)
        self.processes[name] = process
        job = {
            "command": list(command),
            "cleanup": list(cleanup),
            "env": dict(self.env),
            "cpus": list(self.cpus),
            "secrets": list(self.secrets),
            "log": str(log),
        }
        with contextlib.suppress(ConnectionError):
            connection.send(job)
        process.pid = process.read_number() or 0
        return process

    def write_scratch(self, name: str, text: str) -> Path:
        """Write a file into a new private folder, which goes when the processes do."""
        try:
            folder = tempfile.mkdtemp(prefix="numalaunch-bench-")
            path = Path(folder, name)
            self.start(folder, (), cleanup=[sys.executable, "-I", "-c", _REMOVE_FOLDER, folder])
            write_whole(str(path), text.encode(), 0o600)
        except OSError as error:
            raise LaunchError(f"cannot write a temporary file: {error.strerror}; set another TMPDIR") from None
        return path

    def raise_if_any_ended(self) -> None:
        for process in self.processes.values():
            if process.connection.poll():
                # Its last words are in the log once the keeper has gone.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.keeper.wait(3)
                raise LaunchError(f"{process.label} {process.ending}. {process.log_ending()}")

    async def watch(self) -> None:
        """Raise once a process has ended. It never returns."""
        while True:
            self.raise_if_any_ended()
            await asyncio.sleep(0.25)

    def begin_stopping(self) -> None:
        for process in self.processes.values():
            process.connection.close()

    def wait_until_stopped(self) -> None:
        for process in self.processes.values():
            process.keeper.wait()
        self.processes.clear()


def slug(name: str) -> str:
    return re.sub(r"[\W_]+", "-", name.lower()).strip("-")
