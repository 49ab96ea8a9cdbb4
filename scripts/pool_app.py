"""What the benchmarks' apps share. It runs inside their workers, so it needs only the standard library.

An app leaves threads to its library, unless POOL_SHARES names a folder of shares: then each worker pins itself to one,
as the app's author would by hand. With POOL_IN_THREADS it computes in a pool of threads, as FastAPI does for a `def`.
"""

import asyncio
import json
import os
from pathlib import Path


def take_a_share():
    """Pin this worker to a free share, and return its thread count. Without POOL_SHARES, do nothing and return 0."""
    folder = os.environ.get("POOL_SHARES")
    if not folder:
        return 0
    for path in sorted(Path(folder).glob("*.free")):
        try:
            taken = path.rename(path.with_suffix(".taken"))  # of two workers, only one can rename it
        except FileNotFoundError:
            continue
        threads, cpus = json.loads(taken.read_text())
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cpus)
        os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(threads)
        return threads
    raise RuntimeError(f"no share is left in {folder}")


def serving(compute):
    """Return an ASGI app that answers a POST of {"input": ...} with `compute(input)`, and a GET with its PID."""

    async def app(scope, receive, send):
        text = b""
        has_more = True
        while has_more:
            message = await receive()
            text += message.get("body", b"")
            has_more = message.get("more_body")
        if scope["method"] != "POST":
            answer = os.getpid()
        elif "POOL_IN_THREADS" in os.environ:
            answer = await asyncio.to_thread(compute, json.loads(text)["input"])
        else:
            answer = compute(json.loads(text)["input"])
        body = json.dumps(answer).encode()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})

    return app
