from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any

import click

from ..deploy.compose import PLACEMENTS, ComposeRequest, compose
from ..deploy.compose_file import COMPOSE
from ..launch.process import say, true_environment
from ..model.options import OPTIONS, Given
from ..model.parsers import choice
from ..replicas import values
from ..replicas.count import count_or_auto
from ..system.snapshot import open_machine
from .common import TAKES_COMMAND, launch_options, machine_option, option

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
@option("--replicas", "N|auto", count_or_auto, "How many copies of the server to run. Default: from --settings.")
@option("--image", "IMAGE", values.image, "The server's image, as it is.", required=True)
@click.option("--out", metavar="DIR", type=click.Path(), required=True, help="The folder to write.")
@click.option("--force", is_flag=True, help="Overwrite the files of an earlier run.")
@option("--placement", "NAME", choice(*PLACEMENTS), _PLACEMENT_HELP, PLACEMENTS[0])
@option("--publish", "[ADDRESS:]PORT", values.published, "Where nginx is reached.", "127.0.0.1:8000")
@option("--server-port", "PORT", values.port, "The server's port. Default: from the command or the engine.")
@option("--health-path", "PATH", values.url_path, "Answers 200 when a replica is ready.", "/health")
@click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="Set a variable, or pass one on without storing it.")
@option("--volume", "SOURCE:TARGET", values.volume, "Mount a folder or a volume in each replica.", multiple=True)
@option("--cache", "DIR", values.host_folder, "The host's Hugging Face cache to share. Default: a named volume.")
@option("--shm-size", "SIZE", values.size, "Each replica's /dev/shm.", "4g")
@option("--nginx-image", "IMAGE", values.image, "An image with nginx, sh and getent.", "nginx:stable")
@machine_option
@launch_options(*(name for name in OPTIONS if name != "replica"))
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(
    out: str, force: bool, machine: str | None, flags: dict[str, Given], server: tuple[str, ...], **given: Any
) -> None:
    """Write a Compose stack: replicas on their own cores, behind nginx."""
    request = ComposeRequest(server, flags, **given)
    composed = compose(request, true_environment(), open_machine(machine))
    composed.write(Path(out), force)
    for note in composed.notes:
        say(f"numalaunch: {note.level}: {note.message} [{note.code}]")
    if "quiet" not in flags:
        start = shlex.join(["docker", "compose", "-f", str(Path(out, COMPOSE)), "up"])
        lines = [*map(str, composed.shares), f"Start it with: {start}", f"It will serve at http://{request.publish}"]
        click.echo("\n".join(lines).encode(errors="backslashreplace"))
