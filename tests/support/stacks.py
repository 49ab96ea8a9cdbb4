"""Fixtures that generate a Compose stack of the test server, and bring it up."""

import json
import subprocess
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from numalaunch.replicas.nginx import WORKERS
from support import completions_server, socket_server
from support.lab import need_program
from support.launcher import run
from support.replicas import fetch, wait_for
from support.servers import free_port

SERVER = ["python3", "/completions_server.py", "--host", "0.0.0.0", "--port", "{port}", "--name", "{replica}"]
BOTH = {"replica-0", "replica-1"}


@pytest.fixture(scope="module")
def compose_program(docker_engine):
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return ["docker", "compose"]
    return [str(need_program("docker-compose", "install Docker Compose"))]


@pytest.fixture(scope="module")
def server_image(build_image):
    """It has an entrypoint and a command of its own, as the engines' images do."""
    scripts = [Path(module.__file__) for module in (completions_server, socket_server)]
    dockerfile = 'ARG BASE_IMAGE\nFROM $BASE_IMAGE\nCOPY *.py /\nENTRYPOINT ["false"]\nCMD ["--unused"]\n'
    return build_image(dockerfile, {path.name: path.read_bytes() for path in scripts})


@pytest.fixture(scope="module")
def generate(server_image, tmp_path_factory):
    def generate(*options, command=SERVER):
        folder, port = tmp_path_factory.mktemp("stack"), free_port()
        images = ["--image", server_image, "--nginx-image", server_image]
        places = ["--out", folder, "--publish", port, "--cache", tmp_path_factory.mktemp("cache")]
        run("compose", "--replicas", 2, *images, *places, *options, "--", *command)
        return folder, port

    return generate


@dataclass(frozen=True)
class Stack:
    program: list
    port: int

    def compose(self, *args):
        done = subprocess.run([*self.program, *args], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def replicas(self):
        """What each replica that answers says of itself, by the name that nginx gives it."""
        answers = (fetch(self.port, "/self") for _ in range(8))
        return {name: json.loads(body) for status, name, body in answers if status == 200}

    def release(self, replica, stream):
        ask = "import sys, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(sys.argv[1])"
        self.compose("exec", "-T", replica, "python3", "-c", ask, f"http://127.0.0.1:8000/release/{stream}")

    def serves(self):
        try:
            return set(self.replicas()) == BOTH
        except OSError:
            return False

    def nginx_workers(self):
        find = "grep -ls '^nginx: worker' /proc/[0-9]*/cmdline || true"
        return len(self.compose("exec", "-T", "nginx", "sh", "-c", find).split())

    def wait_for_both(self):
        """A replica joins by a reload. Until the old workers have ended, they give every request to the other one."""
        wait_for(self.serves, "both replicas to answer through nginx")
        wait_for(lambda: self.nginx_workers() == WORKERS, "nginx's old workers to end")


@pytest.fixture(scope="module")
def up(compose_program):
    @contextmanager
    def up(folder, port):
        project = ["-p", f"numalaunch-test-{uuid.uuid4().hex[:8]}", "-f", str(folder / "compose.yaml")]
        stack = Stack([*compose_program, *project], port)
        try:
            stack.compose("up", "--detach")
            stack.wait_for_both()
            yield stack
        finally:
            stack.compose("down", "--timeout", "5")

    return up
