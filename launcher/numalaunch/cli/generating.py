"""What the two subcommands that write a folder of replicas share."""

from __future__ import annotations

from collections.abc import Mapping

import click

from ..deploy.replicated import Generated
from ..launch.process import say
from ..model.options import OPTIONS, Given
from ..replicas import values
from ..replicas.count import count_or_auto
from .common import Callback, launch_options, machine_option, option


def folder_options(callback: Callback) -> Callback:
    decorators = [
        option("--replicas", "N|auto", count_or_auto, "How many copies of the server. Default: from --settings."),
        click.option("--out", metavar="DIR", type=click.Path(), required=True, help="The folder to write."),
        click.option("--force", is_flag=True, help="Overwrite the files of an earlier run."),
        option("--publish", "[ADDRESS:]PORT", values.published, "Where nginx is reached.", "127.0.0.1:8000"),
        option("--health-path", "PATH", values.url_path, "Answers 200 when a replica is ready. Default: by engine."),
    ]
    for decorate in reversed(decorators):
        callback = decorate(callback)
    return callback


def command_options(callback: Callback) -> Callback:
    callback = click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND...")(callback)
    return machine_option(launch_options(*(name for name in OPTIONS if name != "replica"))(callback))


def report(generated: Generated, flags: Mapping[str, Given], start: str, publish: str) -> None:
    for note in generated.notes:
        say(f"numalaunch: {note.level}: {note.message} [{note.code}]")
    if "quiet" not in flags:
        print(*generated.shares, f"Start it with: {start}", f"It will serve at http://{publish}", sep="\n")
