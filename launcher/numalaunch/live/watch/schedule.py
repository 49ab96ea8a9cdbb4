"""When the watcher repairs. Pure: it is told the time and what was read."""

from __future__ import annotations

SETTLE_SECONDS = 1.5
# Limits that never hold still are followed at this pace.
LONGEST_WAIT = 10.0
AT_WORK = 0.1
_FIRST_RETRY, _LAST_RETRY = 1.0, 300.0


class Schedule:
    def __init__(self, now: float) -> None:
        self.changed_at = now
        self._unrepaired_since: float | None = None
        self._retry_at: float | None = None
        self._pause = _FIRST_RETRY

    @property
    def is_settling(self) -> bool:
        return self._unrepaired_since is not None

    def changed(self, now: float) -> None:
        if self._unrepaired_since is None:
            self._unrepaired_since = now
        self.changed_at, self._pause = now, _FIRST_RETRY

    def repair_is_due(self, now: float, used_cpus: float) -> bool:
        if self._unrepaired_since is not None:
            return now - self.changed_at >= SETTLE_SECONDS or now - self._unrepaired_since >= LONGEST_WAIT
        return self._retry_at is not None and now >= self._retry_at and used_cpus >= AT_WORK

    def repaired(self, now: float, finished: bool) -> None:
        """An unfinished repair is tried again when the server works, and ever more rarely."""
        self._unrepaired_since = None
        self._retry_at = None if finished else now + self._pause
        self._pause = min(2 * self._pause, _LAST_RETRY)
