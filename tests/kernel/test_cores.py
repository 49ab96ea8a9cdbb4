"""Leases on a kernel with two nodes of four cores, each core with two CPUs."""

import ast
import shlex
import subprocess

from support.lab import NUMALAUNCH, clean_env
from support.launcher import WITNESS, cpu_ids, observe
from support.witness import PAGES


def test_eight_launches_at_once_get_a_core_each_and_their_pages_are_on_its_node():
    script = f"{shlex.join(WITNESS)}; exec cat"
    command = [*NUMALAUNCH, "--cores=1", "--device=cpu", "--strict", "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    servers = [subprocess.Popen(command, env=clean_env(), text=True, **pipes) for _ in range(8)]
    try:
        seen = [ast.literal_eval(server.stdout.readline()) for server in servers]
        ninth = observe("--cores=1")
    finally:
        for server in servers:
            server.communicate()
    assert sorted(cpu_ids(each["cpus"]) for each in seen) == [[cpu, cpu + 1] for cpu in range(0, 16, 2)]
    for each in seen:
        assert each["pages"] == {cpu_ids(each["cpus"])[0] // 8: PAGES}
    assert ninth.cpus == "0-15"
    assert "none of 8 cores is free" in ninth.log


def test_a_lease_under_a_quota_is_pinned_beside_its_device(cgroup):
    seen = observe("--cores=auto", "--device=0000:81:00.0", prefix=cgroup(quota=2).wrap([]))
    assert (seen.cpus, seen.pages) == ("8-11", {1: PAGES})
