"""check and repin on the real CPU build of vLLM, under load."""

import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from live.running import check, masks, own_cpuset, repin, until
from support.lab import NUMALAUNCH, need_cpus
from support.servers import serve


def vllm(build):
    return ["vllm", "serve", *build.serve_args, "--port", "{port}"]


@contextlib.contextmanager
def under_load(*servers):
    """The first request compiles kernels in child processes, so it is over before the block begins."""
    done = threading.Event()

    def ask(server):
        while not done.is_set():
            server.complete(max_tokens=48, ignore_eos=True)

    with ThreadPoolExecutor(4 * len(servers)) as clients:
        list(clients.map(lambda server: server.complete(), servers))
        asking = [clients.submit(ask, server) for server in servers * 4]
        try:
            yield
        finally:
            done.set()
        for client in asking:
            client.result()


def worker_of(report):
    return next(process for process in report["servers"][0]["processes"] if process["name"] == "VLLM::Worker")


def test_a_launched_server_has_no_finding_and_a_stray_worker_is_brought_back(vllm_cpu):
    need_cpus(2)
    with serve([*NUMALAUNCH, "--reserve", "1", "--", *vllm(vllm_cpu)], vllm_cpu.env) as server:
        assert check(server.pid).codes == []
        with under_load(server):
            reports = [check("--strict", server.pid) for _ in range(5)]
            assert [(report["status"], report.codes, report.exit) for report in reports] == [("healthy", [], 0)] * 5
            worker = worker_of(reports[0])
            assert worker["thread_count"] > 20
            assert reports[0]["servers"][0]["plan"]["engine"] == "vllm"

            before = masks(server.pid)
            assert repin(server.pid).endswith("nothing to change")

            reserved = reports[0]["servers"][0]["plan"]["ranks"][0]["reserved"]
            os.sched_setaffinity(worker["pid"], [int(reserved.replace("-", ",").split(",")[0])])
            assert repin(server.pid).endswith("moved 1 thread")
            assert masks(server.pid)[worker["pid"]] == before[worker["pid"]]
            assert check(server.pid).codes == []


def test_two_default_servers_overlap(vllm_cpu):
    need_cpus(2)
    with serve(vllm(vllm_cpu), vllm_cpu.env, wait=False) as one, serve(vllm(vllm_cpu), vllm_cpu.env, wait=False) as two:
        one.wait_healthy()
        two.wait_healthy()
        with under_load(one, two):
            report, alone = check(one.pid, two.pid), check(one.pid)
    assert (report.exit, report.codes) == (1, ["replicas-overlap"])
    assert report["findings"][0]["pids"] == sorted([one.pid, two.pid])
    assert worker_of(report)["pid"] in report.evidence("replicas-overlap")["tids"]
    assert alone.codes == []


@pytest.mark.parametrize("layout", [["--reserve", "1"], []], ids=["with a pinned worker", "as planned"])
def test_a_server_under_load_survives_a_shrink_and_a_regrowth(vllm_cpu, layout):
    """`under_load` fails on any failed request."""
    first, second = need_cpus(2)[:2]
    command = [*NUMALAUNCH, "--watch", "repin", *layout, "--", *vllm(vllm_cpu)]
    with own_cpuset([first, second]) as group, serve(group.wrap(command), vllm_cpu.env) as server, under_load(server):
        before = check(server.pid)["servers"][0]["plan"]
        for repairs, cpus in enumerate([second, f"{first},{second}"], 1):
            group.set(cpus=cpus)
            until(lambda repairs=repairs: server.log().count("recorded the new plan") == repairs)
        if layout:
            worker = next(process.pid for process in server.tree() if process.name() == "VLLM::Worker")
            until(lambda: os.sched_getaffinity(worker) == {first})
        report = check("--strict", "--interval", 3, server.pid)
        assert (report["status"], report.codes, report["servers"][0]["plan"]) == ("healthy", [], before)
        assert os.sched_getaffinity(server.pid) == {first, second}
