"""Start a real server on loopback, wait until it is healthy, and always stop it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    port: int
    log_path: Path
    health_path: str = "/health"

    @property
    def pid(self):
        return self.process.pid

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def log(self):
        return self.log_path.read_text(errors="replace")

    def tree(self):
        """The server and all its descendants."""
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    def healthy(self):
        try:
            with _DIRECT.open(self.url + self.health_path, timeout=5):
                return True
        except OSError:
            return False

    def wait_healthy(self, seconds=600):
        self.wait_until(self.healthy, seconds)

    def wait_until(self, is_ready, seconds=600):
        deadline = time.monotonic() + seconds
        pause = 0.02
        while not is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the server never became ready (exit {self.process.poll()}):\n{self.log()[-6000:]}")
            time.sleep(pause := min(0.25, pause * 1.2))

    def complete(self, prompt="The capital of France is", **fields):
        """The text of one greedy completion."""
        body = json.dumps({"prompt": prompt, "max_tokens": 16, "temperature": 0, **fields}).encode()
        request = urllib.request.Request(f"{self.url}/v1/completions", body, {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=300) as response:
            return json.load(response)["choices"][0]["text"]

    def stop(self, seconds=60):
        """Send SIGTERM to the server alone and return its exit status."""
        self.process.terminate()
        return self.process.wait(seconds)


@contextlib.contextmanager
def serve(command, env=None, *, wait=True, health_path="/health"):
    """Run a server, with `{port}` in the command replaced by a free port.

    With `wait=False` several can load at once; call `wait_healthy` on each.
    """
    port = free_port()
    words = [str(word).replace("{port}", str(port)) for word in command]
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        process = subprocess.Popen(
            words, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        server = Server(process, port, Path(log.name), health_path)
        try:
            if wait:
                server.wait_healthy()
            yield server
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.stop(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
