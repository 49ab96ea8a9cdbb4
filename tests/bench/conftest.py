import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.lab import NUMALAUNCH, clean_env


@dataclass(frozen=True)
class Bench:
    """Runs `numalaunch bench` with a light load, which later options override."""

    folder: Path

    @property
    def out(self):
        return self.folder / "out"

    def start(self, *args, env=None):
        light = ["--requests", 8, "--concurrency", 4, "--output-tokens", 6, "--rounds", 2]
        return subprocess.Popen(
            [*NUMALAUNCH, "bench", *map(str, ["--out", self.out, *light, *args])],
            env=clean_env(TMPDIR=str(self.folder), **env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *args, status=0, env=None):
        with self.start(*args, env=env) as process:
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


@pytest.fixture(scope="module")
def module_bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))
