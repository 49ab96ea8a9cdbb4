"""The subcommand that registers the OCI runtime with a container engine."""

import os
from pathlib import Path

import click

from ..deploy.install import steps
from ..deploy.install.containerd import Containerd
from ..deploy.install.docker import Docker
from ..model.errors import LaunchError
from .common import option

_ENGINES = {"docker": Docker(), "containerd": Containerd()}
_EPILOG = """\b
Examples:
  sudo numalaunch install-runtime docker
  sudo numalaunch install-runtime containerd --dry-run
  sudo numalaunch install-runtime docker --remove

`none` only copies the folder, for an engine that you configure by hand.
It never restarts the engine, and never makes itself the default runtime."""


def _path(text: str) -> Path:
    """Return an absolute path with its links kept."""
    path = Path(os.path.abspath(os.path.expanduser(text)))
    if not text.strip() or not path.name:
        raise ValueError("write a path below the root folder")
    return path


def _place_for_a_runtime(text: str) -> Path:
    """Read a folder for the runtime.

    Docker pastes its path unquoted into a shell script if the entry has arguments, so only plain characters are safe.
    """
    path = _path(text)
    if not all(character.isalnum() or character in "/._-+@" for character in str(path)):
        raise ValueError("write a path of letters, digits and /._-+@ only")
    return path


@click.command("install-runtime", epilog=_EPILOG)
@click.argument("engine", type=click.Choice([*_ENGINES, "none"], case_sensitive=False))
@option("--config", "FILE", _path, "The engine's configuration. Default: its usual file.")
@option("--folder", "DIR", _path, "The built standalone folder to copy. Default: that of this launcher.")
@option("--into", "DIR", _place_for_a_runtime, "The link to the release in use.", "/usr/local/lib/numalaunch")
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@click.option("--remove", is_flag=True, help="Take the runtime out of the configuration.")
def install_runtime(
    engine: str, config: Path | None, folder: Path | None, into: Path, dry_run: bool, remove: bool
) -> None:
    """Register the OCI runtime with Docker or containerd."""
    os.umask(0o022)  # every container's user must be able to reach the folder
    request = steps.Request(folder, into, dry_run)
    if engine == "none":
        if remove:
            raise LaunchError(f"`none` edits no file, so --remove has no entry to take out; delete {into} by hand")
        steps.copy_only(request)
        return
    chosen = _ENGINES[engine]
    step = steps.remove if remove else steps.install
    step(chosen, config or chosen.usual_config(), request)
