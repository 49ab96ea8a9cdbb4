"""Every test in this folder runs as root under `scripts/numa-vm --systemd`, and may write anywhere."""

import shutil
import uuid
from pathlib import Path

import pytest

from support.in_guest import Process, output_of


class Systemd:
    """`systemd("restart", unit)` runs systemctl and returns its stdout."""

    def __init__(self):
        self.units = []

    def __call__(self, *arguments, **how):
        return output_of("systemctl", *arguments, **how)

    def run(self, *command, **properties):
        """Start a transient service and return its name: `run("sleep", 9, AllowedCPUs="8-11")`."""
        unit = f"test-{uuid.uuid4().hex[:8]}.service"
        self.units.append(unit)
        options = [f"--property={name}={value}" for name, value in properties.items()]
        output_of("systemd-run", f"--unit={unit}", *options, "--", *command)
        return unit

    def install(self, *paths):
        """Load unit files without starting them."""
        for path in paths:
            shutil.copy(path, "/etc/systemd/system")
            self.units.append(path.name)
        self("daemon-reload")

    def process(self, unit):
        """The unit's main process, or None while it has none."""
        pid = int(self("show", "--value", "--property=MainPID", unit))
        return Process(pid) if pid else None

    def journal(self, unit):
        return output_of("journalctl", "--output=cat", f"--unit={unit}")


@pytest.fixture
def systemd():
    """A Systemd whose units are stopped and removed after the test. A failure shows their journals."""
    systemd = Systemd()
    yield systemd
    for unit in systemd.units:
        systemd("stop", unit.replace("@.", "@*."), check=False)
        print(systemd.journal(unit.replace("@.", "@*.")))
        Path("/etc/systemd/system", unit).unlink(missing_ok=True)
    systemd("daemon-reload")
    systemd("reset-failed")
