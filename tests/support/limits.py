"""A pytest plugin that keeps a test from harming the machine that runs it, also when the code under test is broken."""

import os
import resource
from pathlib import Path

import pytest

MOST_MEMORY = 4 << 30
LARGEST_FILE_KEPT = 256 << 20


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Cap the memory of a test and of each process that it starts.

    Many tests give the product an absurd size and expect a refusal. If that guard broke, the product would ask for all
    of the machine's memory. Under the cap it gets a MemoryError instead.
    """
    if _runs_real_servers(item):
        return (yield)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    soft, hard = before
    if soft == resource.RLIM_INFINITY or soft > MOST_MEMORY:
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, hard))
    try:
        return (yield)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _runs_real_servers(item):
    """Tell whether the test starts a real server or a guest, which reserve far more memory than they use."""
    return item.path.parent.name == "real_engines" or any(map(item.get_closest_marker, ("full", "docker")))


def remove_large_files(folder):
    """Delete the large files below the folder. Tests use sparse ones as weights, and pytest would keep them all."""
    for parent, _, names in os.walk(folder):
        for name in names:
            path = Path(parent, name)
            if path.lstat().st_size > LARGEST_FILE_KEPT:
                path.unlink()
