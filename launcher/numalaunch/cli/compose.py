from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import click

from ..deploy.compose import PLACEMENTS, ComposeRequest, compose
from ..deploy.compose_file import COMPOSE
from ..launch.process import true_environment
from ..model.options import Given
from ..model.parsers import choice
from ..replicas import values
from ..system.snapshot import open_machine
from .common import TAKES_COMMAND, option
from .generating import command_options, folder_options, report

_EPILOG = """\b
Examples:
  numalaunch compose --replicas 2 --image vllm/vllm-openai-cpu:latest --out stack \\
      --env VLLM_CPU_KVCACHE_SPACE=8 -- vllm serve MODEL
  numalaunch compose --replicas 4 --image IMAGE --out stack --placement static \\
      --volume ./models:/models:ro -- /app/llama-server -m /models/m.gguf

COMMAND is the server's whole command: the image's own entrypoint is not used."""
_PLACEMENT_HELP = (
    "planned: cpusets and the launcher. static: cpusets and fixed variables, for an image without Python. "
    "default: neither."
)


@click.command("compose", context_settings=TAKES_COMMAND, epilog=_EPILOG)
@option("--image", "IMAGE", values.image, "The server's image, as it is.", required=True)
@folder_options
@option("--placement", "NAME", choice(*PLACEMENTS), _PLACEMENT_HELP, PLACEMENTS[0])
@option("--server-port", "PORT", values.port, "The server's port. Default: from the command or the engine.")
@click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Set a variable, or pass one on without storing it.")
@option("--volume", "SOURCE:TARGET", values.volume, "Mount a folder or a volume in each replica.", multiple=True)
@option("--cache", "DIR", values.host_folder, "The host's Hugging Face cache to share. Default: a named volume.")
@option("--shm-size", "SIZE", values.size, "Each replica's /dev/shm.", "4g")
@option("--nginx-image", "IMAGE", values.image, "An image with nginx, getent, and bash or wget.", "nginx:stable")
@command_options
def command(
    out: str, force: bool, machine: str | None, flags: dict[str, Given], server: tuple[str, ...], **given: Any
) -> None:
    """Write a Compose stack: replicas on their own cores, behind nginx."""
    request = ComposeRequest(server, flags, **given)
    generated = compose(request, true_environment(), open_machine(machine))
    generated.write(Path(out), force)
    report(generated, flags, shlex.join(["docker", "compose", "-f", str(Path(out, COMPOSE)), "up"]), request.publish)
