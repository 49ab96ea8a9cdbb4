"""Run one repair in a child process, so that what it loads and allocates is gone afterwards."""

from __future__ import annotations

import marshal
import os

from .mend import mend
from .result import Result


def repair_in_child(pid: int, interval: float) -> Result:
    try:
        reading, writing = os.pipe()
        with open(reading, "rb") as source, open(writing, "wb") as sink:
            if not (child := os.fork()):
                try:
                    sink.write(marshal.dumps(tuple(_repair(pid, interval))))
                    sink.close()
                finally:
                    os._exit(0)
            sink.close()
            output = source.read()
        os.waitpid(child, 0)
        return Result(*marshal.loads(output))
    except (OSError, EOFError) as error:
        reason = error.strerror if isinstance(error, OSError) else "its process was killed"
        return Result((f"warning: the repair did not finish ({reason}); it is tried again under load",), (pid,))


def _repair(pid: int, interval: float) -> Result:
    try:
        return mend(pid, interval)
    except Exception as error:  # the watcher must outlive any one repair
        return Result((f"warning: cannot repair: {error}",))
