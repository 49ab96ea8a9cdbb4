"""start-nginx.sh with only BusyBox's tools, as in Alpine's nginx image. The Docker tests run it with bash."""

import itertools
import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from numalaunch.engines.registry import engine_named
from numalaunch.replicas.nginx import CONFIG, SCRIPT, watched
from support.lab import need_program
from support.replicas import SERVER, fetch, listens, wait_for
from support.servers import free_port, serve

pytestmark = pytest.mark.engine


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield [stack.enter_context(serve([*SERVER[:-1], index])) for index in range(2)]


@pytest.fixture
def proxy_without(nginx, servers, tmp_path):
    """proxy_without(frozen) -> the port of a proxy that started while those servers were frozen, as they still are."""
    tools = tmp_path / "bin"
    tools.mkdir()
    subprocess.run([need_program("busybox", "apt-get install busybox-static"), "--install", "-s", tools], check=True)
    addresses = {f"replica-{index}": f"127.0.0.1:{server.port}" for index, server in enumerate(servers)}
    command = [tools / "sh", tmp_path / SCRIPT, tmp_path / CONFIG, tmp_path / "run", "/health", nginx]

    @contextmanager
    def proxy_without(frozen):
        port = free_port()
        for name, data in watched(addresses, engine_named("vllm"), f"127.0.0.1:{port}").items():
            (tmp_path / name).write_bytes(data)
        with ExitStack() as stack:
            for server in frozen:
                server.process.send_signal(signal.SIGSTOP)
                stack.callback(server.process.send_signal, signal.SIGCONT)
            proxy = stack.enter_context(subprocess.Popen(command, env={"PATH": str(tools)}, start_new_session=True))
            stack.callback(os.killpg, proxy.pid, signal.SIGTERM)
            wait_for(lambda: listens(port), "nginx")
            yield port

    return proxy_without


def test_a_frozen_replica_is_left_out_and_taken_back(servers, proxy_without):
    with proxy_without(servers[1:]) as port:
        wait_for(lambda: fetch(port, "/self")[0] == 200, "the other replica")
        assert {fetch(port, "/self")[:2] for _ in range(6)} == {(200, "replica-0")}
        servers[1].process.send_signal(signal.SIGCONT)
        wait_for(lambda: fetch(port, "/self")[1] == "replica-1", "the replica to be taken back")


def test_no_request_is_refused_after_the_first_one_is_served(servers, proxy_without):
    with proxy_without(servers) as port:
        assert fetch(port, "/self")[0] == 502
        servers[0].process.send_signal(signal.SIGCONT)
        # Without a pause, since nginx gives a new worker its turn only after the old ones have taken many connections.
        statuses = (fetch(port, "/self")[0] for _ in range(500_000))
        assert 200 in statuses
        assert set(itertools.islice(statuses, 200)) == {200}
