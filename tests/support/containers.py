"""A real Docker engine and a Debian base image with the packages of base-packages.txt.

Under scripts/with-docker the base is imported from a bootstrapped tar file. Anywhere else it is built from a
public image on the user's own engine, or the test is skipped with the reason.
"""

import json
import os
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import docker
import pytest
from docker.errors import BuildError, DockerException
from requests import RequestException
from testcontainers.core.container import DockerContainer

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
                pytest.skip(f"cannot make a base image from {PUBLIC_BASE}: {str(error).splitlines()[-1]}")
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


@pytest.fixture
def run_container(docker_engine):
    """run_container(image, *arguments, **options of DockerContainer) -> Container, removed after the test."""
    with ExitStack() as stack:

        def run(image, *arguments, **options):
            return Container(stack.enter_context(DockerContainer(image, command=list(arguments), **options)))

        yield run


class Container:
    def __init__(self, started):
        self.testcontainer = started
        self.raw = started.get_wrapped_container()

    def stdout(self):
        return self.raw.logs(stderr=False).decode(errors="replace")

    def stderr(self):
        return self.raw.logs(stdout=False).decode(errors="replace")

    def wait_until(self, condition, seconds=PATIENCE):
        """Return the condition's first true value. Fail at once if the container exits without one."""
        deadline = time.monotonic() + seconds
        while True:
            self.raw.reload()
            if value := condition():
                return value
            if self.raw.status != "running" or time.monotonic() > deadline:
                pytest.fail(f"the container is {self.raw.status}:\n{self.stdout()[-4000:]}\n{self.stderr()[-4000:]}")
            time.sleep(0.1)

    def report(self):
        """The first JSON object that the container prints on a line of its own."""
        lines = self.wait_until(lambda: [line for line in self.stdout().splitlines(True) if line.endswith("}\n")])
        return json.loads(lines[0])

    def exec(self, *command):
        status, output = self.testcontainer.exec(list(command))
        return status, output.decode(errors="replace")

    def exit_code(self):
        return self.raw.wait(timeout=PATIENCE)["StatusCode"]

    def stop(self, seconds=60):
        """`docker stop`. Return the exit code, which is 137 if the SIGTERM went unheard."""
        self.raw.stop(timeout=seconds)
        return self.exit_code()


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
