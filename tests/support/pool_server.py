#!/usr/bin/python3
"""Stands in for vLLM: a thread pinned to each CPU of its bind list. SIGUSR1 sets them to work, and SIGUSR2 to rest."""

import os
import signal
import threading
import zlib

working = threading.Event()
block = bytes(32 << 20)


def compute(cpu, pinned):
    os.sched_setaffinity(0, [cpu])
    pinned.set()
    while working.wait():
        zlib.crc32(block)  # without the GIL


signal.signal(signal.SIGUSR1, lambda *_: working.set())
signal.signal(signal.SIGUSR2, lambda *_: working.clear())
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
bind = os.environ.get("VLLM_CPU_OMP_THREADS_BIND", "nobind")
ranges = [part.split("-") for part in bind.split(",") if part != "nobind"]
cpus = [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]
for cpu in cpus:
    pinned = threading.Event()
    threading.Thread(target=compute, args=[cpu, pinned], daemon=True).start()
    pinned.wait()
if cpus:
    os.sched_setaffinity(0, cpus)

import health_server  # noqa: E402, F401
