import functools

import pytest

from support.machines import TWO_SOCKETS_SMT
from support.vllm_oracle import vllm_version  # noqa: F401


@pytest.fixture(scope="session")
def pod(tmp_path_factory):
    """pod(cpuset) -> a `--machine` folder for that cpuset on a host with two sockets of 60 cores and SMT."""
    host = TWO_SOCKETS_SMT.write(tmp_path_factory.mktemp("host"))

    @functools.cache
    def make(cpuset):
        folder = tmp_path_factory.mktemp("pod")
        TWO_SOCKETS_SMT.but(cpuset=cpuset).with_files({"/sys/devices": None}).write(folder)
        (folder / "sys/devices").symlink_to(host / "sys/devices")
        return folder

    return make


def pytest_configure(config):
    config.addinivalue_line("markers", "more_engines: needs scripts/install-engines, and runs only if -m names it")


def pytest_collection_modifyitems(config, items):
    if "more_engines" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("more_engines")])
        items[:] = [item for item in items if not item.get_closest_marker("more_engines")]
