"""llama-cpp-python's real server, which by itself reads a prompt with a thread for each CPU of the host."""

import json
import os

import psutil
import pytest

from numalaunch.engines.llamacpp_python import LlamaCppPython
from support.lab import NUMALAUNCH, need_cpus
from support.launcher import run
from support.servers import serve
from support.threads import busy_threads


@pytest.mark.parametrize("settings", ["flags", "config file"])
def test_in_a_one_cpu_mask_it_computes_with_one_thread(llama_cpp, llama_cpp_python, tmp_path, settings):
    cpu = need_cpus(2)[-1]
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"models": [{"model": str(llama_cpp.model)}]}))
    flags = ["--model", llama_cpp.model] if settings == "flags" else ["--config_file", config]
    command = ["taskset", "-c", cpu, *NUMALAUNCH, "--", "env", "HOST=127.0.0.1", "PORT={port}"]
    command += [llama_cpp_python.program("python"), "-m", "llama_cpp.server", *flags]
    with serve(command, llama_cpp_python.env, health_path=LlamaCppPython.serving.health_path) as server:
        assert "Paris" in server.complete("The capital of France is", max_tokens=4)
        process = psutil.Process(server.pid)
        assert len(busy_threads(process, lambda: server.complete("Count on. " * 20, max_tokens=1))) == 1
        assert all(os.sched_getaffinity(thread.id) == {cpu} for thread in process.threads())
        assert "llamacpp_python rank 0" in server.log()
        load = ["--requests", 2, "--concurrency", 1, "--rounds", 1, "--prompt-words", 4, "--output-tokens", 3]
        result = json.loads(run("bench", "--url", server.url, *load, "--out", tmp_path / "out", "--json").stdout)
        assert (result["measure"], result["arms"][0]["failures"]) == ("requests_per_second", 0)
