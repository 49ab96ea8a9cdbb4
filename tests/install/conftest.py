import subprocess
from pathlib import Path

import pytest

from support.lab import NUMALAUNCH, clean_env


class Host:
    """A temporary folder with an engine's configuration, a build to install, and a place to install it."""

    def __init__(self, root):
        self.root = root
        self.config = root / "etc" / "config"
        self.link = root / "lib" / "numalaunch"
        self.program = str(self.link / "numalaunch-runc")
        self.config.parent.mkdir()
        (root / "bin").mkdir()
        self.folder = self.small_build("one")

    def small_build(self, build):
        """A stand-in for a standalone folder, which is quicker to copy. test_releases.py installs the real one too."""
        folder = self.root / f"build-{build}"
        for name in ("bin", "etc", "lib", "licenses", "packages"):
            (folder / name).mkdir(parents=True)
        for name in ("contents", "numalaunch-runc"):
            (folder / name).touch()
        self.script(folder / "numalaunch", f'[ "$1" = --version ] && echo numalaunch 9.9.9 || echo {build}')
        return folder

    def script(self, path, text):
        """Write a program. A bare name goes first on the PATH of `run`."""
        path = self.root / "bin" / path
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return str(path)

    def run(self, engine, *options, status=0, launcher=None):
        source = [] if launcher else ["--folder", self.folder]
        arguments = ["install-runtime", engine, "--config", self.config, "--into", self.link, *source, *options]
        env = clean_env()
        env["PATH"] = f"{self.root / 'bin'}:{env['PATH']}"
        command = [*(launcher or NUMALAUNCH), *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True, umask=0o077)
        assert done.returncode == status, done.stderr
        return done

    def refusal(self, engine, *options, **how):
        """The message of a run that must fail and change nothing."""
        before = self.state()
        done = self.run(engine, *options, status=125, **how)
        assert self.state() == before
        return done.stderr

    def state(self):
        statuses = {path: path.lstat() for path in Path(self.root).rglob("*")}
        return {path: (status.st_ino, status.st_mtime_ns) for path, status in statuses.items()}


@pytest.fixture
def host(tmp_path_factory):
    return Host(tmp_path_factory.mktemp("host"))
