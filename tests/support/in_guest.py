"""What the tests under a kubelet and under systemd share: commands, waiting, and a process as /proc shows it."""

import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

PATIENCE = 300
STAND_IN = Path(__file__).with_name("health_server.py")


def output_of(*command, stdin=None, check=True):
    """Run a command and return its stdout. A failure shows both streams."""
    data = stdin.encode() if isinstance(stdin, str) else stdin or b""
    done = subprocess.run([*map(str, command)], input=data, capture_output=True, timeout=2 * PATIENCE)
    out, err = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    if check and done.returncode:
        pytest.fail(f"{' '.join(done.args)} exited {done.returncode}:\n{out}{err}")
    return out


def wait_until(condition, what, seconds=PATIENCE, pause=1):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"waited {seconds} s for {what}")
        time.sleep(pause)
    return value


@dataclass(frozen=True)
class Process:
    """Each property reads the kernel anew."""

    pid: int

    def read(self, name):
        return Path(f"/proc/{self.pid}/{name}").read_text()

    @property
    def cpus(self):
        return self.read("status").partition("Cpus_allowed_list:")[2].split()[0]

    @property
    def policy(self):
        return self.read("numa_maps").split()[1]

    @property
    def env(self):
        return dict(item.split("=", 1) for item in self.read("environ").split("\0") if item)

    @property
    def cgroup(self):
        return Path("/sys/fs/cgroup" + self.read("cgroup").strip().removeprefix("0::"))

    @property
    def cpuset(self):
        return (self.cgroup / "cpuset.cpus.effective").read_text().strip()
