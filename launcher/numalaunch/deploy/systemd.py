"""Write systemd units that run replicas on their own cores, behind nginx, on a host without Docker."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..engines.base import Engine
from ..model.errors import LaunchError
from ..model.notes import Note, info, warning
from ..model.phrases import quoted, quoted_program
from ..replicas import nginx
from ..replicas.secrets import holds_secret
from ..replicas.shares import fill
from ..replicas.values import LAST_PORT
from ..resolve.resolution import read_job
from ..system.files import remove
from ..system.reader import Reader
from . import address, unit_file, unit_user
from .bundle import ZIPAPP, build_zipapp
from .cpusets import Share, divide
from .replicated import Generated, Replicated, Request, replicate, require_utf8

_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


@dataclass(frozen=True)
class UnitsRequest(Request):
    name: str
    user: str | None


@dataclass(frozen=True)
class _Setup:
    """What all the units of one folder have in common."""

    name: str
    user: str
    out: str
    working_folder: str
    has_devices: bool

    @property
    def is_root(self) -> bool:
        return self.user in ("root", "0")


def unit_files(request: UnitsRequest, out: Path, own_env: Mapping[str, str], reader: Reader) -> Generated:
    """Make the units and their files. They read from `out`, and run in this folder, as the command would."""
    absolute_out = _absolute(str(out), "--out")
    working_folder = _absolute(".", "the current folder")
    replicated = replicate(_passing_path_on(request, own_env), own_env, reader)
    env = _environment(request, replicated, own_env)
    division = divide(replicated, "planned")
    host = _host_of(replicated.engine)
    setup = _Setup(
        name=request.name,
        user=request.user or unit_user.own_user(),
        out=absolute_out,
        working_folder=working_folder,
        has_devices=bool(replicated.devices or read_job(replicated.subjects[0], reader).devices),
    )
    proxy_port = int(request.publish.rpartition(":")[2])
    ports = _ports(request.server_port or proxy_port + 1, len(division.shares), proxy_port)

    private: dict[str, str] = {}
    addresses = {}
    for index, (share, port) in enumerate(zip(division.shares, ports, strict=True)):
        port_arguments, port_variables = _told_its_port(replicated, env, port)
        command = [*fill(replicated.command, index, port), *port_arguments, *share.arguments]
        variables = dict(zip(env, fill(env.values(), index, port), strict=True))
        variables |= {**port_variables, **_visible_gpus(share), **division.variables}
        private |= _replica_files(setup, share, command, variables)
        addresses[share.name] = f"{host}:{port}"
    proxy = nginx.installed()
    private |= _proxy_files(setup, proxy or "nginx", proxy_port, replicated.health_path)

    services = [file for file in private if file.endswith(".service")]
    files = {file: text.encode() for file, text in private.items()}
    files[f"{setup.name}.target"] = unit_file.target(setup.name, services).encode()
    files |= nginx.watched(addresses, replicated.engine, request.publish)
    files[ZIPAPP] = build_zipapp()

    notes = [*replicated.notes, *division.notes, *_caveats(replicated, division.shares, setup)]
    if reader.live:
        notes += _missing(replicated.command[0], env, proxy, setup.user)
    return Generated(files, private=list(private), summary=division.summary, notes=notes)


def _replica_files(setup: _Setup, share: Share, command: Sequence[str], variables: Mapping[str, str]) -> dict[str, str]:
    unit = f"{setup.name}-{share.name}"
    # --cpus keeps the replicas apart where systemd ignores AllowedCPUs, as it does under cgroup v1.
    launcher = [sys.executable, "-I", f"{setup.out}/{ZIPAPP}", *share.options, f"--cpus={share.cpuset}", "--"]
    settings = unit_file.replica_settings(share.cpuset, setup.working_folder, f"{setup.out}/{unit}.env")
    settings += unit_file.replica_sandbox(setup.is_root, setup.has_devices)
    return {
        f"{unit}.env": unit_file.variables_file(variables),
        f"{unit}.service": unit_file.service(setup.name, share.name, setup.user, [*launcher, *command], settings),
    }


def _proxy_files(setup: _Setup, program: str, port: int, health_path: str) -> dict[str, str]:
    unit = f"{setup.name}-nginx"
    script = f"{setup.out}/{nginx.SCRIPT}"
    config = f"{setup.out}/{nginx.CONFIG}"
    command = ["/bin/sh", script, config, f"/run/{unit}", health_path, program]
    settings = unit_file.proxy_settings(unit, port, setup.is_root)
    return {f"{unit}.service": unit_file.service(setup.name, "nginx", setup.user, command, settings)}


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


def _passing_path_on(request: UnitsRequest, own_env: Mapping[str, str]) -> UnitsRequest:
    """Return the request with this shell's PATH, on which the plan finds the engine that the units will run."""
    if "PATH" not in own_env:
        return request
    return replace(request, env=["PATH", *request.env])


def _environment(request: UnitsRequest, replicated: Replicated, own_env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of every replica. Unless --env names PATH, it holds only the folders that they need."""
    env = dict(replicated.env)
    is_path_given = any(assignment.partition("=")[0] == "PATH" for assignment in request.env)
    if not is_path_given:
        env["PATH"] = _needed_path(replicated.engine, own_env.get("PATH", ""))
    return _stored(env, own_env)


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
    """Return the folders of `path` that hold the command's programs, the engine's and Python, and then the system's."""
    names = {word for word in (*address.words_of(engine), *engine.programs, "python3") if "/" not in word}
    holding = {os.path.dirname(found) for name in names if (found := shutil.which(name, path=path))}
    folders = [folder.rstrip("/") for folder in path.split(":") if folder.startswith("/")]
    needed = [folder for folder in folders if folder in holding]
    return ":".join(dict.fromkeys([*needed, *_SYSTEM_PATH]))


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
    """Return the arguments and variables to add. Replicas share one network, so each needs a port of its own."""
    engine = replicated.engine
    if any("{port}" in word for word in (*replicated.command, *env.values())):
        return [], {}
    if given := address.given_port(engine):
        raise LaunchError(f"{given} would be every replica's port; write {{port}} there, and nginx's with --publish")
    host = address.given_host(engine)
    words, variables = address.listening_on(engine, host.text if host else "127.0.0.1", port, set_port=True)
    names_the_port = any(text.endswith(str(port)) for text in (*words, *variables.values()))
    if not names_the_port:
        raise LaunchError("the command has no {port}; put it where each replica's port goes, as in --port {port}")
    return words, variables


def _visible_gpus(share: Share) -> dict[str, str]:
    if not share.gpus:
        return {}
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(share.gpus)}


def _caveats(replicated: Replicated, shares: Sequence[Share], setup: _Setup) -> Iterator[Note]:
    engine = replicated.engine
    if holds_secret(replicated.command):
        remedy = f"pass it with --env {next(iter(engine.serving.key_variables), 'NAME')}"
        yield warning("stored-secret", f"the command holds a key or another secret, which every user can see; {remedy}")
    if any(share.needs_devices for share in shares):
        yield warning("grant-devices", "only NVIDIA GPUs are given out; name each replica's own in its .env file")
    elif setup.has_devices and not replicated.devices:
        message = (
            "every replica sees all accelerators; --device cuda gives each its own, and --device cpu plans for none"
        )
        yield warning("grant-devices", message)
    if _may_listen_openly(replicated):
        yield info("open-replicas", "other hosts may reach the replicas past nginx; have them listen on 127.0.0.1")
    if setup.is_root:
        yield warning("runs-as-root", "the replicas and nginx will run as root; name another user with --user")


def _may_listen_openly(replicated: Replicated) -> bool:
    """Return whether a replica may listen beyond loopback. One that we tell its port is told its host too."""
    if host := address.given_host(replicated.engine):
        return not address.is_loopback(host.text)
    has_its_own_port = any("{port}" in word for word in replicated.command)
    return has_its_own_port and not replicated.engine.serving.listens_on_loopback


def _missing(program: str, env: Mapping[str, str], proxy: str | None, user: str) -> Iterator[Note]:
    if not unit_user.exists(user):
        yield warning("user-has-no-access", f"there is no user {user}; add one with useradd --system --create-home")
    if "{replica}" not in program and not shutil.which(program, path=env.get("PATH")):
        yield warning("not-installed", f"{quoted_program(program)} is not on PATH; install it, or give its full path")
    if not proxy:
        yield warning(
            "not-installed", "nginx is not installed; install it (apt install nginx-light, dnf install nginx)"
        )
