"""Serve one app behind uvicorn in several ways, and compare their rates in paired rounds.

The servers all stay up and take turns, in an order that rotates with each round. pool_app.py is the other side.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from typing import NoReturn

from numalaunch.bench.arms.resources import choose_ports, peak_memory
from numalaunch.bench.results.stats import compare_paired
from numalaunch.bench.results.stored import Comparison
from numalaunch.bench.tasks import in_turn

LAB = Path(os.environ.get("NUMA_LAB_DIR") or Path.home() / ".cache" / "numalaunch-lab")
LAUNCHER = (sys.executable, "-m", "numalaunch")
CONNECTIONS = 4
_STARTUP_SECONDS = 600
_SCRIPTS = Path(__file__).parent

Rates = Mapping[str, list[float]]


@dataclass(frozen=True)
class Arm:
    """One way to serve. An arm `by_hand` gives each worker an equal number of whole cores, and a thread for each."""

    prefix: Sequence[str] = ()
    workers: int = 2
    by_hand: bool = False
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    port: int
    workers: int

    @property
    def peak_mebibytes(self) -> int:
        return peak_memory([self.process.pid]) >> 20


class App:
    """A module in this folder that has an ASGI `app`, and the Python that can run it."""

    def __init__(self, python: Path, module: str, env: Mapping[str, str]) -> None:
        self.python = python
        self.module = module
        self.env = {name: value for name, value in os.environ.items() if "_THREADS" not in name} | dict(env)
        if not python.exists():
            fail(f"{python} is missing; see --help")
        # uvicorn would start a failing app again and again.
        if subprocess.run([python, _SCRIPTS / f"{module}.py"], env=self.env).returncode:
            fail(f"{python} cannot load {module}")

    def command(self, workers: object, port: object) -> list[str]:
        return [
            *(str(self.python), "-m", "uvicorn", f"{self.module}:app", f"--app-dir={_SCRIPTS}"),
            *("--workers", str(workers), "--port", str(port), "--lifespan=off", "--log-level=warning"),
            f"--timeout-worker-healthcheck={_STARTUP_SECONDS}",
            f"--timeout-keep-alive={_STARTUP_SECONDS}",
        ]

    @contextlib.contextmanager
    def serving(self, arm: Arm) -> Iterator[Server]:
        (port,) = choose_ports(1, None)
        with tempfile.TemporaryDirectory() as shares:
            env = {**self.env, **arm.env}
            if arm.by_hand:
                _write_shares(Path(shares), arm.workers)
                env["POOL_SHARES"] = shares
            with subprocess.Popen([*arm.prefix, *self.command(arm.workers, port)], env=env) as process:
                try:
                    yield Server(process, port, arm.workers)
                finally:
                    process.terminate()

    def measure(self, arms: Mapping[str, Arm], bodies: Sequence[object], rounds: int) -> Rates:
        """Print each arm's mean rate and peak memory, and return its rate in each round after one to warm up."""
        servers = {}
        rates: dict[str, list[float]] = {name: [] for name in arms}
        with contextlib.ExitStack() as running:
            for name, arm in arms.items():
                servers[name] = running.enter_context(self.serving(arm))
                run_round(servers[name], bodies)
            for turn in range(rounds):
                for name in in_turn(list(arms), turn):
                    time.sleep(0.3)  # the last server's idle threads spin for a while
                    rates[name].append(run_round(servers[name], bodies))
            for name, server in servers.items():
                rate = statistics.fmean(rates[name])
                print(f"{name}: {rate:.3g} requests a second, a peak of {server.peak_mebibytes} MiB")
        return rates


def run_round(server: Server, bodies: Sequence[object]) -> float:
    """Deal the requests out to the connections, which send without a pause, and return the requests a second."""
    connections = _connect_evenly(server)
    texts = [json.dumps(body).encode() for body in bodies]

    def send(index: int) -> None:
        with contextlib.closing(connections[index]) as connection:
            for text in texts[index :: len(connections)]:
                connection.request("POST", "/", text)
                response = connection.getresponse()
                response.read()
                if response.status != 200:
                    fail(f"a request got status {response.status}")

    began = time.perf_counter()
    with ThreadPoolExecutor(len(connections)) as pool:
        list(pool.map(send, range(len(connections))))
    return len(bodies) / (time.perf_counter() - began)


def compared(rates: Rates, ours: str, theirs: str) -> Comparison:
    """Print and return the ratio of two arms, with its interval."""
    found = compare_paired(ours, rates[ours], theirs, rates[theirs])
    interval = " to ".join(f"{end:.2f}" for end in found["interval"] or ())
    print(f"{ours} / {theirs}: {found['ratio']:.2f} (95%: {interval or 'unknown'})", flush=True)
    return found


def loses_nothing(found: Comparison) -> bool:
    return found["ratio"] >= 1 or bool(found["within_noise"])


def fail(message: str) -> NoReturn:
    sys.exit(f"{Path(sys.argv[0]).name}: {message}")


def _write_shares(folder: Path, workers: int) -> None:
    cpus_by_core: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        cpus_by_core.setdefault(siblings, []).append(cpu)
    cores = list(cpus_by_core.values())
    each = len(cores) // workers
    if not each:
        fail(f"it needs {workers} cores")
    for worker in range(workers):
        cpus = [cpu for core in cores[worker * each : (worker + 1) * each] for cpu in core]
        (folder / f"{worker}.free").write_text(json.dumps([each, cpus]))


def _connect_evenly(server: Server) -> list[HTTPConnection]:
    """Open as many connections to each worker. The kernel may hand all to one, which would decide the round."""
    by_worker: dict[bytes, list[HTTPConnection]] = {}
    deadline = time.monotonic() + _STARTUP_SECONDS
    each = max(1, CONNECTIONS // server.workers)
    while sum(map(len, by_worker.values())) < server.workers * each:
        if time.monotonic() > deadline or server.process.poll() is not None:
            fail(f"{server.workers} workers never answered on port {server.port}")
        connection = HTTPConnection("127.0.0.1", server.port, timeout=_STARTUP_SECONDS)
        with contextlib.suppress(OSError):
            connection.request("GET", "/")
            held = by_worker.setdefault(connection.getresponse().read(), [])
            if len(held) < each:
                held.append(connection)
                continue
        connection.close()
        time.sleep(0.02)
    return [connection for held in by_worker.values() for connection in held]
