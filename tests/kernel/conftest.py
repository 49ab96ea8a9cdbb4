"""Every test in this folder runs as root inside scripts/numa-vm, whose header describes the machine."""

from pathlib import Path

import pytest

from support.cgroups import Cgroup
from support.vllm_oracle import vllm_version  # noqa: F401


@pytest.fixture
def cgroup():
    """Make real cgroups, emptied after the test: `cgroup(cpus="8-15", mems="1", quota=2.5, memory=2**28)`."""
    top = Cgroup(Path("/sys/fs/cgroup")).child()
    yield top.child
    top.remove()
