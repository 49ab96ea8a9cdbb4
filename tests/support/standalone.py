"""The standalone folder, built as a user builds it."""

import subprocess
import sys

from support.lab import ROOT, need_program

SCRIPT = ROOT / "scripts" / "build-standalone"


def build(folder):
    """A strict umask shows that a container's user does not depend on the builder's."""
    for program in ("dpkg-query", "gcc"):
        need_program(program, "the standalone launcher is built on Debian or Ubuntu, with gcc and libnuma1")
    done = subprocess.run([sys.executable, SCRIPT, folder], capture_output=True, text=True, umask=0o077)
    assert done.returncode == 0, done.stderr
    return folder
