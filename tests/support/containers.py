"""A real Docker engine and a Debian base image with the packages of base-packages.txt.

Under scripts/with-docker the base is imported from a bootstrapped tar file. Anywhere else it is built from a
public image on the user's own engine, or the test is skipped with the reason.
"""

import os
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import docker
import pytest
from docker.errors import BuildError, DockerException
from requests import RequestException

PUBLIC_BASE = "debian:bookworm-slim"
PACKAGES = Path(__file__).with_name("base-packages.txt").read_text().split()
PATIENCE = 180


@pytest.fixture(scope="session")
def docker_engine():
    """A docker.DockerClient whose engine runs Linux containers and can give them a cpuset."""
    try:
        client = docker.from_env(timeout=PATIENCE)
        info = client.info()
    except (DockerException, RequestException) as error:
        pytest.skip(f"no Docker engine answers; start one, or use scripts/with-docker: {error}")
    if info["OSType"] != "linux" or not info.get("CPUSet") or info["NCPU"] < 2:
        pytest.skip("needs a Linux Docker engine with two CPUs and the cpuset controller")
    yield client
    client.close()


@pytest.fixture(scope="session")
def base_image(docker_engine):
    """The base's tag. Its python3 is /usr/bin/python3, and it has no entrypoint."""
    with _temporary_tag(docker_engine) as tag:
        if tar := os.environ.get("NUMA_LAB_BASE_TAR"):
            docker_engine.api.import_image_from_file(tar, *tag.split(":"), changes=['CMD ["/bin/sh"]'])
        else:
            install = f"apt-get update && apt-get install -y --no-install-recommends {' '.join(PACKAGES)}"
            try:
                _build(docker_engine, tag, f"FROM {PUBLIC_BASE}\nRUN {install}\n", {}, {})
            except DockerException as error:
                pytest.skip(f"cannot make a base image from {PUBLIC_BASE}: {error}")
        yield tag


@pytest.fixture(scope="session")
def build_image(docker_engine, base_image):
    """build_image(dockerfile_text, {name: bytes}, **build_args) -> a tag. BASE_IMAGE defaults to the base."""
    tags = []

    def build(dockerfile, files=None, **build_args):
        tag = _new_tag()
        _build(docker_engine, tag, dockerfile, files or {}, {"BASE_IMAGE": base_image, **build_args})
        tags.append(tag)
        return tag

    yield build
    for tag in reversed(tags):
        _remove(docker_engine, tag)


def _build(client, tag, dockerfile, files, build_args):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in {**files, "Dockerfile": dockerfile.encode()}.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            path.chmod(0o755)
        try:
            client.images.build(path=folder, tag=tag, buildargs=build_args, rm=True, forcerm=True)
        except BuildError as error:
            log = "".join(entry.get("stream", "") for entry in error.build_log)
            raise DockerException(f"{log[-2000:]}{error}") from None


def _new_tag():
    return f"numalaunch-test:{uuid.uuid4().hex[:12]}"


@contextmanager
def _temporary_tag(client):
    tag = _new_tag()
    try:
        yield tag
    finally:
        _remove(client, tag)


def _remove(client, tag):
    with suppress(DockerException):
        client.images.remove(tag, force=True)
