"""A view of this host with no leases yet: a mount namespace whose /run and /dev/shm are its own."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from numalaunch.system.lease_holders import sees_every_process
from support.lab import NUMALAUNCH, clean_env, need_cpus
from support.launcher import cpu_ids
from support.replicas import wait_for

_SETUP = "mount -t tmpfs run /run && mount -t tmpfs shm /dev/shm && echo ready && exec cat"


class Host:
    """`prefix` runs a command in the namespace, on two CPUs that are on different cores."""

    def __init__(self, keeper, cpus):
        self.cpus = cpus
        self.root = Path(f"/proc/{keeper}/root")
        self.prefix = ["nsenter", f"--target={keeper}", "--mount", "taskset", "-c", ",".join(map(str, cpus))]
        self.started = []

    def start(self, *args, env=None, **how):
        """Start numalaunch, which is killed after the test."""
        command = [*self.prefix, *NUMALAUNCH, *map(str, args)]
        self.started.append(subprocess.Popen(command, env=clean_env(**env or {}), text=True, **how))
        return self.started[-1]

    def hold(self, cores):
        """Start a server with a lease, and return it once it runs."""
        return asleep(self.start("--quiet", "--cores", cores, "--", "sleep", "300"))

    def lease_files(self):
        return list(self.root.glob("run/numalaunch-leases/*.json"))


def asleep(server):
    """Return a launch once it has become `sleep`."""
    wait_for(lambda: server.poll() is not None or Path(f"/proc/{server.pid}/comm").read_text() == "sleep\n", "sleep")
    assert server.poll() is None
    return server


@contextmanager
def host_without_leases():
    if os.geteuid() != 0 or not sees_every_process():
        pytest.skip("needs root in the initial PID namespace")
    cpus = _two_cores()
    command = ["unshare", "--mount", "--propagation=private", "sh", "-c", _SETUP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as keeper:
        assert keeper.stdout.readline() == "ready\n"
        host = Host(keeper.pid, cpus)
        try:
            yield host
        finally:
            for process in host.started:
                with process:
                    process.kill()


def _two_cores():
    first, *others = need_cpus(2)
    siblings = cpu_ids(Path(f"/sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list").read_text().strip())
    apart = [cpu for cpu in others if cpu not in siblings]
    if not apart:
        pytest.skip("needs two cores")
    return [first, apart[0]]
