import pytest

from support.containers import base_image, build_image, docker_engine  # noqa: F401


def pytest_itemcollected(item):
    if "docker_engine" in item.fixturenames:
        item.add_marker(pytest.mark.docker)
