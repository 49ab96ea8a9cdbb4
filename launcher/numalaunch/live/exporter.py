"""`check --all --listen`: serve the report to Prometheus. One thread samples, and only when a scrape asks."""

import math
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ..model.errors import LaunchError
from .findings import Report
from .report_data import Gauge, gauges

# Prometheus gives a scrape 10 s by default.
PATIENCE = 8.0
# A sample that is this young is served again, which bounds what eager scrapers can cost the node.
FRESH_SECONDS = 1.0
# A connection that is silent for this long is closed, since each holds a thread.
_IDLE_SECONDS = 5.0
_SIGNAL_SECONDS = 0.2


class SharedSample:
    """Scrapes that arrive during a sample share it. One that has waited `patience` gets the one before."""

    def __init__(self, look: Callable[[], Report], say: Callable[[str], None], patience: float = PATIENCE) -> None:
        self._look = look
        self._say = say
        self._patience = patience
        self._lock = threading.Lock()
        self._sampler = threading.Thread()
        self._gauges = _about_the_sample(0, 0)
        self._asked_at = self._ended_at = -math.inf

    def latest(self) -> list[Gauge]:
        """Return the gauges of a fresh sample, or of the last one if that takes too long."""
        with self._lock:
            is_sampling = self._sampler.is_alive()
            is_stale = time.monotonic() - self._ended_at >= FRESH_SECONDS
            if is_stale and not is_sampling:
                self._asked_at = time.monotonic()
                self._sampler = threading.Thread(target=self._sample, daemon=True)
                self._sampler.start()
            sampler = self._sampler
            # Counted from the first request, so that nobody waits for a sample that is stuck.
            deadline = self._asked_at + self._patience
        sampler.join(deadline - time.monotonic())
        return self._gauges

    def _sample(self) -> None:
        try:
            found = gauges(self._look(), with_totals=True)
            self._gauges = [*found, *_about_the_sample(time.time(), time.monotonic() - self._asked_at)]
        except Exception as error:  # the timestamp then stands still, which an alert can see
            self._say(f"numalaunch: warning: the sample failed: {error}")
        self._ended_at = time.monotonic()

    def collect(self) -> Iterator[Any]:
        """Yield the metrics of one scrape, for prometheus_client."""
        from prometheus_client import Metric

        for name, text, samples in self.latest():
            family = Metric(name, text, "gauge")
            for labels, value in samples:
                family.add_sample(name, labels, value)
            yield family


def serve(address: tuple[str, int], look: Callable[[], Report], say: Callable[[str], None]) -> NoReturn:
    """Serve /metrics until a signal ends the process."""
    try:
        from prometheus_client import CollectorRegistry, start_http_server
    except ImportError:
        raise LaunchError(
            "--listen needs prometheus_client, which the zipapp lacks; in a checkout of numalaunch, run:"
            " pip install '.[metrics]'"
        ) from None
    registry = CollectorRegistry()
    registry.register(SharedSample(look, say))
    host, port = address
    shown = f"[{host}]" if ":" in host else host
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    socket.setdefaulttimeout(_IDLE_SECONDS)
    try:
        listener, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise LaunchError(
            f"cannot listen on {shown}:{port}, from --listen ({error.strerror}); name a free port, and an address"
            " of this host"
        ) from None
    # A client that went silent or away is no error of ours, and must not fill the log.
    listener.handle_error = lambda *_: None  # type: ignore[method-assign]
    say(f"numalaunch: serving http://{shown}:{listener.server_port}/metrics")
    # The kernel may give a signal to any thread, but Python handles it only here, and only once this thread wakes.
    while True:
        time.sleep(_SIGNAL_SECONDS)


def _about_the_sample(ended: float, seconds: float) -> list[Gauge]:
    return [
        Gauge("numalaunch_sample_timestamp_seconds", "When the last good sample ended.", [({}, ended)]),
        Gauge("numalaunch_sample_duration_seconds", "How long the last good sample took.", [({}, seconds)]),
    ]
