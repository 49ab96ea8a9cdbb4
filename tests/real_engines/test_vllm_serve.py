"""A real `vllm serve`, started through the launcher."""

import os
import signal

import psutil

from support.lab import NUMALAUNCH, need_cpus
from support.launcher import cpu_ids, plan
from support.servers import serve
from support.threads import busy_threads


def test_vllm_computes_on_the_planned_cpus_and_stops_on_sigterm(vllm_cpu):
    need_cpus(2)
    command = ["--reserve", "1", "--", "vllm", "serve", *vllm_cpu.serve_args]
    (rank,) = plan(*command, env=vllm_cpu.env)["ranks"]
    # Inherited as they are, these would put the whole server on one CPU.
    env = vllm_cpu.env | {"OMP_PROC_BIND": "true", "OMP_PLACES": "cores"}

    with serve([*NUMALAUNCH, *command, "--port", "{port}"], env) as server:
        assert "Paris" in server.complete("The capital of France is")
        assert "auto_setup=False" in server.log(), "vLLM chose the CPUs itself"

        tree = server.tree()
        (worker,) = [process for process in tree if process.name().startswith("VLLM::Worker")]
        computing = busy_threads(worker, lambda: server.complete(max_tokens=64, ignore_eos=True))
        assert sorted(sorted(os.sched_getaffinity(thread)) for thread in computing) == [
            [cpu] for cpu in cpu_ids(rank["cpus"])
        ]
        reserved = set(cpu_ids(rank["reserved"]))
        assert not reserved & set(cpu_ids(rank["cpus"]))
        assert reserved <= os.sched_getaffinity(server.pid), "the API server cannot use the reserve"

        assert server.stop() in (0, -signal.SIGTERM)
        _, alive = psutil.wait_procs(tree[1:], timeout=60)
        assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
