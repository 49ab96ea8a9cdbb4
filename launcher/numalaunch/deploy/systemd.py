"""Write systemd units that run replicas on their own cores, behind nginx, on a host without Docker."""

import getpass
import os
import pwd
import re
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..engines.base import Engine
from ..model.errors import LaunchError
from ..model.phrases import quoted, quoted_program
from ..model.plan import Note, info, warning
from ..replicas import nginx
from ..replicas.secrets import holds_secret
from ..replicas.shares import fill
from ..replicas.values import LAST_PORT
from ..resolve.resolution import read_job
from ..system.files import remove
from ..system.reader import Reader
from . import address, unit_file
from .bundle import ZIPAPP, build_zipapp
from .cpusets import Share, divide
from .replicated import Generated, Replicated, Request, replicate, require_utf8

_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


@dataclass(frozen=True)
class UnitsRequest(Request):
    name: str
    user: str | None


def unit_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][\w.-]{0,63}", text, re.ASCII):
        raise ValueError("write up to 64 letters, digits, dots and dashes")
    return text


def unit_files(request: UnitsRequest, out: Path, own_env: Mapping[str, str], reader: Reader) -> Generated:
    """The units and their files. They read from `out`, and run in this folder, as the command would."""
    folder, working_folder = _absolute(str(out), "--out"), _absolute(".", "the current folder")
    with_path = request.env if "PATH" not in own_env else ["PATH", *request.env]
    replicated = replicate(replace(request, env=with_path), own_env, reader)
    is_path_given = any(assignment.partition("=")[0] == "PATH" for assignment in request.env)
    needed_path = {} if is_path_given else {"PATH": _needed_path(replicated.engine, own_env.get("PATH", ""))}
    env = _stored({**replicated.env, **needed_path}, own_env)
    division = divide(replicated)
    name, user, host = request.name, request.user or _own_user(), _host_of(replicated.engine)
    is_root = user in ("root", "0")
    has_devices = bool(replicated.devices or read_job(replicated.subjects[0], reader).devices)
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
        settings += unit_file.replica_sandbox(is_root, has_devices)
        private[f"{unit}.env"] = unit_file.variables_file({**own, **division.variables})
        private[f"{unit}.service"] = unit_file.service(name, share.name, user, command, settings)
        addresses[share.name] = f"{host}:{port}"
    program, unit = nginx.installed(), f"{name}-nginx"
    script = ["/bin/sh", f"{folder}/{nginx.SCRIPT}", f"{folder}/{nginx.CONFIG}"]
    command = [*script, f"/run/{unit}", replicated.health_path, program or "nginx"]
    settings = unit_file.proxy_settings(unit, proxy_port, is_root)
    private[f"{unit}.service"] = unit_file.service(name, "nginx", user, command, settings)
    target = unit_file.target(name, [file for file in private if file.endswith(".service")])
    files = {file: text.encode() for file, text in {**private, f"{name}.target": target}.items()}
    files |= {**nginx.watched(addresses, replicated.engine, request.publish), ZIPAPP: build_zipapp()}
    notes = [*replicated.notes, *division.notes, *_caveats(replicated, division.shares, has_devices)]
    if is_root:
        notes.append(warning("runs-as-root", "the replicas and nginx will run as root; name another user with --user"))
    if reader.live:
        notes += _missing(replicated.command[0], env, program, user)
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


def _needed_path(engine: Engine, path: str) -> str:
    """The folders of `path` that hold the command's programs, the engine's and Python, and then the system's."""
    names = {word for word in (*address.words_of(engine), *engine.programs, "python3") if "/" not in word}
    holding = {os.path.dirname(found) for name in names if (found := shutil.which(name, path=path))}
    folders = [folder.rstrip("/") for folder in path.split(":") if folder.startswith("/")]
    return ":".join(dict.fromkeys([*(folder for folder in folders if folder in holding), *_SYSTEM_PATH]))


def _host_of(engine: Engine) -> str:
    host = address.given_host(engine)
    if host is None or host.text in ("0.0.0.0", "::", "[::]", "localhost"):
        return "127.0.0.1"
    if not re.fullmatch(r"\d{1,3}(\.\d{1,3}){3}", host.text, re.ASCII):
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


def _caveats(replicated: Replicated, shares: Sequence[Share], has_devices: bool) -> Iterator[Note]:
    engine = replicated.engine
    if holds_secret(replicated.command):
        remedy = f"pass it with --env {next(iter(engine.serving.key_variables), 'NAME')}"
        yield warning("stored-secret", f"the command holds a key or another secret, which every user can see; {remedy}")
    if any(share.needs_devices for share in shares):
        yield warning("grant-devices", "only NVIDIA GPUs are given out; name each replica's own in its .env file")
    elif has_devices and not replicated.devices:
        message = (
            "every replica sees all accelerators; --device cuda gives each its own, and --device cpu plans for none"
        )
        yield warning("grant-devices", message)
    host = address.given_host(engine)
    if host:
        is_open = not address.is_loopback(host.text)
    else:
        is_open = any("{port}" in word for word in replicated.command) and not engine.serving.listens_on_loopback
    if is_open:
        yield info("open-replicas", "other hosts may reach the replicas past nginx; have them listen on 127.0.0.1")


def _missing(program: str, env: Mapping[str, str], proxy: str | None, user: str) -> Iterator[Note]:
    if not (user.isdigit() or _account(user)):
        yield warning("user-has-no-access", f"there is no user {user}; add one with useradd --system --create-home")
    if "{replica}" not in program and not shutil.which(program, path=env.get("PATH")):
        yield warning("not-installed", f"{quoted_program(program)} is not on PATH; install it, or give its full path")
    if not proxy:
        yield warning(
            "not-installed", "nginx is not installed; install it (apt install nginx-light, dnf install nginx)"
        )


def _account(user: str) -> pwd.struct_passwd | None:
    try:
        return pwd.getpwuid(int(user)) if user.isdigit() else pwd.getpwnam(user)
    except (KeyError, OverflowError):
        return None


def closed_folders(given_user: str | None, out: str) -> Iterator[Note]:
    """Warn of each folder that the units need and their user may not enter. Call it once `out` is written."""
    account = _account(user := given_user or _own_user())
    uid = account.pw_uid if account else int(user) if user.isdigit() else None
    groups = os.getgrouplist(account.pw_name, account.pw_gid) if account else []
    resolved = [Path(os.path.realpath(path)) for path in (out, ".", sys.executable)]
    for folder in sorted({each for path in resolved for each in (path, *path.parents) if os.path.isdir(each)}):
        status = folder.stat()
        bit = stat.S_IXUSR if status.st_uid == uid else stat.S_IXGRP if status.st_gid in groups else stat.S_IXOTH
        if uid != 0 and not status.st_mode & bit:
            remedy = "open it with chmod, or use a folder such as /opt"
            yield warning(
                "user-has-no-access", f"{user} may not enter {quoted(str(folder))}, which the units need; {remedy}"
            )
