"""The real gVisor, which stores a mask and does nothing with it."""

import pytest

from support.lab import LAB, need_cpus, need_path
from support.launcher import run

# gunicorn's master stops when a worker cannot load the app, which here is once the worker has been given its share.
STOPS_AT_ONCE = ["--workers=2", "--bind=unix:/dev/shm/socket", "absent:app"]


@pytest.fixture
def sandbox(tmp_path):
    need_cpus(2)
    runsc = need_path(LAB / "runsc/usr/bin/runsc", "run .ci/install")
    return [runsc, f"--root={tmp_path}", "--network=none", "--ignore-cgroups", "do"]


@pytest.mark.parametrize("pin", ["auto", "always"])
def test_a_launch_claims_no_mask_and_still_divides_the_counts(sandbox, pin):
    done = run(f"--pin={pin}", "--num-cpus=2", "--replica=1/2", "--", "printenv", "OMP_NUM_THREADS", prefix=sandbox)
    assert done.stdout == "1\n"
    assert ["not pinned" in done.stderr, "[masks-ignored]" in done.stderr, "CPUs" in done.stderr] == [True, True, False]


def test_no_worker_of_a_pool_claims_one(sandbox, pypi_servers):
    gunicorn = pypi_servers.program("gunicorn")
    log = run("--pin=always", "--", gunicorn, *STOPS_AT_ONCE, prefix=sandbox, check=False).stderr
    assert ("No module named 'absent'" in log, "CPUs" in log) == (True, False), log
