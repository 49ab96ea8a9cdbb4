"""The nginx configuration in front of the replicas. `compose`, `systemd-units` and `bench` use the same one."""

import shutil
import textwrap
from collections.abc import Mapping
from importlib import resources

from ..engines.base import Engine

REPLICA_HEADER = "X-Replica"
CONTAINER_PORT = 8080
WORKERS = 2
CONFIG = "nginx.conf"
SCRIPT = "start-nginx.sh"

# Its paths are relative to the prefix that nginx is started with.
_CONFIG = """\
worker_processes {workers};
worker_rlimit_nofile 16384;
pid nginx.pid;
error_log stderr warn;

events {{
    worker_connections 8192;
}}

http {{
    access_log off;
    server_tokens off;
    client_body_temp_path nginx-body;
    proxy_temp_path nginx-proxy;
    fastcgi_temp_path nginx-fastcgi;
    scgi_temp_path nginx-scgi;
    uwsgi_temp_path nginx-uwsgi;

    upstream replicas {{
        # Without a shared zone each worker counts only its own connections.
        zone replicas {zone}k;
        least_conn;
{servers}
        keepalive 64;
        # The engines close an idle connection after 5 s.
        keepalive_timeout 4s;{reuse}
    }}

    # After a retry, $upstream_addr lists every address that was tried.
    map $upstream_addr $answered_by {{
        "~(?<last_address>[^ ]+)$" $last_address;
    }}
    map $answered_by $replica {{
        default $answered_by;
{names}
    }}

    # Only WebSockets: some clients offer h2c with every request, which the servers do not speak.
    map $http_upgrade $upgrade_to {{
        default "";
        ~*^websocket$ $http_upgrade;
    }}
    map $upgrade_to $connection_to_replica {{
        default upgrade;
        "" "";
    }}

    server {{
        listen {listen};
        # A reload closes kept connections unannounced, which would fail a request that is just being sent.
        keepalive_timeout 0;
        client_max_body_size 256m;
        client_body_buffer_size 1m;

        location / {{
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_set_header Upgrade $upgrade_to;
            proxy_set_header Connection $connection_to_replica;
            proxy_set_header Host {host};
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
            proxy_buffering off;
            proxy_connect_timeout 2s;
            proxy_send_timeout 1h;
            proxy_read_timeout 1h;
            # A replica that is down, or answers 503 while it loads, passes the request on. The limits
            # keep a request that crashes its server from reaching them all.
            proxy_next_upstream error timeout http_503 non_idempotent;
            proxy_next_upstream_tries 3;
            proxy_next_upstream_timeout 10s;
            add_header {header} $replica always;
        }}
    }}
}}
"""

_NO_REUSE = """
        # This server closes a connection after a stream, unannounced, or ties it to one of its workers.
        keepalive_requests 1;"""


def watched(addresses: Mapping[str, str], engine: Engine, listen: str) -> dict[str, bytes]:
    """Return the configuration, and the script that keeps it to the replicas that answer."""
    return {
        CONFIG: config(addresses, engine, listen, WORKERS).encode(),
        SCRIPT: (resources.files(__package__) / SCRIPT).read_bytes(),
    }


def installed() -> str | None:
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin:/usr/local/sbin:/sbin")


def config(addresses: Mapping[str, str], engine: Engine, listen: str, workers: int) -> str:
    """Return the text of nginx.conf. `addresses` holds the HOST:PORT of each replica, by its name."""
    names = [f"{address} {name};" for name, address in addresses.items()]
    servers = [f"server {address} max_fails=3 fail_timeout=2s;" for address in addresses.values()]
    on_loopback = all(address.startswith("127.") for address in addresses.values())
    return _CONFIG.format(
        workers=workers,
        # nginx wants at least eight pages, which are 64 KiB each on some Arm and POWER kernels.
        zone=1024 + 4 * len(addresses),
        servers=textwrap.indent("\n".join(servers), " " * 8),
        names=textwrap.indent("\n".join(names), " " * 8),
        reuse="" if engine.serving.keeps_connections else _NO_REUSE,
        host="localhost" if engine.serving.wants_local_host and on_loopback else "$http_host",
        listen=listen,
        header=REPLICA_HEADER,
    )
