"""Write systemd units that run replicas on their own cores, behind nginx, on a host without Docker."""

import getpass
import os
import pwd
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..engines.base import Engine
from ..model.errors import LaunchError
from ..model.phrases import quoted, quoted_program
from ..model.plan import Note, info, warning
from ..replicas import nginx
from ..replicas.shares import fill
from ..replicas.values import LAST_PORT
from ..resolve.resolution import read_job
from ..system.files import remove
from ..system.reader import Reader
from . import address, unit_file
from .bundle import ZIPAPP, build_zipapp
from .cpusets import Share, divide
from .replicated import Generated, Replicated, Request, replicate, require_utf8


@dataclass(frozen=True)
class UnitsRequest(Request):
    name: str
    user: str | None


def unit_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][\w.-]{0,63}", text, re.ASCII):
        raise ValueError("write up to 64 letters, digits, dots and dashes")
    return text


def unit_files(request: UnitsRequest, out: Path, own_env: Mapping[str, str], reader: Reader) -> Generated:
    """The units and their files. They read from `out`, and run in this folder with this PATH, as the command would."""
    folder, working_folder = _absolute(str(out), "--out"), _absolute(".", "the current folder")
    with_path = request.env if "PATH" not in own_env else ["PATH", *request.env]
    replicated = replicate(replace(request, env=with_path), own_env, reader)
    env = _stored(replicated.env, own_env)
    division = divide(replicated)
    name, user, host = request.name, request.user or _own_user(), _host_of(replicated.engine)
    proxy_port = int(request.publish.rpartition(":")[2])
    ports = _ports(request.server_port or proxy_port + 1, len(division.shares), proxy_port)
    private, addresses = {}, {}
    for index, (share, port) in enumerate(zip(division.shares, ports, strict=True)):
        added, port_env = _told_its_port(replicated, env, port)
        own = dict(zip(env, fill(env.values(), index, port), strict=True)) | port_env | _visible_gpus(share)
        # --cpus keeps the replicas apart where systemd ignores AllowedCPUs, as it does under cgroup v1.
        launcher = [sys.executable, "-I", f"{folder}/{ZIPAPP}", *share.options, f"--cpus={share.cpuset}", "--"]
        command = [*launcher, *fill(replicated.command, index, port), *added, *share.arguments]
        unit = f"{name}-{share.name}"
        settings = unit_file.replica_settings(share.cpuset, working_folder, f"{folder}/{unit}.env")
        private[f"{unit}.env"] = unit_file.variables_file({**own, **division.variables})
        private[f"{unit}.service"] = unit_file.service(name, share.name, user, command, settings)
        addresses[share.name] = f"{host}:{port}"
    program, unit = nginx.installed(), f"{name}-nginx"
    script = ["/bin/sh", f"{folder}/{nginx.SCRIPT}", f"{folder}/{nginx.CONFIG}"]
    command = [*script, f"/run/{unit}", replicated.health_path, program or "nginx"]
    settings = unit_file.proxy_settings(unit, proxy_port)
    private[f"{unit}.service"] = unit_file.service(name, "nginx", user, command, settings)
    target = unit_file.target(name, [file for file in private if file.endswith(".service")])
    files = {file: text.encode() for file, text in {**private, f"{name}.target": target}.items()}
    files |= {**nginx.watched(addresses, replicated.engine.keeps_connections, request.publish), ZIPAPP: build_zipapp()}
    notes = [*replicated.notes, *division.notes, *_caveats(replicated, division.shares, reader)]
    if reader.live:
        notes += _missing_programs(replicated.command[0], env, program)
        notes += _closed_folders(user, [folder, working_folder, sys.executable])
    return Generated(files, list(private), [*map(str, division.shares)], notes)


def remove_surplus(out: Path, name: str, generated: Generated) -> None:
    """Remove the files of an earlier run with more replicas, which would be installed with the others."""
    of_a_replica = re.compile(rf"{re.escape(name)}-replica-\d+\.(service|env)")
    for path in out.iterdir():
        if of_a_replica.fullmatch(path.name) and path.name not in generated.files:
            remove(str(path))


def _absolute(path: str, source: str) -> str:
    try:
        absolute = os.path.abspath(path)
    except OSError as error:
        raise LaunchError(f"cannot find the current folder: {error.strerror}; change to another") from None
    if not absolute.isprintable() or re.search(r"[*?\[\\]| $", absolute):
        raise LaunchError(
            f"a unit cannot name {quoted(absolute)}, from {source}; "
            "use a folder without *, ?, [, \\, a control character or a space at its end"
        )
    return absolute


def _own_user() -> str:
    try:
        return unit_name(getpass.getuser())
    except (KeyError, OSError, ValueError):
        return str(os.getuid())


def _stored(env: Mapping[str, str | None], own_env: Mapping[str, str]) -> dict[str, str]:
    """Give each variable that is passed on the value that it has now, since no shell starts a unit."""
    stored = {}
    for name, value in env.items():
        if "." in name:
            raise LaunchError(f"systemd drops a variable with a dot, as {name} from --env has; set it with env")
        if value is None and name not in own_env:
            raise LaunchError(f"a variable that --env passes on, {quoted(name)}, is not set here; export it first")
        stored[name] = own_env[name] if value is None else value
        require_utf8([f"{name}={stored[name]}"])
    return stored


def _host_of(engine: Engine) -> str:
    host = address.given_host(engine)
    if host is None or host.text in ("0.0.0.0", "::", "[::]", "localhost"):
        return "127.0.0.1"
    if not re.fullmatch(r"\d{1,3}(\.\d{1,3}){3}", host.text):
        raise LaunchError(f"{host} is not an IPv4 address, at which nginx could reach the replicas; write 127.0.0.1")
    return host.text


def _ports(first: int, count: int, proxy_port: int) -> range:
    ports = range(first, first + count)
    if proxy_port in ports or ports[-1] > LAST_PORT:
        raise LaunchError(
            f"the replicas cannot have ports {first} to {ports[-1]} beside nginx's {proxy_port} from --publish; "
            "name the first of other ports with --server-port"
        )
    return ports


def _told_its_port(replicated: Replicated, env: Mapping[str, str], port: int) -> tuple[list[str], dict[str, str]]:
    """The arguments and variables to add. Replicas share one network, so each needs a port of its own."""
    engine = replicated.engine
    if any("{port}" in word for word in (*replicated.command, *env.values())):
        return [], {}
    if given := address.given_port(engine):
        raise LaunchError(f"{given} would be every replica's port; write {{port}} there, and nginx's with --publish")
    host = address.given_host(engine)
    words, variables = address.listening_on(engine, host.text if host else "127.0.0.1", port, set_port=True)
    if not any(text.endswith(str(port)) for text in (*words, *variables.values())):
        raise LaunchError("the command has no {port}; put it where each replica's port goes, as in --port {port}")
    return words, variables


def _visible_gpus(share: Share) -> dict[str, str]:
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(share.gpus)} if share.gpus else {}


def _caveats(replicated: Replicated, shares: Sequence[Share], reader: Reader) -> Iterator[Note]:
    engine, subject = replicated.engine, replicated.subjects[0]
    if any(share.needs_devices for share in shares):
        yield warning("grant-devices", "only NVIDIA GPUs are given out; name each replica's own in its .env file")
    elif subject.options.device == "auto" and read_job(subject, reader).devices:
        message = (
            "every replica sees all accelerators; --device cuda gives each its own, and --device cpu plans for none"
        )
        yield warning("grant-devices", message)
    host = address.given_host(engine)
    if host:
        is_open = not address.is_loopback(host)
    else:
        is_open = any("{port}" in word for word in replicated.command) and not engine.listens_on_loopback
    if is_open:
        yield info("open-replicas", "other hosts may reach the replicas past nginx; have them listen on 127.0.0.1")


def _missing_programs(program: str, env: Mapping[str, str], proxy: str | None) -> Iterator[Note]:
    if "{replica}" not in program and not shutil.which(program, path=env.get("PATH")):
        yield warning("not-installed", f"{quoted_program(program)} is not on PATH; install it, or give its full path")
    if not proxy:
        yield warning(
            "not-installed", "nginx is not installed; install it (apt install nginx-light, dnf install nginx)"
        )


def _closed_folders(user: str, paths: Sequence[str]) -> Iterator[Note]:
    try:
        uid = int(user) if user.isdigit() else pwd.getpwnam(user).pw_uid
    except KeyError:
        yield warning("user-has-no-access", f"there is no user {user}; add one with useradd --system --create-home")
        return
    if uid == 0:
        return
    resolved = [Path(os.path.realpath(path)) for path in paths]
    for folder in sorted({each for path in resolved for each in (path, *path.parents) if os.path.isdir(each)}):
        if folder.stat().st_uid != uid and not folder.stat().st_mode & 0o011:
            message = f"{user} may not enter {quoted(str(folder))}, which the units need; use a folder such as /opt"
            yield warning("user-has-no-access", message)
