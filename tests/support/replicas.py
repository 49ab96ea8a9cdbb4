"""What the tests of compose and bench share: the test server's command, and a plain streaming client."""

import http.client
import json
import socket
import sys
import time
from contextlib import closing, contextmanager

from support import completions_server

SERVER = [sys.executable, "-I", "-S", completions_server.__file__, "--port", "{port}", "--name", "{replica}"]
# Each of these means something to a shell, to Compose or to YAML.
AWKWARD_WORDS = [
    *("$HOME", "${NOPE:-x}", "$$", "$(id)", "`id`", "it's", 'say "hi"', "back\\slash", "two\nlines", "\ttab ", ""),
    *(
        '{"a": {"b": [1, null]}, "c": "{x}"}',
        "# no comment",
        "a: b",
        "*",
        "~",
        "1e3",
        "0o17",
        "no",
        "null",
        "é 日本 🙂",
    ),
]


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


@contextmanager
def request(port, path="/v1/completions", **body):
    """The open response to a POST of these fields, or to a GET if there are none."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        yield connection.getresponse()


def fetch(port, path="/v1/completions", **body):
    """The status, the replica that nginx names, and the body."""
    with request(port, path, **body) as response:
        return response.status, response.getheader("X-Replica"), response.read().decode()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
