"""How a server is reached: the facts that `compose`, `systemd-units` and `bench` need, and no placement does."""

from collections.abc import Mapping
from typing import NamedTuple


class Serving(NamedTuple):
    # Where it listens by default.
    port: int = 8000
    listens_on_loopback: bool = False
    # The flags and variables that change that. One that is named for both holds HOST:PORT.
    port_flags: tuple[str, ...] = ("--port",)
    host_flags: tuple[str, ...] = ("--host",)
    port_variable: str = ""
    host_variable: str = ""
    # Whether two servers on one host need more than different values of those.
    has_other_ports: bool = False
    health_path: str = "/health"
    # The variables from which it takes its API key.
    key_variables: tuple[str, ...] = ()
    # Whether a proxy may send a second request over one connection.
    keeps_connections: bool = True
    # Whether, on loopback, it refuses a request whose Host header names another host.
    wants_local_host: bool = False
    # Variables that name a download folder of its own, each with a name for that folder inside a shared cache.
    cache_folders: Mapping[str, str] = {}
    # Whether its servers map their weights, and so share one copy of them.
    maps_weights: bool = False
