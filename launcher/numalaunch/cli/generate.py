"""The subcommands that write a folder of replicas: `compose` and `systemd-units`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..deploy.compose import PLACEMENTS, ComposeRequest, compose_stack
from ..deploy.compose_file import COMPOSE
from ..deploy.replicated import Generated, Request
from ..deploy.systemd import UnitsRequest, remove_surplus, unit_files
from ..deploy.unit_file import unit_name
from ..deploy.unit_user import closed_folders
from ..launch.process import say, true_environment
from ..model.options import OPTIONS
from ..model.parsers import choice
from ..replicas import values
from ..replicas.count import count_or_auto
from ..replicas.folder import require_absent, write_files
from ..system.snapshot import open_machine
from .common import TAKES_COMMAND, launch_options, machine_option, option, together

_shared_options = together(
    option("--replicas", "N|auto", count_or_auto, "How many copies of the server. Default: from --settings."),
    click.option("--out", metavar="DIR", type=click.Path(), required=True, help="The folder to write."),
    click.option("--force", is_flag=True, help="Overwrite the files of an earlier run."),
    option("--publish", "[ADDRESS:]PORT", values.published, "Where nginx is reached.", "127.0.0.1:8000"),
    option("--health-path", "PATH", values.url_path, "Answers 200 when a replica is ready. Default: by engine."),
    machine_option,
    launch_options(*(name for name in OPTIONS if name != "replica")),
    click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND..."),
)


def _write(generated: Generated, folder: Path, force: bool) -> None:
    if not force:
        require_absent(folder, generated.files)
    write_files(folder, generated.files, generated.private)


def _report(generated: Generated, request: Request, start: str) -> None:
    for note in generated.notes:
        say(f"numalaunch: {note.level}: {note.message} [{note.code}]")
    if "quiet" not in request.flags:
        for line in generated.summary:
            print(line)
        print(f"Start it with: {start}")
        print(f"It will serve at http://{request.publish}")


_COMPOSE_EPILOG = """\b
Examples:
  numalaunch compose --replicas 2 --image vllm/vllm-openai-cpu:latest --out stack \\
      --env VLLM_CPU_KVCACHE_SPACE=8 -- vllm serve MODEL
  numalaunch compose --replicas 4 --image IMAGE --out stack --standalone DIR \\
      --volume ./models:/models:ro -- /app/llama-server -m /models/m.gguf

COMMAND is the server's whole command: the image's own entrypoint is not used."""
_PLACEMENT_HELP = "planned: cpusets and the launcher. static: cpusets and fixed variables. default: neither."


@click.command("compose", context_settings=TAKES_COMMAND, epilog=_COMPOSE_EPILOG)
@option("--image", "IMAGE", values.image, "The server's image, as it is.", required=True)
@option("--placement", "NAME", choice(*PLACEMENTS), _PLACEMENT_HELP, PLACEMENTS[0])
@option("--standalone", "DIR", values.standalone_folder, "For an image without Python: what build-standalone wrote.")
@option("--server-port", "PORT", values.port, "The server's port. Default: from the command or the engine.")
@click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Set a variable, or pass one on without storing it.")
@option("--volume", "SOURCE:TARGET", values.volume, "Mount a folder or a volume in each replica.", multiple=True)
@option("--cache", "DIR", values.host_folder, "The host's Hugging Face cache to share. Default: a named volume.")
@option("--shm-size", "SIZE", values.size, "Each replica's /dev/shm.", "4g")
@option("--nginx-image", "IMAGE", values.image, "An image with nginx, getent, and bash or wget.", "nginx:stable")
@_shared_options
def compose(out: str, force: bool, machine: str | None, **given: Any) -> None:
    """Write a Compose stack: replicas on their own cores, behind nginx."""
    request = ComposeRequest(**given)
    generated = compose_stack(request, true_environment(), open_machine(machine))
    _write(generated, Path(out), force)
    _report(generated, request, shlex.join(["docker", "compose", "-f", str(Path(out, COMPOSE)), "up"]))


_UNITS_EPILOG = """\b
Examples:
  numalaunch systemd-units --replicas 2 --out units --env HF_TOKEN -- vllm serve MODEL
  numalaunch systemd-units --replicas auto --out units -- ./serve.sh --port {port}

The units run COMMAND in this folder, and read their other files from DIR."""


@click.command("systemd-units", context_settings=TAKES_COMMAND, epilog=_UNITS_EPILOG)
@option("--server-port", "PORT", values.port, "The first replica's port. Default: the one after nginx's.")
@click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Set a variable, or store its present value.")
@option("--name", "NAME", unit_name, "How the units' names begin.", "numalaunch")
@option("--user", "NAME", unit_name, "Who runs the replicas and nginx. Default: you.")
@_shared_options
def systemd_units(out: str, force: bool, machine: str | None, **given: Any) -> None:
    """Write systemd units: replicas on their own cores, behind nginx."""
    request = UnitsRequest(**given)
    folder = Path(out)
    generated = unit_files(request, folder, true_environment(), open_machine(machine))
    _write(generated, folder, force)
    remove_surplus(folder, request.name, generated)
    generated = replace(generated, notes=[*generated.notes, *closed_folders(request.user, out)])
    units = shlex.quote(str(folder.absolute() / request.name))
    steps = [
        f"cp {units}-*.service {units}.target /etc/systemd/system",
        "systemctl daemon-reload",
        f"systemctl enable --now {request.name}.target",
    ]
    start = " &&\n  ".join(f"sudo {step}" for step in steps)
    _report(generated, request, start)
