"""A real pool answers, reloads and stops behind the launcher as it does without it."""

import ast
import os
import re
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.lab import need_cpus
from support.pools import masks, pool
from support.replicas import wait_for

APP = """
import os, signal, sys


def report():
    with open(f"{os.getpid()}.part", "w") as file:
        print({}, file=file)
    os.rename(file.name, f"{os.getpid()}.worker")


def answer():
    with open("/proc/self/status") as file:
        signals = [line for line in file if line.startswith(("SigBlk", "SigIgn"))]
    seen = {
        "instrumented": "opentelemetry.sdk.trace" in sys.modules,
        "signals": signals,
        "path": [folder.replace(os.getcwd(), "HERE") for folder in sys.path],
    }
    return repr(seen).encode()


def post_worker_init(worker):
    report()


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [answer()]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        return await send({"type": "http.response.body", "body": answer()})
    await receive()
    report()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await send({"type": "lifespan.shutdown.complete"})
"""
# As gevent asks of an app that is preloaded. The master is then patched too.
PATCH = "from gevent import monkey; monkey.patch_all()\n"
POOLS = {
    "sync": ("gunicorn", "", APP),
    "sync, preloaded": ("gunicorn", "--preload", APP),
    "gevent": ("gunicorn", "-k gevent", PATCH + APP),
    "gevent, preloaded": ("gunicorn", "-k gevent --preload", PATCH + APP),
    "uvicorn": ("uvicorn", "", APP),
}
# Nothing is sent anywhere, and nothing is looked up.
NO_EXPORTER = {f"OTEL_{kind}_EXPORTER": "none" for kind in ("TRACES", "METRICS", "LOGS")}
NO_EXPORTER["OTEL_EXPERIMENTAL_RESOURCE_DETECTORS"] = "otel"


def answer_of(server):
    server.wait_healthy(120)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server.url, timeout=120) as response:
        return ast.literal_eval(response.read().decode())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def life_of(running, check_workers):
    """What a user sees of a start, a reload and a stop."""
    server = running.server
    check_workers(running, first := running.workers(2))
    seen = {"answer": answer_of(server)}
    os.kill(server.pid, signal.SIGHUP)
    check_workers(running, running.workers(2, without=first))
    seen["answer after a reload"] = answer_of(server)
    tree = server.tree()
    seen["processes"] = sorted(process.name() for process in tree)
    seen["exit"] = server.stop(120)
    wait_for(lambda: all(map(has_ended, tree)), "every process to end")
    seen["complaints"] = set(re.findall(r"Traceback|ERROR|CRITICAL|\w+Warning|SIGKILL", server.log()))
    return seen


@pytest.mark.parametrize("wrapper", [[], ["opentelemetry-instrument"]], ids=["plain", "instrumented"])
@pytest.mark.parametrize("kind", POOLS)
def test_it_answers_reloads_and_stops_alike(pypi_servers, tmp_path, kind, wrapper):
    cpus, (name, flags, app) = need_cpus(2)[:2], POOLS[kind]

    def unplaced(_, workers):
        assert masks(workers) == [need_cpus(2)] * 2

    def placed(running, workers):
        assert masks(workers) == [[cpu] for cpu in cpus]
        running.assert_log_is_true(workers)

    def run(folder, options, check_workers):
        folder.mkdir()
        how = {"env": NO_EXPORTER, "prefix": wrapper, "app": app}
        with pool(pypi_servers, folder, name, f"--workers 2 {flags}", options, **how) as running:
            return life_of(running, check_workers)

    with ThreadPoolExecutor() as threads:
        alone = threads.submit(run, tmp_path / "alone", None, unplaced)
        launched = run(tmp_path / "launched", [f"--cpus={cpus[0]},{cpus[1]}", "--pin=always"], placed)
    assert launched == alone.result()
    assert (launched["exit"], launched["answer"]["instrumented"]) == (0, bool(wrapper))
