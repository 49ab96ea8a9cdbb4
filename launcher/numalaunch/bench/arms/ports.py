"""Loopback ports for one bench run."""

from __future__ import annotations

import contextlib
import socket

from ...model.errors import LaunchError
from ...replicas.values import LAST_PORT


def choose_ports(count: int, first: int | None) -> list[int]:
    """Consecutive ports from `first`, or any that are free."""
    if first is not None and first + count - 1 > LAST_PORT:
        raise LaunchError(f"{first} from --port leaves no room for {count} ports below {LAST_PORT}; choose a lower one")
    with contextlib.ExitStack() as held:
        ports = range(first, first + count) if first else [0] * count
        return [held.enter_context(_bound(port)).getsockname()[1] for port in ports]


def require_free(port: int) -> None:
    """Refuse a port that is in use, since a stranger on it would pass the health check and take the load."""
    _bound(port).close()


def _bound(port: int) -> socket.socket:
    probe = socket.socket()
    try:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, int(port != 0))
        probe.bind(("127.0.0.1", port))
    except OSError as error:
        probe.close()
        raise LaunchError(
            f"cannot listen on port {port}: {error.strerror}. nginx takes --port and the replicas the ports after it; "
            "choose another --port, or leave it out to use free ones"
        ) from None
    return probe
