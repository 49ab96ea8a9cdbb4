"""Real systemd runs what `numalaunch systemd-units` writes: a replica on each node, behind real nginx."""

import os
import shutil
import signal
import tempfile
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import pytest

from support.in_guest import STAND_IN, output_of, wait_until
from support.replicas import AWKWARD_WORDS, fetch

WORDS = [*AWKWARD_WORDS, "%n", "100%", "%%", ";", "a\rb", "ends in\\"]
VALUE = " $HOME %n 'a' \"b\" `c` \\\nd\\n # é\r"
REPLICAS = {f"replica-{index}": f"numalaunch-replica-{index}.service" for index in range(2)}
PORT = 80


@pytest.fixture
def units(request, systemd, zipapp, monkeypatch):
    """Unless a test names another, they run as a user who cannot read the units, from a folder with an awkward name."""
    with tempfile.TemporaryDirectory(prefix="100% $odd ", dir="/scratch") as name:
        folder = Path(name)
        folder.chmod(0o755)
        options = ["--replicas", "auto", "--out", folder, "--publish", PORT, "--server-port", 8001]
        options += ["--user", getattr(request, "param", "daemon")]
        monkeypatch.chdir(folder)
        command = [f"./{Path(shutil.copy(STAND_IN, folder)).name}", "--port", "{port}", *WORDS]
        output_of("/usr/bin/python3", zipapp, "systemd-units", *options, "--env", f"ODD={VALUE}", "--", *command)
        systemd.install(*folder.glob("*.service"), *folder.glob("*.target"))
        systemd("enable", "--now", "numalaunch.target")
        yield
        systemd("disable", "--now", "numalaunch.target")


def answering():
    """The PID that answers through nginx, by the name that nginx gives it."""
    with suppress(OSError, HTTPException):
        answers = [fetch(PORT, "/") for _ in range(6)]
        return {name: int(body) for status, name, body in answers if status == 200}
    return {}


def test_a_replica_serves_on_each_node_and_comes_back_there_when_killed(systemd, units):
    def all_serve():
        servers = {name: systemd.process(unit) for name, unit in REPLICAS.items()}
        return answering() == {name: server and server.pid for name, server in servers.items()} and servers

    def left_out():
        return systemd.journal("numalaunch-nginx.service").rpartition("left out: ")[2].partition("\n")[0].strip()

    first, second = wait_until(all_serve, "both replicas to answer through nginx").values()
    placed = [(server.cpuset, server.cpus, server.policy) for server in (first, second)]
    assert placed == [("0-7", "0-7", "default"), ("8-15", "8-15", "default")]
    assert Path(f"/proc/{second.pid}/cmdline").read_bytes().decode().split("\0")[3:-1] == ["8002", *WORDS]
    assert f"\0ODD={VALUE}\0" in Path(f"/proc/{second.pid}/environ").read_bytes().decode()

    for server in (second, systemd.process("numalaunch-nginx.service")):
        assert {"NoNewPrivs:\t1", "Seccomp:\t2"} <= set(Path(f"/proc/{server.pid}/status").read_text().splitlines())

    os.kill(second.pid, signal.SIGSTOP)
    wait_until(lambda: left_out() == "127.0.0.1:8002", "the frozen replica to be left out")
    os.kill(second.pid, signal.SIGKILL)
    again = wait_until(all_serve, "the killed replica to answer again")["replica-1"]
    assert (again.pid != second.pid, again.cpuset, again.cpus, again.policy) == (True, *placed[1])

    systemd("stop", "numalaunch.target")
    services = [*REPLICAS.values(), "numalaunch-nginx.service"]
    wait_until(lambda: not any(map(systemd.process, services)), "the target to stop its services")


@pytest.mark.parametrize("units", ["root"], indirect=True)
def test_the_sandbox_lets_roots_nginx_start_its_workers_and_reload(units):
    wait_until(lambda: set(answering()) == set(REPLICAS), "both replicas to answer through nginx")
