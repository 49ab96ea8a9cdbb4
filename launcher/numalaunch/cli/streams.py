"""Standard output and error that are full, closed or not UTF-8, for every subcommand."""

import contextlib
import errno
import io
import os
import select
import signal
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from ..model.errors import LaunchError

_STDOUT = 1
_STDERR = 2


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """Make a failed write to stdout end the command, and drop one to stderr. What cannot be encoded is spelt out."""
    _fill_closed_descriptors()
    out = _text(_STDOUT, sys.stdout)
    err = _text(_STDERR, sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            err.flush()
            out.flush()


def _fill_closed_descriptors() -> None:
    """Open each closed standard descriptor read-only, or the next file would take its number and get the output."""
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= _STDERR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _text(descriptor: int, present: TextIO | None) -> io.TextIOWrapper:
    encoding = getattr(present, "encoding", None) or "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(_Output(descriptor)), encoding, "backslashreplace", line_buffering=True)


class _Output(io.FileIO):
    """A descriptor that waits while it is full, and drops all that follows a failed write."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.failed = False

    def write(self, data: Any) -> int:
        while not self.failed:
            try:
                return os.write(self.fileno(), data)
            except BlockingIOError:
                select.select([], [self], [])
            except OSError as error:
                self.failed = True
                if self.fileno() == _STDOUT:
                    raise _ending(error) from None
        return len(data)


def _ending(error: OSError) -> BaseException:
    """Return what ends the command after a failed write to stdout."""
    if error.errno == errno.EPIPE:  # the reader has seen enough, as `head` does
        return SystemExit(128 + signal.SIGPIPE)
    reason = "it is closed" if error.errno == errno.EBADF else error.strerror
    return LaunchError(f"cannot write to standard output: {reason}; send it somewhere else")
