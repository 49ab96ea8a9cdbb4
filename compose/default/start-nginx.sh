#!/bin/sh
# usage: start-nginx.sh NAME:PORT...
# nginx looks a name up only when it loads, and then knows only the address. This tells it which address is
# which replica, and reloads it when a replica comes back at another one.
names=/tmp/nginx-replicas.map
config=/etc/numalaunch/nginx.conf

look_up() {
    for replica in "$@"; do
        found=$(getent ahostsv4 "${replica%:*}.") || return 1
        echo "${found%% *}:${replica#*:} ${replica%:*};"
    done
}

look_up "$@" >"$names"
while sleep 2; do
    if now=$(look_up "$@") && [ "$now" != "$(cat "$names")" ]; then
        echo "$now" >"$names"
        nginx -e stderr -c "$config" -s reload || : >"$names"
    fi
done &
exec nginx -e stderr -c "$config" -g 'daemon off;'
