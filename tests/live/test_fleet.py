"""`check --all` and its listener on real processes. Other servers may be in sight, so each test looks at its own."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from live.running import check, launched, refusal, running, stand_in
from numalaunch.cli import live
from numalaunch.engines.counted import SERVERS
from numalaunch.live.containers import ContainerNames
from numalaunch.live.exporter import SharedSample
from numalaunch.live.findings import Report
from numalaunch.system.reader import Reader
from support.lab import NUMALAUNCH, need_cpus
from support.launcher import run
from support.servers import free_port

ID = "3f" * 32
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def named(tmp_path):
    """The stand-in, as a Python program with an engine's name."""

    def command(name, *args):
        return [sys.executable, "-IS", shutil.copy(stand_in()[2], tmp_path / name), *args]

    return command


@contextlib.contextmanager
def listening(address):
    command = [*NUMALAUNCH, "check", "--all", "--interval", "0.2", "--listen", address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stderr.readline().split()[-1]
        finally:
            process.terminate()


def test_servers_are_found_by_record_command_or_title_and_idle_masks_are_judged(named):
    first = need_cpus(2)[0]
    stack = ("--mask", first, "--sleepers", 6)
    commands = {
        "launched": launched("", stand_in()),
        "wrapped": ["sh", "-c", '"$@"; true', "sh", *named("vllm", "serve", "--child", "--title VLLM::Worker")],
        "titled": stand_in("--title", "sglang::scheduler"),
        "stacked": named("llama-server", *stack),
        "one thread was asked for": named("llama-server", "--threads", 1, *stack),
        "a client": named("vllm", "chat"),
        "no server": stand_in(*stack),
    }
    with contextlib.ExitStack() as held:
        pids = {name: held.enter_context(running(command)) for name, command in commands.items()}
        pids["vllm"] = psutil.Process(pids["wrapped"]).children()[0].pid
        pids["its worker"] = psutil.Process(pids["vllm"]).children()[0].pid
        report = check("--all", "--interval", "0.2")
    rows = {server["pid"]: (server["engine"], server["status"]) for server in report["servers"]}
    assert {name: rows[pid] for name, pid in pids.items() if pid in rows} == {
        "launched": ("generic", "idle"),
        "vllm": ("vllm", "idle"),
        "titled": ("sglang", "idle"),
        "stacked": ("llamacpp", "warning"),
        "one thread was asked for": ("llamacpp", "idle"),
    }
    (finding,) = [finding for finding in report["findings"] if pids["stacked"] in finding["pids"]]
    assert (report.exit, finding["code"], finding["evidence"]["cpus"]) == (1, "threads-stacked", str(first))


def test_every_server_of_the_table_is_found_with_its_own_port(named):
    ports = {server.name: free_port() for server in SERVERS}
    with contextlib.ExitStack() as held:
        # A worker's port is for the other workers.
        commands = (named(s.programs[0], "--listen", ports[s.name], "--child", "--listen 0") for s in SERVERS)
        pids = [held.enter_context(running(command)) for command in commands]
        silent = held.enter_context(running(named("llama-server")))
        report, text = (
            check("--all", "--interval", "0.1"),
            run("check", "--all", "--interval", "0.1", check=False).stdout,
        )
    rows = {server["pid"]: (server["engine"], server["ports"]) for server in report["servers"]}
    assert [rows[pid] for pid in (*pids, silent)] == [
        *((name, [port]) for name, port in ports.items()),
        ("llamacpp", []),
    ]
    assert all(re.search(rf"^ +\d+ +{name} +\S+ +{port} ", text, re.M) for name, port in ports.items())


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_port_that_may_not_be_read_is_unknown(named):
    with running(named("llama-server", "--listen", 0)) as pid:
        report = check("--all", "--interval", "0.1", prefix=["setpriv", "--bounding-set=-all", "--inh-caps=-all"])
    assert [server["ports"] for server in report["servers"] if server["pid"] == pid] == [None]


def test_a_missing_pid_costs_only_its_own_row():
    unused = int(Path("/proc/sys/kernel/pid_max").read_text())
    with running(stand_in()) as pid:
        done = run("check", "--json", "--interval", "0.1", unused, pid, check=False)
    report = json.loads(done.stdout)
    assert [server["pid"] for server in report["servers"]] == [pid]
    assert [(note["code"], note["pid"]) for note in report["notes"]] == [("unseen", unused)]
    assert done.returncode == 125 and f"there is no process {unused}" in done.stderr


def test_the_listener_serves_overlapping_replicas_on_loopback_without_their_commands(named):
    command = named("llama-server", "--api-key", "hunter2", "--mask", need_cpus(2)[0], "--spin", "any")
    with running(command) as one, running(command) as two, listening("0") as (process, url):
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/metrics", url)
        with ThreadPoolExecutor(6) as scrapers:
            pages = list(scrapers.map(lambda _: DIRECT.open(url, timeout=60).read().decode(), range(6)))
    assert process.returncode == 0 and not any("hunter2" in page or "api-key" in page for page in pages)
    samples = [sample for family in text_string_to_metric_families(pages[-1]) for sample in family.samples]
    overlapping = [s.labels for s in samples if s.labels.get("code") == "replicas-overlap" and s.value]
    assert {(str(one), "llamacpp"), (str(two), "llamacpp")} <= {(each["pid"], each["engine"]) for each in overlapping}
    assert next(sample.value for sample in samples if sample.name == "numalaunch_servers") >= 2


def test_scrapes_share_one_sample_and_do_not_wait_for_a_stuck_one():
    release, looks, said = threading.Event(), [], []

    def look():
        looks.append(release.wait())
        return Report((), (), 1.0)

    def timestamp(gauges):
        return next(gauge.samples[0][1] for gauge in gauges if "timestamp" in gauge.name)

    shared = SharedSample(look, said.append, patience=0.05)
    stuck = [timestamp(shared.latest()) for _ in range(50)]
    release.set()
    while not timestamp(shared.latest()):
        time.sleep(0.01)
    assert (set(stuck), len(looks), said) == ({0}, 1, [])


def test_the_listener_ends_on_a_sigterm_that_reaches_any_thread():
    with listening("0") as (process, _):
        os.kill(max(thread.id for thread in psutil.Process(process.pid).threads()), signal.SIGTERM)
        assert process.wait(60) == 0


def test_the_listener_closes_a_silent_connection_and_logs_nothing():
    with listening("0") as (process, url):
        with socket.create_connection(live.address(url), timeout=60) as silent:
            assert silent.recv(1) == b""
        process.terminate()
        assert process.stderr.read() == ""


def test_no_path_in_a_servers_command_is_opened(named, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    audit = (
        "import sys; from numalaunch.live.check import check_all;"
        "sys.addaudithook(lambda event, args: event in ('open', 'os.listdir', 'os.scandir') and print(args[0]));"
        "print('found', *(server.pid for server in check_all(0.1).servers), '')"
    )
    with running(named("llama-server", "-m", tmp_path / "model")) as pid:
        opened = subprocess.check_output([sys.executable, "-c", audit], text=True)
    assert f" {pid} " in opened and str(tmp_path) not in opened


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"cannot listen on {address}" in refusal("check", "--all", "--listen", address)


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("9477", ("127.0.0.1", 9477)),
        (":9477", ("127.0.0.1", 9477)),
        ("0.0.0.0:80", ("0.0.0.0", 80)),
        ("[::1]:9477", ("::1", 9477)),
        ("http://localhost:9477/metrics", ("localhost", 9477)),
        *((text, None) for text in ("", "localhost", "1.2.3.4:", ":65536", "::1", "a..b:1", "x" * 64 + ":1", "é:1")),
    ],
)
def test_addresses(text, address):
    with contextlib.nullcontext() if address else pytest.raises(ValueError, match="write a port"):
        assert live.address(text) == address


@pytest.mark.parametrize(
    ("cgroup", "names"),
    [
        (f"0::/kubepods/burstable/pod1/{ID}", {"namespace": "ml-prod", "pod": "llm.a-0", "container": "the-vllm"}),
        (f"0::/../../kubepods-pod1.slice/cri-containerd-{ID}.scope/init", {"namespace": "ml-prod"}),
        (f"3:cpuset:/docker/{'a0' * 32}\n0::/", {"container": "a0" * 6}),
        ("0::/system.slice/vllm.service", {}),
    ],
)
def test_a_container_is_named_by_the_kubelets_links(tmp_path, cgroup, names):
    for folder in ("proc/7", "var/log/containers"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/7/cgroup").write_text(cgroup)
    os.symlink("gone", tmp_path / f"var/log/containers/llm.a-0_ml-prod_the-vllm-{ID}.log")
    found = ContainerNames(Reader(str(tmp_path))).of(7)
    assert found.items() >= names.items() and bool(found) == bool(names)
