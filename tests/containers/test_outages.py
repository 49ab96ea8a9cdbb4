"""A generated stack under steady load, while its replicas stop, freeze and return and nginx restarts."""

import itertools
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPException

import pytest

from support.replicas import fetch, request, wait_for
from support.socket_server import WebSocket
from support.stacks import BOTH, SERVER

pytestmark = pytest.mark.full  # whole stacks are slow

# The documented period is 5 s. The rest is room for a busy machine.
PERIOD = 15
SERVED = "data: [DONE]\n\n"


class Load:
    """A new request every 50 ms, whether or not the earlier ones have ended."""

    def __init__(self, port):
        self.port, self.outcomes, self.stopped = port, {}, threading.Event()

    def run(self):
        while not self.stopped.wait(0.05):
            started = time.monotonic()
            self.outcomes[started] = None
            threading.Thread(target=self.send, args=(started,), daemon=True).start()

    def send(self, started):
        try:
            status, replica, body = fetch(self.port, max_tokens=20)
            self.outcomes[started] = replica if status == 200 and body.endswith(SERVED) else f"status {status}"
        except (OSError, HTTPException) as error:
            self.outcomes[started] = repr(error)

    def since(self, moment):
        return [outcome for started, outcome in list(self.outcomes.items()) if started >= moment]

    def settles_on(self, replicas):
        """Wait until these serve alone. Forty requests in a row, begun within the period, must all be answered."""
        changed = time.monotonic()

        def settled():
            recent = [each for each in list(self.outcomes.items()) if each[0] >= changed][-60:-20]
            return len(recent) == 40 and {outcome for _, outcome in recent} == replicas and recent[0][0]

        began = wait_for(settled, f"{replicas} to serve every request", 60)
        assert began - changed < PERIOD
        return began

    def served_all_since(self, moment):
        count = len(self.since(moment))
        wait_for(lambda: all(self.since(moment)[:count]), "every request to end", 60)
        return set(self.since(moment)[:count]) <= BOTH


@pytest.fixture(scope="module")
def stack(generate, up):
    with up(*generate(command=["python3", "/socket_server.py", *SERVER[2:]])) as stack:
        yield stack


@pytest.fixture
def load(docker_engine, stack):
    load = Load(stack.port)
    thread = threading.Thread(target=load.run)
    thread.start()
    yield load
    load.stopped.set()
    thread.join()


@contextmanager
def on_replica(name, connect, replica_of):
    """A connection that nginx has given to this replica."""
    with ExitStack() as opened:
        connections = (opened.enter_context(connect()) for _ in itertools.repeat(None, 50))
        yield next(each for each in connections if replica_of(each) == name)


def test_a_frozen_replica_is_taken_out_and_back_without_cutting_a_stream_or_a_websocket(stack, load):
    socket_on_0 = on_replica("replica-0", lambda: closing(WebSocket(stack.port)), lambda each: each.replica)
    stream_on_0 = on_replica(
        "replica-0", lambda: request(stack.port, hold="long", max_tokens=3), lambda each: each.getheader("X-Replica")
    )
    with socket_on_0 as websocket, stream_on_0 as stream:
        assert (websocket.echo("before"), stream.readline()[:5]) == ("before", b"data:")
        paused = str(time.time())
        stack.compose("pause", "replica-1")
        try:
            # Its hung requests alone keep new ones away for a while, so the answers do not show that it is out.
            wait_for(lambda: "left out: replica-1" in stack.compose("logs", "--since", paused, "nginx"), "it to be out")
            out = load.settles_on({"replica-0"})
        finally:
            stack.compose("unpause", "replica-1")
        load.settles_on(BOTH)
        assert load.served_all_since(out)
        assert websocket.echo("after") == "after"
        stack.release("replica-0", "long")
        assert stream.read().decode().endswith(SERVED)


@pytest.mark.parametrize(("leave", "come_back"), [("stop", "start"), ("pause", "unpause")])
def test_nginx_restarts_without_a_replica_and_takes_it_back(stack, load, leave, come_back):
    stack.compose(leave, "replica-1")
    try:
        load.settles_on({"replica-0"})
        stack.compose("restart", "--timeout", "2", "nginx")
        restarted = load.settles_on({"replica-0"})
    finally:
        stack.compose(come_back, "replica-1")
    load.settles_on(BOTH)
    assert load.served_all_since(restarted)


def test_nginx_starts_with_no_replica_and_serves_when_one_is_restarted(stack, load):
    def refuses():
        with suppress(OSError, HTTPException):
            return fetch(stack.port, "/health")[0] == 502

    stack.compose("stop", *BOTH)
    stack.compose("restart", "--timeout", "2", "nginx")
    wait_for(refuses, "nginx to answer")
    stack.compose("restart", *BOTH)
    assert load.served_all_since(load.settles_on(BOTH))
