"""Remember the restarts that watchers have caused, so that a flapping pool cannot cause a loop.

The history must outlive the server and its container. A pod keeps /dev/shm when a container restarts, and Docker
keeps /tmp, so it is written to both.
"""

from __future__ import annotations

import os
import re
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress

from ...model.parsers import natural
from ...system.files import write_whole
from ...system.launch_record import FOLDERS, LaunchRecord
from ...system.reader import LiveReader

FIRST_HOLD = 10.0
SECOND_HOLD = 600.0
_FORGOTTEN_AFTER = 86_400
_MOST_KEPT = 12
# What a supervisor names anew at each start: a container's id, or a transient unit's.
_RUN_ID = re.compile(r"[0-9a-f]{32,}")


def history_name(cgroups: str, record: LaunchRecord) -> str:
    """The same for a server and the one that replaces it."""
    identity = _RUN_ID.sub("", cgroups), record.plan.engine, record.plan.replica, record.options.get("cpus")
    return f"numalaunch-restarts-{os.geteuid()}-{zlib.crc32(ascii(identity).encode()):08x}"


class History:
    def __init__(self, name: str, folders: Sequence[str] = FOLDERS) -> None:
        self._paths = [f"{folder}/{name}" for folder in folders]

    def hold(self) -> float:
        """How long the limits must have held still before a restart. It doubles with each restart of the last day."""
        count = len(self._recent())
        return SECOND_HOLD * (1 << count - 1) if count else FIRST_HOLD

    def add(self) -> bool:
        """Whether a restart could be noted anywhere."""
        text, noted = " ".join(map(str, [*self._recent(), int(time.time())])), False
        for path in self._paths:
            with suppress(OSError):
                write_whole(path, text.encode(), 0o644)
                noted = True
        return noted

    def _recent(self) -> list[int]:
        words = (word for path in self._paths for word in (LiveReader().text(path) or "").split()[-_MOST_KEPT:])
        times = {natural(word) or 0 for word in words}
        return sorted(at for at in times if abs(time.time() - at) < _FORGOTTEN_AFTER)[-_MOST_KEPT:]
