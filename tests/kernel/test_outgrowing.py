"""A program that needs more memory than its node has must live, unless the user has asked for a strict policy."""

import re
import signal
import sys
from pathlib import Path

from support.launcher import observe, run
from support.pools import APP, masks, pool

# Each node of the guest has 1 GiB.
GROW = "mmap.mmap(-1, 1100 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)"
GROWS = [sys.executable, "-ISc", f"import mmap; block = {GROW}; print(open('/proc/self/numa_maps').read())"]


def largest_block(numa_maps):
    """Its policy, and the nodes that hold its pages."""
    line = max(numa_maps.splitlines(), key=lambda line: int((re.findall(r"anon=(\d+)", line) or [0])[0]))
    return line.split()[1], set(re.findall(r" N(\d+)=", line))


def test_an_unknown_program_outgrows_its_node_and_lives(cgroup):
    policy, nodes = largest_block(run("--", *GROWS, prefix=cgroup(cpus="8-15").wrap([])).stdout)
    assert policy == "default"
    assert nodes > {"1"}


def test_a_strict_policy_kills_the_same_program(cgroup):
    done = run("--mem-policy", "bind", "--", *GROWS, prefix=cgroup(cpus="8-15").wrap([]), check=False)
    assert done.returncode == -signal.SIGKILL


def test_a_pools_worker_outgrows_its_node_and_lives(pypi_servers, tmp_path):
    only_on_node_1 = f'{GROW} if 8 in os.sched_getaffinity(0) else b""'
    app = "import mmap\n" + APP.replace('bytearray(b"x") * (32 << 20)', only_on_node_1)
    with pool(pypi_servers, tmp_path, "gunicorn", "--workers 2", app=app) as running:
        (worker,) = (pid for pid in running.workers(2) if masks([pid]) == [list(range(8, 16))])
        policy, nodes = largest_block(Path(f"/proc/{worker}/numa_maps").read_text())
        assert "SIGKILL" not in running.server.log()
    assert policy == "prefer:1"
    assert nodes > {"1"}


def test_on_the_whole_machine_an_unknown_program_keeps_numa_balancing():
    seen = observe()
    assert (seen.cpus, seen.policy, "OMP_NUM_THREADS" in seen.env) == ("0-15", "default", False)
