"""Really start a stand-in vLLM from scripts and shell texts, without the launcher and with it."""

import ast
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass

from support.lab import NUMALAUNCH
from support.launcher import cpu_ids

BIND = "VLLM_CPU_OMP_THREADS_BIND"
# A console script, like the real one. It adds a line to the report for each start.
STAND_IN = f"""#!{sys.executable}
import os, sys
if sys.argv[1:2] != ["serve"]:
    sys.exit(print("0.35.0"))
entries = open("/proc/self/environ").read().split("\\0")[:-1]
seen = {{"args": sys.argv[1:], "env": dict(entry.split("=", 1) for entry in entries), "cwd": os.getcwd()}}
seen.update(name=open("/proc/self/comm").read(), path=sys.path, site=os.environ.get("SEEN_BY_SITE"))
seen.update(cpus=sorted(os.sched_getaffinity(0)), input=sys.stdin.read())
print(seen, file=open(os.path.abspath(__file__ + "/../..").removesuffix("/venv") + "/report", "a"))
"""
_PLANNED = (BIND, "CPU_VISIBLE_MEMORY_NODES", "PWD")  # a shim is a shell script, and a shell sets PWD


@dataclass(frozen=True)
class Start:
    status: int
    output: str
    log: str
    servers: list

    @property
    def groups(self):
        """The first server's bind list."""
        text = self.servers[0]["env"].get(BIND, "")
        return [cpu_ids(group) for group in text.split("|")] if text[:1].isdigit() else None

    def less_the_plan(self):
        """All that a server and its parent could notice, but for what a plan is meant to change."""
        servers = [
            {**seen, "cpus": None, "env": {name: value for name, value in seen["env"].items() if name not in _PLANNED}}
            for seen in self.servers
        ]
        return self.status, self.output, servers


class Folder:
    """A home with `vllm` on PATH and another in a virtual environment."""

    def __init__(self, path, files=None):
        self.path = path
        standard = {"bin/vllm": STAND_IN, "venv/bin/vllm": STAND_IN, "venv/bin/activate": f"PATH={path}/venv/bin:$PATH"}
        for name, text in {**standard, **(files or {})}.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_text(text)
            (path / name).chmod(0o755)
        self.env = {
            "PATH": f"{path}/bin:{os.path.dirname(sys.executable)}:/usr/bin:/bin",
            "HOME": str(path),
            "TMPDIR": str(path),
            "VLLM_CPU_KVCACHE_SPACE": "1",
        }

    def plain(self, command, env=None):
        report = self.path / "report"
        report.write_text("")
        how = {"cwd": self.path, "env": self.env | (env or {}), "input": "typed", "timeout": 120}
        done = subprocess.run(command, capture_output=True, text=True, **how)
        return Start(
            done.returncode, done.stdout, done.stderr, list(map(ast.literal_eval, report.read_text().splitlines()))
        )

    def launched(self, command, env=None, options="", launcher=NUMALAUNCH):
        """Pinned whatever quota the test runs under."""
        return self.plain([*launcher, "--pin=always", "--device=cpu", *shlex.split(options), "--", *command], env)
