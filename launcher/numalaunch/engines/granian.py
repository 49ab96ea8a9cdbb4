"""granian, which starts its workers in Python's default way, or as threads on a free-threaded Python."""

from __future__ import annotations

import os

from ..model.options import Given, variable
from .pool import Pool


class Granian(Pool):
    name = "granian"
    programs = ("granian",)
    port_variable = "GRANIAN_PORT"
    host_variable = "GRANIAN_HOST"
    spellings = {"workers": ""}
    forks_in = ("granian.server", "start")

    def worker_count(self) -> Given | None:
        shebang = (self.installation.script or "").partition("\n")[0].removeprefix("#!").strip()
        if os.path.realpath(self.program.python or shebang).endswith(tuple(f"{digit}t" for digit in range(10))):
            return None  # one process
        return self.flags.get("workers") or variable(self.env, "GRANIAN_WORKERS")


ENGINE = Granian
