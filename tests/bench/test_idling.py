import asyncio
import select
import subprocess
import sys
from contextlib import contextmanager

import psutil

from numalaunch.bench.arms import resources
from support.replicas import wait_for

# A worker that polls on several threads for the given seconds, below a parent that only waits.
POLLER = """
import hashlib, os, sys, threading, time
if os.fork():
    sys.exit(os.wait()[1])
def poll(block=bytes(1 << 20), end=time.monotonic() + float(sys.argv[1])):
    while time.monotonic() < end:
        hashlib.sha256(block)
    os.write(1, b".")
for _ in range(8):
    threading.Thread(target=poll, daemon=True).start()
os.write(2, b"polling\\n")
sys.stdin.read()
os._exit(0)
"""


@contextmanager
def polling(seconds):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", POLLER, str(seconds)], **pipes) as server:
        assert server.stderr.readline() == b"polling\n"
        yield server


def has_stopped(server):
    return bool(select.select([server.stdout], [], [], 0)[0])


def test_it_waits_for_a_worker_that_still_polls(monkeypatch):
    monkeypatch.setattr(resources, "_LONGEST_IDLE_WAIT", 600)
    with polling(0.6) as server:
        asyncio.run(resources.until_idle([server.pid]))
        assert has_stopped(server)


def test_it_gives_up_on_a_worker_that_polls_for_ever(monkeypatch):
    monkeypatch.setattr(resources, "_LONGEST_IDLE_WAIT", 0.2)
    with polling(600) as server:
        asyncio.run(resources.until_idle([server.pid]))
        assert not has_stopped(server)


def test_the_work_of_a_servers_workers_is_not_other_work(monkeypatch):
    """The CPUs are made to look as if only the worker ran, since a test's host may be busy."""
    with polling(600) as server:
        (worker,) = psutil.Process(server.pid).children()
        monkeypatch.setattr(resources.OtherWork, "_busy_seconds", lambda _: sum(worker.cpu_times()[:2]))
        ours, strangers = resources.OtherWork([0], [server.pid]), resources.OtherWork([0], [])
        wait_for(lambda: sum(worker.cpu_times()[:2]) > strangers.busy + 1, "a second of work")
        assert ours.share() < strangers.share() / 2
