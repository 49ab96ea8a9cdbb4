import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest

from support.containers import base_image, build_image, docker_engine, run_container  # noqa: F401
from support.lab import ROOT
from support.runtime import from_files, runtime_folder, static_image, static_program  # noqa: F401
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
def installer_bases(docker_engine, build_image):  # noqa: F811
    """The installer's two bases as build arguments: local ones under scripts/with-docker, and else its own."""
    archive = os.environ.get("NUMA_LAB_BUILDER_TAR")
    if not archive:
        yield {}
        return
    builder = f"numalaunch-test:{uuid.uuid4().hex[:12]}"
    docker_engine.api.import_image_from_file(archive, *builder.split(":"))
    dockerfile = 'FROM scratch\nCOPY busybox /bin/\nRUN ["/bin/busybox", "--install", "/bin"]'
    busybox = build_image(dockerfile, {"busybox": Path("/bin/busybox").read_bytes()})
    yield {"BUILD_IMAGE": builder, "BASE_IMAGE": busybox}
    docker_engine.images.remove(builder, force=True)


@pytest.fixture(scope="session")
def installer_image(docker_engine, installer_bases, tmp_path_factory):  # noqa: F811
    """docker/Dockerfile.installer, built by `docker build` from a copy of the checkout's sources."""
    checkout = tmp_path_factory.mktemp("checkout")
    for folder in ("docker", "launcher", "native", "scripts"):
        shutil.copytree(ROOT / folder, checkout / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "LICENSE", checkout)
    tag = f"numalaunch-test:{uuid.uuid4().hex[:12]}"
    arguments = [f"--build-arg={name}={image}" for name, image in installer_bases.items()]
    command = ["docker", "build", *arguments, "-t", tag, "-f", "docker/Dockerfile.installer", "."]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    yield tag
    docker_engine.images.remove(tag, force=True, noprune=True)


@pytest.fixture(scope="session")
def image(wrap, engine_image):
    return wrap(engine_image)


@pytest.fixture(scope="session")
def extend(build_image):  # noqa: F811
    """extend(base, lines, files) -> the tag of that base with more Dockerfile lines."""
    return lambda base, lines, files=None: build_image(f"FROM {base}\n{lines}", files)
