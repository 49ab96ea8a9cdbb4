"""uvicorn, which starts each worker as a new Python."""

from __future__ import annotations

from ..model.options import Given, variable
from ..model.parsers import is_true
from .pool import Pool


class Uvicorn(Pool):
    name = "uvicorn"
    programs = ("uvicorn",)
    port_variable = "UVICORN_PORT"
    host_variable = "UVICORN_HOST"
    spellings = {"workers": "", "reload": "", "env-file": ""}
    forks_in = ("uvicorn.supervisors", "start")

    def worker_count(self) -> Given | None:
        return None if self._reloads() else self._own_count() or variable(self.env, "WEB_CONCURRENCY")

    def file_with_count(self) -> str:
        named = self.flags.get("env-file") or variable(self.env, "UVICORN_ENV_FILE")
        return "its env file" if named and not self._reloads() and not self.worker_count() else ""

    def _own_count(self) -> Given | None:
        return self.flags.get("workers") or variable(self.env, "UVICORN_WORKERS")

    def _reloads(self) -> bool:
        """It then runs one worker, whatever the count."""
        return self.flags.is_on("reload") or is_true(self.env.get("UVICORN_RELOAD", ""))


ENGINE = Uvicorn
