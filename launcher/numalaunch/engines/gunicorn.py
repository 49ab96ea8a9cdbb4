"""gunicorn, which forks its workers. Its config file is Python, which the launcher never runs."""

from __future__ import annotations

import os

from ..model.options import Given, variable
from .flags import Flags
from .pool import Pool

_DEFAULT_CONFIG = "gunicorn.conf.py"


class Gunicorn(Pool):
    name = "gunicorn"
    programs = ("gunicorn", "gunicorn.app.wsgiapp")
    port_flags = host_flags = ("--bind", "-b")
    spellings = {"workers": "-w", "config": "-c"}
    forks_in = ("gunicorn.arbiter", "spawn_worker")

    def worker_count(self) -> Given | None:
        return self._setting("workers") or variable(self.env, "WEB_CONCURRENCY")

    def file_with_count(self) -> str:
        if self._setting("workers") or not self.recognises(self.program):
            return ""
        if self._setting("config") or any(word.startswith("-c") for word in self.flags.args):
            return "its config file"
        return _DEFAULT_CONFIG if os.path.exists(self.program.path(_DEFAULT_CONFIG)) else ""

    def _setting(self, name: str) -> Given | None:
        words = [word.strip("\"'") for word in self.env.get("GUNICORN_CMD_ARGS", "").split()]
        return self.flags.get(name) or Flags(words, self.spellings, prefixes=False).get(name)


ENGINE = Gunicorn
