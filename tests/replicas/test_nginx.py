"""The generated configuration in real nginx."""

import json
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import pytest

from numalaunch.engines.registry import engine_named
from numalaunch.replicas.nginx import config
from support.replicas import SERVER, fetch, listens, request, wait_for
from support.servers import free_port, serve


@pytest.fixture
def proxied(nginx):
    @contextmanager
    def start(*more_for_the_second, engine="vllm"):
        with ExitStack() as stack:
            servers = [
                stack.enter_context(serve([*SERVER[:-1], index, *more], wait=False))
                for index, more in enumerate(((), more_for_the_second))
            ]
            for server in servers:
                wait_for(lambda server=server: listens(server.port), "a replica")
            folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
            folder.chmod(0o711)
            addresses = {f"replica-{index}": f"127.0.0.1:{server.port}" for index, server in enumerate(servers)}
            text = config(addresses, engine_named(engine), f"127.0.0.1:{port}", workers=1)
            (folder / "nginx.conf").write_text(text)
            command = [nginx, "-e", "stderr", "-p", f"{folder}/", "-c", "nginx.conf", "-g", "daemon off;"]
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
            wait_for(lambda: listens(port), "nginx")
            yield port, servers

    return start


def test_a_chunk_is_passed_on_at_once_and_new_requests_go_to_the_idle_replica(proxied):
    with proxied() as (port, servers), request(port, hold="x", max_tokens=3) as held:
        assert held.readline().startswith(b"data: ")
        busy = int(held.getheader("X-Replica").removeprefix("replica-"))
        for _ in range(4):
            _, replica, body = fetch(port, "/self")
            assert (replica, json.loads(body)["name"]) == (f"replica-{1 - busy}", str(1 - busy))
        fetch(servers[busy].port, "/release/x")
        assert held.read().endswith(b"data: [DONE]\n\n")


def test_connections_to_a_replica_are_kept_alive(proxied):
    with proxied() as (port, _):
        assert len({json.loads(fetch(port, "/self")[2])["client_port"] for _ in range(20)}) < 10


def test_connections_to_llama_server_are_not_reused(proxied):
    with proxied(engine="llamacpp") as (port, _):
        assert len({json.loads(fetch(port, "/self")[2])["client_port"] for _ in range(20)}) > 10


@pytest.mark.parametrize(("engine", "seen"), [("ollama", "localhost"), ("vllm", "llm.example:80")])
def test_only_a_server_that_refuses_other_names_is_told_localhost(proxied, engine, seen):
    with proxied(engine=engine) as (port, _), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/self", headers={"Host": "llm.example:80"})
        assert json.load(connection.getresponse())["host_header"] == seen


def test_a_large_body_passes(proxied):
    with proxied() as (port, _):
        status, _, body = fetch(port, prompt="word " * 4_000_000)
    assert status == 200
    assert '"prompt_tokens": 4000000' in body


def test_a_dead_replica_is_passed_over_and_tried_again(proxied):
    with proxied() as (port, servers):
        servers[0].stop()
        assert {fetch(port, max_tokens=1)[:2] for _ in range(6)} == {(200, "replica-1")}
        with serve([*SERVER[:-4], "--port", servers[0].port], wait=False):
            wait_for(lambda: fetch(port, max_tokens=1)[1] == "replica-0", "nginx to try again")


def test_a_replica_that_is_still_loading_fails_no_request(proxied):
    with proxied("--fault", "loading") as (port, _):
        assert {fetch(port, max_tokens=1)[:2] for _ in range(6)} == {(200, "replica-0")}
