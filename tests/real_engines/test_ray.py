"""A real Ray node on loopback: it sizes each actor's threads only while OMP_NUM_THREADS is unset."""

import json
import os
import secrets
import subprocess
import tempfile

import pytest

from support.lab import NUMALAUNCH, PypiServers, need_cpus
from support.servers import serve

ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
ASK_AN_ACTOR = """
import json, os, sys, ray

@ray.remote(num_cpus=1)
class Actor:
    def describe(self):
        return {"pid": os.getpid(), "counts": {k: v for k, v in os.environ.items() if k.endswith("_NUM_THREADS")}}

ray.init(sys.argv[1], logging_level="error", log_to_driver=False)
actor = Actor.remote()
print(json.dumps({**ray.get(actor.describe.remote(), timeout=300), "cpus": ray.cluster_resources()["CPU"]}), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("count", [1, 2])
def test_the_node_has_its_cpus_and_an_actor_its_own_thread_count(tmp_path, count):
    servers, cpus = PypiServers.find(), need_cpus(2)[-count:]
    env = {name: value for name, value in servers.env.items() if not name.endswith("_NUM_THREADS")} | ON_LOOPBACK
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage stats off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    env |= {"HOME": str(tmp_path), "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # Its sockets are in this folder, and their paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        command = ["taskset", "-c", ",".join(map(str, cpus)), *NUMALAUNCH, "--", "ray", "start", "--head", "--block"]
        command += ["--node-ip-address=127.0.0.1", "--port={port}", f"--temp-dir={folder}", "--no-monitor"]
        command += ["--include-dashboard=false", "--disable-usage-stats", f"--object-store-memory={100 << 20}"]
        with serve(command, env | {"PYTHONUNBUFFERED": "1"}, wait=False) as node:
            node.wait_until(lambda: "Ray runtime started" in node.log())
            driver = [servers.program("python"), "-c", ASK_AN_ACTOR, f"127.0.0.1:{node.port}"]
            with subprocess.Popen(driver, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as asking:
                actor = json.loads(next(line for line in asking.stdout if line.startswith(b"{")))
                assert actor["pid"] in [process.pid for process in node.tree()]
                assert os.sched_getaffinity(actor["pid"]) == set(cpus)
            assert (actor["cpus"], actor["counts"]) == (count, {"OMP_NUM_THREADS": "1"})
