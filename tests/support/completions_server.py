"""A small OpenAI-style server for the tests of compose and bench. It needs only the standard library.

A request with "input" gets one answer, as from an embedding service. Each token takes --delay seconds.
GET /self tells how the process was started. A request with "hold": NAME stops
after its first chunk until GET /release/NAME, which proves streaming without a clock.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import json
import os
import signal
import socketserver
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ("die", "stall", "mute", "cut", "error-event", "http-500", "no-usage", "garbage", "loading")
RELEASED = collections.defaultdict(threading.Event)
TURN = threading.Lock()
NUMBERS = itertools.count(1)


def parse_arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--name", default="0")
    parser.add_argument("--delay", type=float, default=0.002)
    parser.add_argument("--tokens-per-chunk", type=int, default=1)
    parser.add_argument("--spin", action="store_true", help="keep one thread busy, as an engine does")
    parser.add_argument("--one-at-a-time", action="store_true", help="so that more replicas serve more")
    parser.add_argument("--api-key")
    parser.add_argument("--prefix", default="/", help="the start of every path that exists")
    parser.add_argument("--print-bodies", action="store_true")
    parser.add_argument("--loading-for", type=int, default=0, help="requests that get a 503")
    parser.add_argument("--most-tokens", type=int, default=1 << 30, help="end answers early, as Ollama does")
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--only", help="only the server with this name has the fault")
    parser.add_argument("--after", type=int, default=0, help="requests served before the fault")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--pids", help="a folder that gets a file for this process and for a stubborn worker")
    parser.add_argument("--requests", help="a file that gets each request's body")
    return parser.parse_known_args(arguments_from_env() + sys.argv[1:])[0]


def arguments_from_env():
    """More arguments, so that one arm of a bench can differ from the rest."""
    return os.environ.get("SERVER_ARGS", "").split()


def started_with():
    """The environment at the exec. The launcher's hook takes its counts out of `os.environ`."""
    with open("/proc/self/environ", "rb") as file:
        return dict(os.fsdecode(entry).split("=", 1) for entry in file.read().split(b"\0") if entry)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        if not self.path.startswith(ARGS.prefix):
            return self.answer(404, {})
        if self.path.startswith("/release/"):
            RELEASED[self.path.rpartition("/")[2]].set()
        pages = {
            "/v1/models": {"data": [{"id": "test-model"}]},
            "/self": {
                "name": ARGS.name,
                "argv": sys.argv[1:],
                "env": started_with(),
                "cpus": sorted(os.sched_getaffinity(0)),
                "host_header": self.headers["Host"],
                "client_port": self.client_address[1],
            },
        }
        return self.answer(503 if self.fault(0) == "loading" else 200, pages.get(self.path, {}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        number = next(NUMBERS)
        fault = "loading" if number <= ARGS.loading_for else self.fault(number)
        if ARGS.print_bodies:
            print(body, flush=True)
        if ARGS.requests:
            with open(ARGS.requests, "a") as file:
                file.write(json.dumps(body) + "\n")
        if ARGS.api_key and self.headers["Authorization"] != f"Bearer {ARGS.api_key}":
            self.answer(401, {"error": f"{self.headers['Authorization']} is not the key"})
        elif not self.path.startswith(ARGS.prefix) or "invalid" in body:
            self.answer(422 if "invalid" in body else 404, {"input": body})
        elif fault in ("http-500", "loading"):
            self.answer(503 if fault == "loading" else 500, {"error": "<b>out of memory</b>"})
        elif fault == "mute":
            threading.Event().wait()
        else:
            with TURN if ARGS.one_at_a_time else contextlib.nullcontext():
                self.embed() if "input" in body else self.stream(body, fault)

    def embed(self):
        time.sleep(4 * ARGS.delay)
        self.answer(200, {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 3, "completion_tokens": 0}})

    def fault(self, number):
        due = ARGS.fault == "loading" or (number > ARGS.after and number % ARGS.every == 0)
        return ARGS.fault if due and ARGS.only in (None, ARGS.name) else None

    def answer(self, status, document):
        data = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def stream(self, body, fault):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        asked = body.get("max_tokens", 4)
        tokens, text = min(asked, ARGS.most_tokens), f" {ARGS.name}"
        piece = {"delta": {"content": text}} if self.path.endswith("/chat/completions") else {"text": text}
        for sent in range(0, tokens, ARGS.tokens_per_chunk):
            time.sleep(ARGS.delay * ARGS.tokens_per_chunk)
            self.event({"choices": [{**piece, "finish_reason": None}]})
            if not sent and "hold" in body:
                RELEASED[body["hold"]].wait()
            if sent and fault and fault != "no-usage":
                return self.fail(fault)
        self.event({"choices": [{"text": "", "finish_reason": "length" if tokens == asked else "stop"}]})
        if fault != "no-usage":
            usage = {"prompt_tokens": len(body.get("prompt", "").split()), "completion_tokens": tokens}
            self.event({"choices": [], "usage": usage})
        self.chunk(b"data: [DONE]\n\n")
        return self.chunk(b"")

    def fail(self, fault):
        print(f"server {ARGS.name} has the fault {fault}", flush=True)
        self.close_connection = True
        if fault == "die":
            os._exit(3)
        elif fault == "stall":
            threading.Event().wait()
        elif fault == "error-event":
            self.event({"error": {"message": "the engine died"}, "usage": {"completion_tokens": 2}})
        elif fault == "garbage":
            self.chunk(b"data: [1, 2]\n\n")

    def event(self, document):
        self.chunk(f"data: {json.dumps(document)}\n\n".encode())

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def server_bind(self):
        """Without the look-up of its own name, which is slow where there is no network."""
        socketserver.TCPServer.server_bind(self)

    def handle_error(self, *_):
        pass


def spin():
    """Hashing a large block lets go of the interpreter's lock."""
    block = bytes(1 << 22)
    while True:
        hashlib.sha256(block)


def start_worker():
    """It leaves the session, as the workers of some engines do."""
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    for pid in (os.getpid(), worker.pid):
        open(os.path.join(ARGS.pids, str(pid)), "w").close()


if __name__ == "__main__":
    ARGS = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    print(f"server {ARGS.name} starts with {ARGS.api_key or 'no key'}", flush=True)
    if ARGS.pids:
        start_worker()
    if ARGS.spin:
        threading.Thread(target=spin, daemon=True).start()
    Server((ARGS.host, ARGS.port), Handler).serve_forever()
