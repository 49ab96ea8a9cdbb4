"""Real cgroup v2 groups, for the tests that run as root on the multi-node kernel."""

import itertools
import time
from dataclasses import dataclass
from pathlib import Path

_NAMES = (f"test-{number}" for number in itertools.count())


@dataclass(frozen=True)
class Cgroup:
    path: Path

    def child(self, **limits):
        """A new group under this one, with the limits that `set` takes."""
        (self.path / "cgroup.subtree_control").write_text("+cpuset +cpu +memory")
        group = Cgroup(self.path / next(_NAMES))
        group.path.mkdir()
        group.set(**limits)
        return group

    def set(self, *, cpus=None, mems=None, quota=None, memory=None):
        """Change limits, also under running processes: two lists, a number of CPUs and a number of bytes."""
        cpu_max = None if quota is None else f"{round(quota * 100_000)} 100000"
        files = {"cpuset.cpus": cpus, "cpuset.mems": mems, "cpu.max": cpu_max, "memory.max": memory}
        for name, value in files.items():
            if value is not None:
                (self.path / name).write_text(str(value))

    def wrap(self, command):
        """A command line that joins this group and then execs `command`, keeping its PID."""
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self.path / "cgroup.procs"), *map(str, command)]

    def remove(self):
        """Kill whatever runs in this group or under it, and delete them all."""
        (self.path / "cgroup.kill").write_text("1")
        while "populated 1" in (self.path / "cgroup.events").read_text():
            time.sleep(0.05)
        for procs in sorted(self.path.rglob("cgroup.procs"), key=lambda path: -len(path.parts)):
            procs.parent.rmdir()
