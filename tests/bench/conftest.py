import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.lab import NUMALAUNCH, clean_env

# Unpatched, `check` samples each arm for two seconds. With this it samples for the shortest time that it accepts.
WITH_A_BRIEF_CHECK = """
import sys
from numalaunch.__main__ import main
from numalaunch.bench.arms import base
assert base._CHECK_SECONDS
base._CHECK_SECONDS = 0.1
sys.exit(main())
"""


@dataclass(frozen=True)
class Bench:
    """Runs `numalaunch bench` with a light load, which later options override.

    A test of what `check` finds asks for `full_check`, and gets the command as it is installed.
    """

    folder: Path

    @property
    def out(self):
        return self.folder / "out"

    def words(self, *args):
        light = ["--requests", 8, "--concurrency", 4, "--output-tokens", 6, "--rounds", 2]
        return ["bench", *map(str, ["--out", self.out, *light, *args])]

    def start(self, *args, env=None, full_check=False):
        launcher = NUMALAUNCH if full_check else [sys.executable, "-I", "-c", WITH_A_BRIEF_CHECK]
        return subprocess.Popen(
            [*launcher, *self.words(*args)],
            env=clean_env(TMPDIR=str(self.folder), **env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *args, status=0, **how):
        with self.start(*args, **how) as process:
            try:
                stdout, stderr = process.communicate(timeout=600)
            finally:
                process.kill()
        assert process.returncode == status, stderr
        assert "Traceback" not in stderr
        return subprocess.CompletedProcess(args, status, stdout, stderr)

    def saved(self):
        return json.loads((self.out / "result.json").read_text())


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture
def refusal(bench, call):
    """The message of a bench that ends before it starts anything."""

    def refusal(*args, status=125):
        done = call(*bench.words(*args), check=False)
        assert done.returncode == status, done.stderr
        return done.stderr

    return refusal


@pytest.fixture(scope="module")
def module_bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))
