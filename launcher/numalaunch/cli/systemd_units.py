from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import click

from ..deploy.systemd import UnitsRequest, remove_surplus, systemd_units, unit_name
from ..launch.process import true_environment
from ..model.options import Given
from ..replicas import values
from ..system.snapshot import open_machine
from .common import TAKES_COMMAND, option
from .generating import command_options, folder_options, report

_EPILOG = """\b
Examples:
  numalaunch systemd-units --replicas 2 --out units --env HF_TOKEN -- vllm serve MODEL
  numalaunch systemd-units --replicas auto --out units -- ./serve.sh --port {port}

The units run COMMAND in this folder, with this PATH, and read their other files from DIR."""


@click.command("systemd-units", context_settings=TAKES_COMMAND, epilog=_EPILOG)
@folder_options
@option("--server-port", "PORT", values.port, "The first replica's port. Default: the one after nginx's.")
@click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Set a variable, or store its present value.")
@option("--name", "NAME", unit_name, "How the units' names begin.", "numalaunch")
@option("--user", "NAME", unit_name, "Who runs the replicas and nginx. Default: you.")
@command_options
def command(
    out: str, force: bool, machine: str | None, flags: dict[str, Given], server: tuple[str, ...], **given: Any
) -> None:
    """Write systemd units: replicas on their own cores, behind nginx."""
    request, folder = UnitsRequest(server, flags, **given), Path(out)
    generated = systemd_units(request, folder, true_environment(), open_machine(machine))
    generated.write(folder, force)
    remove_surplus(folder, request.name, generated)
    units, target = shlex.quote(str(folder.absolute() / request.name)), f"{request.name}.target"
    steps = [f"cp {units}-*.service {units}.target /etc/systemd/system", "systemctl daemon-reload"]
    start = " &&\n  ".join(f"sudo {step}" for step in (*steps, f"systemctl enable --now {target}"))
    report(generated, flags, start, request.publish)
