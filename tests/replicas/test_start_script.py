"""start-nginx.sh with only BusyBox's tools, as in Alpine's nginx image. The Docker tests run it with bash."""

import os
import signal
import subprocess
from contextlib import ExitStack

import pytest

from numalaunch.replicas.nginx import CONFIG, SCRIPT, watched
from support.lab import need_program
from support.replicas import SERVER, fetch, listens, wait_for
from support.servers import free_port, serve


@pytest.mark.engine
def test_a_frozen_replica_is_left_out_and_taken_back(nginx, tmp_path):
    tools, live = tmp_path / "bin", tmp_path / "run/live.conf"
    tools.mkdir()
    subprocess.run([need_program("busybox", "apt-get install busybox-static"), "--install", "-s", tools], check=True)
    with ExitStack() as stack:
        servers, port = [stack.enter_context(serve([*SERVER[:-1], index])) for index in range(2)], free_port()
        addresses = {f"replica-{index}": f"127.0.0.1:{server.port}" for index, server in enumerate(servers)}
        for name, data in watched(addresses, True, f"127.0.0.1:{port}").items():
            (tmp_path / name).write_bytes(data)
        command = [tools / "sh", tmp_path / SCRIPT, tmp_path / CONFIG, live.parent, "/health", nginx]
        frozen = servers[1].process
        frozen.send_signal(signal.SIGSTOP)
        stack.callback(frozen.send_signal, signal.SIGCONT)
        proxy = stack.enter_context(subprocess.Popen(command, env={"PATH": str(tools)}, start_new_session=True))
        stack.callback(os.killpg, proxy.pid, signal.SIGTERM)

        wait_for(lambda: listens(port) and fetch(port, "/self")[0] == 200, "nginx")
        assert {fetch(port, "/self")[:2] for _ in range(6)} == {(200, "replica-0")}
        frozen.send_signal(signal.SIGCONT)
        wait_for(lambda: fetch(port, "/self")[1] == "replica-1", "the replica to be taken back")
