"""What `check` advises for real servers, followed."""

import contextlib
import json
import os
import threading
from pathlib import Path

import pytest

from live.running import check, launched, until
from support.lab import LAB, clean_env, need_cpus, need_path
from support.servers import serve

POOL_FROM_PYTHON = """
import sys, threading, uvicorn

def embed():
    import numpy, onnxruntime
    session = onnxruntime.InferenceSession(sys.argv[2])
    inputs = {each.name: numpy.ones((8, 256), "int64") for each in session.get_inputs()}
    print("at work", flush=True)
    while True:
        session.run(None, inputs)

async def app(scope, receive, send):
    threading.Thread(target=embed, daemon=True).start()

if __name__ == "__main__":
    uvicorn.run("app:app", port=int(sys.argv[1]), workers=2, timeout_worker_healthcheck=300)
"""


@contextlib.contextmanager
def generating(server):
    done = threading.Event()

    def generate():
        while not done.is_set():
            server.complete(max_tokens=8, ignore_eos=True)

    (client := threading.Thread(target=generate)).start()
    try:
        yield
    finally:
        done.set()
        client.join()


def under_load(pid):
    return until(lambda: (report := check(pid))["status"] != "idle" and report)


def test_llama_server_is_told_the_flag_that_its_command_has(llama_cpp):
    cpus = ",".join(map(str, need_cpus(2)[:2]))
    command = ["taskset", "-c", cpus, llama_cpp.server, "-m", llama_cpp.model, "-c", 512, "--port", "{port}"]
    with serve([*command, "-t", 6], clean_env()) as server, generating(server):
        report = until(lambda: "too-many-threads" in (seen := check(server.pid)).codes and seen)
        (row,) = [row for row in check("--all", "--interval", "0.1")["servers"] if row["pid"] == server.pid]
        assert row["ports"] == [server.port]
    (flag,) = report.quoted("too-many-threads")
    with serve([*command, *flag], clean_env()) as server, generating(server):
        assert flag[0] == "-t" and under_load(server.pid).codes == []


def test_a_pool_from_uvicorn_run_is_told_its_ranks_and_the_variable_of_its_library(pypi_servers, tmp_path):
    (tmp_path / "app.py").write_text(POOL_FROM_PYTHON)
    command = [pypi_servers.program("python"), tmp_path / "app.py", "{port}", pypi_servers.onnx_model]
    options = "--threads-per-core 2 --cpus " + ",".join(map(str, need_cpus(2)[:2]))

    def checked(more="", **variables):
        with serve(launched(f"{options} {more}", command), pypi_servers.env | variables, wait=False) as server:
            server.wait_until(lambda: server.log().count("at work") == 2)
            return check(server.pid)

    report = checked()
    variables, (_, *ranks) = report.variables("too-many-threads"), report.quoted("too-many-threads")[1]
    assert (variables["ORT_INTRA_OP_NUM_THREADS"], ranks) == ("1", ["--ranks", "2"])
    assert [after["status"] for after in (checked(" ".join(ranks)), checked(**variables))] == ["healthy"] * 2


@pytest.mark.more_engines
@pytest.mark.parametrize(("io_engine", "watch"), [("psync", "never"), ("aio", "repin")])
def test_ucms_unbound_threads_are_moved_by_the_remedy_or_by_the_watcher(tmp_path, io_engine, watch):
    first, second = need_cpus(2)[:2]
    store = {"store_pipeline": "Posix", "storage_backends": str(tmp_path), "io_direct": True}
    connector = {
        "ucm_connector_name": "UcmPipelineStore",
        "ucm_connector_config": store | {"posix_io_engine": io_engine},
    }
    config = {"kv_connector": "UCMConnector", "kv_connector_extra_config": {"ucm_connectors": [connector]}}
    driver = need_path(LAB / "engines/ucm/bin/vllm", "run scripts/install-engines")
    options = f"--cpus {first},{second} --store-cores 1 --watch {watch}"
    command = launched(options, [driver, "serve", "m", "--kv-transfer-config", json.dumps(config)])
    with serve(["env", "--chdir", tmp_path, *command], clean_env(), wait=False) as server:
        server.wait_until(lambda: "gave the block back" in server.log())
        tasks = Path(f"/proc/{server.pid}/task").iterdir()
        threads = [int(task.name) for task in tasks if (task / "comm").read_text().startswith("ucm_")]

        def strays():
            return sorted(thread for thread in threads if os.sched_getaffinity(thread) != {second})

        if watch == "never":
            report = check(server.pid)
            assert report.evidence("outside-plan")["tids"] == strays()
            report.run_remedy("outside-plan")
        until(lambda: not strays())
        assert threads and check(server.pid).codes == []
