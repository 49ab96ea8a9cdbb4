#!/usr/bin/env python3
"""Stands in for a server: prints how it was started, as JSON, then exits 7 on SIGTERM."""

import json
import os
import signal
import sys
from pathlib import Path

blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
signal.signal(signal.SIGTERM, signal.SIG_DFL if "STAND_IN_NO_HANDLER" in os.environ else lambda *_: os._exit(7))
report = {
    "pid": os.getpid(),
    "uid": os.getuid(),
    "argv": sys.argv[1:],
    "env": dict(item.split("=", 1) for item in Path("/proc/self/environ").read_text().split("\0") if item),
    "affinity": sorted(os.sched_getaffinity(0)),
    "blocked": sorted(blocked),
    "policies": sorted({line.split()[1] for line in Path("/proc/self/numa_maps").read_text().splitlines()}),
}
print(json.dumps(report), flush=True)
while True:
    signal.pause()
