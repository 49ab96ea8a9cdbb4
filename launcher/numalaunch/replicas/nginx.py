"""The nginx configuration in front of the replicas. `compose` and `bench` use the same one."""

from __future__ import annotations

from collections.abc import Mapping

REPLICA_HEADER = "X-Replica"
CONTAINER_PORT = 8080
CONTAINER_CONFIG = "/etc/numalaunch/nginx.conf"
CONTAINER_SCRIPT = "/etc/numalaunch/start-nginx.sh"

_CONFIG = """\
worker_processes {workers};
worker_rlimit_nofile 16384;
pid {scratch}nginx.pid;
error_log stderr warn;

events {{
    worker_connections 8192;
}}

http {{
    access_log off;
    server_tokens off;
    client_body_temp_path {scratch}nginx-body;
    proxy_temp_path {scratch}nginx-proxy;
    fastcgi_temp_path {scratch}nginx-fastcgi;
    scgi_temp_path {scratch}nginx-scgi;
    uwsgi_temp_path {scratch}nginx-uwsgi;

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

    server {{
        listen {listen};
        client_max_body_size 256m;
        client_body_buffer_size 1m;

        location / {{
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_set_header Host $http_host;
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
        # This server closes the connection after a stream, unannounced, which would fail the next request on it.
        keepalive_requests 1;"""

START_SCRIPT = f"""\
#!/bin/sh
# usage: start-nginx.sh NAME:PORT...
# nginx looks a name up only when it loads, and then knows only the address. This tells it which address is
# which replica, and reloads it when a replica comes back at another one.
names=/tmp/nginx-replicas.map
config={CONTAINER_CONFIG}

look_up() {{
    for replica in "$@"; do
        found=$(getent ahostsv4 "${{replica%:*}}.") || return 1
        echo "${{found%% *}}:${{replica#*:}} ${{replica%:*}};"
    done
}}

look_up "$@" >"$names"
while sleep 2; do
    if now=$(look_up "$@") && [ "$now" != "$(cat "$names")" ]; then
        echo "$now" >"$names"
        nginx -e stderr -c "$config" -s reload || : >"$names"
    fi
done &
exec nginx -e stderr -c "$config" -g 'daemon off;'
"""


def for_containers(addresses: Mapping[str, str], keeps_connections: bool) -> str:
    """For START_SCRIPT, which writes the names. Without them the header holds the replica's address."""
    return _config(
        addresses, keeps_connections, ["include /tmp/nginx-replicas*.map;"], str(CONTAINER_PORT), "/tmp/", workers=2
    )


def for_loopback(addresses: Mapping[str, str], keeps_connections: bool, port: int) -> str:
    """Its paths are relative to the prefix that nginx is started with."""
    names = [f"{address} {name};" for name, address in addresses.items()]
    return _config(addresses, keeps_connections, names, f"127.0.0.1:{port}", "", workers=1)


def _config(
    addresses: Mapping[str, str], keeps_connections: bool, names: list[str], listen: str, scratch: str, workers: int
) -> str:
    servers = [f"server {address} max_fails=3 fail_timeout=2s;" for address in addresses.values()]
    return _CONFIG.format(
        workers=workers,
        scratch=scratch,
        # nginx wants at least eight pages, which are 64 KiB each on some Arm and POWER kernels.
        zone=1024 + 4 * len(addresses),
        servers=_indented(servers),
        names=_indented(names),
        reuse="" if keeps_connections else _NO_REUSE,
        listen=listen,
        header=REPLICA_HEADER,
    )


def _indented(lines: list[str]) -> str:
    return "\n".join(" " * 8 + line for line in lines)
