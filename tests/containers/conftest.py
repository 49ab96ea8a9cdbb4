import shutil
import uuid
from pathlib import Path

import pytest

from support.containers import base_image, build_image, docker_engine, run_container  # noqa: F401
from support.lab import ROOT
from support.stacks import compose_program, generate, server_image, up  # noqa: F401


def pytest_itemcollected(item):
    if "docker_engine" in item.fixturenames:
        item.add_marker(pytest.mark.docker)


@pytest.fixture(scope="session")
def engine_image(build_image):  # noqa: F811
    """Shaped like an engine's own image, with stand_in.py in place of each server."""
    dockerfile = """
        ARG BASE_IMAGE
        FROM $BASE_IMAGE
        COPY stand_in.py /usr/local/bin/vllm
        COPY stand_in.py /usr/local/bin/sglang
        COPY stand_in.py /app/llama-server
        ENTRYPOINT ["vllm", "serve"]
    """
    return build_image(dockerfile, {"stand_in.py": Path(__file__).with_name("stand_in.py").read_bytes()})


@pytest.fixture(scope="session")
def wrap(build_image, zipapp):  # noqa: F811
    """wrap(base, name) -> the tag of docker/NAME built on that base."""
    files = {"numalaunch.pyz": zipapp.read_bytes(), "check-base": (ROOT / "docker" / "check-base").read_bytes()}
    return lambda base, name="Dockerfile": build_image((ROOT / "docker" / name).read_text(), files, BASE_IMAGE=base)


@pytest.fixture(scope="session")
def installer_image(docker_engine, base_image, standalone, zipapp, tmp_path_factory):  # noqa: F811
    """docker/Dockerfile.installer, from a context as scripts/build-release gathers it."""
    context, tag = tmp_path_factory.mktemp("context"), f"numalaunch-test:{uuid.uuid4().hex[:12]}"
    shutil.copytree(standalone, context / "standalone", symlinks=True)
    shutil.copy(zipapp, context)
    shutil.copy(ROOT / "docker" / "Dockerfile.installer", context / "Dockerfile")
    docker_engine.images.build(path=str(context), tag=tag, buildargs={"BASE_IMAGE": base_image}, rm=True)
    yield tag
    docker_engine.images.remove(tag, force=True)


@pytest.fixture(scope="session")
def image(wrap, engine_image):
    return wrap(engine_image)


@pytest.fixture(scope="session")
def extend(build_image):  # noqa: F811
    """extend(base, lines, files) -> the tag of that base with more Dockerfile lines."""
    return lambda base, lines, files=None: build_image(f"FROM {base}\n{lines}", files)
