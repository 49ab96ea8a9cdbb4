"""Run a real worker pool on a tiny app, whose workers each leave a file that says what they got."""

import ast
import contextlib
import os
import re

import psutil

from support.lab import NUMALAUNCH
from support.launcher import cpu_ids
from support.replicas import wait_for
from support.servers import serve

APP = """
import ctypes, os, subprocess, sys

getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p


def count(name="OMP_NUM_THREADS"):
    "As a maths library finds it."
    return (getenv(name.encode()) or b"").decode()


COUNT_AT_IMPORT = count()


def report():
    block = bytearray(b"x") * (32 << 20)
    code = "import os; print(sorted(os.sched_getaffinity(0)))"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip()
    if not (forked := os.fork()):
        os._exit(str(sorted(os.sched_getaffinity(0))) != child)
    seen = {"at_import": COUNT_AT_IMPORT, "count": count(), "mkl": count("MKL_NUM_THREADS"), "child": eval(child)}
    seen["fork_differs"] = os.waitpid(forked, 0)[1]
    with open(f"{os.getpid()}.part", "w") as file:
        print(seen, file=file)
    os.rename(file.name, f"{os.getpid()}.worker")
    return block


def post_worker_init(worker):
    worker.block = report()


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [b"ok"]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200, "headers": []})
        return await send({"type": "http.response.body", "body": b"ok"})
    await receive()
    block = report()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await send({"type": "lifespan.shutdown.complete"})
"""
# The hook is in a config file only so that a WSGI worker reports once it has loaded the app.
GUNICORN_CONFIG = "def post_worker_init(worker):\n    __import__('app').post_worker_init(worker)\n"
# `fastapi run` has no flag for uvicorn's health check, which kills a worker that starts slowly on a busy machine.
FASTAPI_APP = """
import functools, fastapi, uvicorn, app

uvicorn.run = functools.partial(uvicorn.run, timeout_worker_healthcheck=300)


class Api(fastapi.FastAPI):
    async def __call__(self, scope, receive, send):
        await app.asgi(scope, receive, send)


api = Api()
"""
COMMANDS = {
    "gunicorn": "gunicorn --bind 127.0.0.1:{port} --timeout 300 app:wsgi",
    "uvicorn": "uvicorn --port {port} --timeout-worker-healthcheck 300 app:asgi",
    "fastapi": "fastapi run --host 127.0.0.1 --port {port} api.py",
    "granian": "granian --port {port} --interface asgi --respawn-failed-workers --respawn-interval 0.1 app:asgi",
}


class Pool:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder

    def workers(self, count, without=()):
        """What each worker saw, by PID, once just so many are alive and none of them is in `without`."""

        def found():
            assert self.server.process.poll() is None, self.server.log()
            reports = {int(path.stem): path for path in self.folder.glob("*.worker")}
            alive = {pid: ast.literal_eval(path.read_text()) for pid, path in reports.items() if psutil.pid_exists(pid)}
            return len(alive) == count and alive.keys().isdisjoint(without) and alive

        return wait_for(found, f"{count} workers", seconds=600)

    def logged_masks(self):
        """The CPUs that each worker has claimed in the log, by PID."""
        lines = re.findall(r"numalaunch: \w+ rank \d+: .*on CPUs ([\d,-]*\d).*, worker (\d+)", self.server.log())
        return {int(pid): cpu_ids(cpus) for cpus, pid in lines}

    def assert_log_is_true(self, workers):
        """Each of these workers has logged the mask that it has. Any other rank line gives only bounds."""
        logged, log = self.logged_masks(), self.server.log()
        assert [logged.get(pid) for pid in workers] == [masks([pid])[0] for pid in workers], log
        bounds = re.findall(r"numalaunch: \w+ rank \d+: .*within CPUs ([\d,-]*\d)", log)
        assert all(set(mask) <= set(cpu_ids(cpus)) for mask in masks(workers) for cpus in bounds), log
        assert len(re.findall(r"numalaunch: \w+ rank ", log)) == len(logged) + len(bounds), log
        # The machine may be running another server.
        assert set(re.findall(r"numalaunch: warning: .*\[(.*)\]", log)) <= {"replicas-overlap"}, log


def masks(workers):
    """From the kernel, for every thread."""
    found = []
    for pid in workers:
        [mask] = {tuple(sorted(os.sched_getaffinity(thread.id))) for thread in psutil.Process(pid).threads()}
        found.append(list(mask))
    return sorted(found)


@contextlib.contextmanager
def pool(servers, folder, name, flags="", options=(), config="", env=None, prefix=(), app=APP):
    """With `options=None` it runs without the launcher."""
    (folder / "app.py").write_text(app)
    (folder / "api.py").write_text(FASTAPI_APP)
    (folder / "gunicorn.conf.py").write_text(GUNICORN_CONFIG + config)
    launcher = [] if options is None else [*NUMALAUNCH, "--device=cpu", *options, "--"]
    command = ["env", "-C", folder, *launcher, *prefix, *COMMANDS[name].split(), *flags.split()]
    # gunicorn makes its control socket in one of these.
    homes = {"HOME": str(folder), "XDG_RUNTIME_DIR": str(folder)}
    with serve(command, servers.env | homes | (env or {}), wait=False) as server:
        yield Pool(server, folder)
