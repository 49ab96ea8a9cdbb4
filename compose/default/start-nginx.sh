#!/bin/sh
# usage: start-nginx.sh CONFIG FOLDER HEALTH_PATH [NGINX]
# nginx has no health check of its own, and will not start with a name that it cannot look up. So it runs on a copy of
# CONFIG, in FOLDER, that lists the replicas which answer, by address. A reload lets every open stream finish.
config=$(cat "$1") || exit
folder=$2 health_path=$3 nginx=${4:-nginx}
pause=2 patience=3
replicas=$(printf '%s\n' "$config" | sed -n 's/^ *server \([^ ]*:[0-9]*\) .*/\1/p')

address_of() {
    case $1 in
    *[!0-9.]*) timeout $patience getent ahostsv4 "$1." | sed 's/ .*//; q' ;;
    *) echo "$1" ;;
    esac
}

# Debian's images have bash, and Alpine's have wget.
# shellcheck disable=SC2016
status_line() {
    if command -v bash >/dev/null; then
        timeout $patience bash -c 'exec 3<>"/dev/tcp/$0/$1" &&
            printf "GET %s HTTP/1.0\r\nHost: %s\r\n\r\n" "$2" "$0:$1" >&3 && cat <&3' "$1" "$2" "$health_path"
    else
        http_proxy='' timeout $patience wget -S -O /dev/null "http://$1:$2$health_path" 2>&1
    fi 2>/dev/null | grep -m 1 'HTTP/1\.[01] '
}

# Prints the sed command that puts a replica in or leaves it out. A 404 or 401 still shows that it is alive.
edit_for() {
    address=$(address_of "${1%:*}")
    case $([ -n "$address" ] && status_line "$address" "${1##*:}") in
    *HTTP/1.?\ [234]*) echo "s/ $1 / $address:${1##*:} /" ;;
    *) echo "s/server $1 .*/server 127.0.0.1:1 down;/" ;;
    esac
}

ask_all() {
    for replica in $replicas; do edit_for "$replica" & done | sort
}

any_answers() {
    printf '%s\n' "$1" | grep -q '^s/ '
}

write_copy() {
    printf '%s\n' "$config" | sed "$@" >"$folder/next.conf" && mv "$folder/next.conf" "$folder/live.conf"
}

reload_with() {
    write_copy "$@" && "$nginx" -e stderr -p "$folder/" -c live.conf -s reload
}

log_absent() {
    absent=$(printf '%s\n' "$1" | sed -n 's/^s.server \([^ ]*\).*/\1/p' | tr '\n' ' ')
    echo "start-nginx: replicas left out: ${absent:-none}" >&2
}

# Old workers take requests for a moment after a reload. Those that know no replica would refuse some when the new ones
# have served others, so they are ended first. Requests wait meanwhile.
end_workers() {
    reload_with -e "$loaded" -e 's/^worker_processes .*/worker_processes 0;/' && sleep 1
}

mkdir -p "$folder" && rm -f "$folder/nginx.pid" || exit
loaded=$(ask_all)
write_copy "$loaded" || exit
log_absent "$loaded"
while sleep $pause && kill -0 $$; do
    now=$(ask_all)
    # When none answers they may all just be busy, so the last list stays.
    if [ "$now" != "$loaded" ] && any_answers "$now"; then
        any_answers "$loaded" || end_workers
        reload_with "$now" && loaded=$now && log_absent "$now"
    fi
done &
exec "$nginx" -e stderr -p "$folder/" -c live.conf -g 'daemon off;'
