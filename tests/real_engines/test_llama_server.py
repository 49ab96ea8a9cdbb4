"""A real llama-server, whose default thread count ignores its mask."""

import os
import re

import psutil

from support.lab import NUMALAUNCH, clean_env, need_cpus
from support.servers import serve
from support.threads import busy_threads


def test_llama_server_in_a_one_cpu_mask_computes_with_one_thread(llama_cpp):
    cpu = need_cpus(2)[-1]
    server_command = [llama_cpp.server, "--model", llama_cpp.model, "--ctx-size", "512", "--port", "{port}"]
    with serve(["taskset", "-c", cpu, *NUMALAUNCH, "--", *server_command], clean_env()) as server:
        assert "Paris" in server.complete("The capital of France is")
        (thread,) = busy_threads(psutil.Process(server.pid), lambda: server.complete(max_tokens=128, ignore_eos=True))
        assert os.sched_getaffinity(thread) == {cpu}
        assert re.search(r"\bn_threads = (\d+)", server.log())[1] == "1"
        assert server.stop() == 0
