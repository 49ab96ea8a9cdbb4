"""The subcommand `kube-inject`."""

import sys

import click

from ..deploy.kube.entrypoints import Entrypoint, entrypoint
from ..deploy.kube.inject import inject, remove
from ..launch.process import say
from ..model.errors import LaunchError
from ..model.phrases import unopened
from ..replicas import values
from .common import option

_MOST_MIB = 64

_EPILOG = """\b
Examples:
  numalaunch kube-inject --installer IMAGE app.yaml | kubectl apply -f -
  helm template CHART | numalaunch kube-inject --installer IMAGE \\
      --entrypoint 'server=["/app/llama-server"]' | kubectl apply -f -
  numalaunch kube-inject --remove injected.yaml

It reads FILE or standard input, and says on standard error what it did with each container."""
_ENTRYPOINT_HELP = "The image's entrypoint, for a container with no `command`. CONTAINER may be WORKLOAD/CONTAINER."


@click.command("kube-inject", epilog=_EPILOG)
@option("--installer", "IMAGE", values.image, "The numalaunch-installer image, as the nodes can pull it.")
@option("--entrypoint", "CONTAINER=JSON", entrypoint, _ENTRYPOINT_HELP, multiple=True)
@click.option("--remove", "removing", is_flag=True, help="Take out what an earlier pass added.")
@click.argument("file", default="-", type=click.Path(readable=False, allow_dash=True))
def kube_inject(installer: str | None, entrypoint: list[Entrypoint], removing: bool, file: str) -> None:
    """Add the launcher to the pods of Kubernetes manifests."""
    source = "standard input" if file == "-" else unopened(file)
    if removing:
        result = remove(_read(file, source), source)
    elif installer:
        result = inject(_read(file, source), source, installer, entrypoint)
    else:
        raise LaunchError("--installer is missing; name the image, as in --installer REGISTRY/numalaunch-installer:TAG")
    for line in result.report:
        say(f"numalaunch: {line}")
    sys.stdout.buffer.write(result.manifests.encode())  # UTF-8 in any locale


def _read(file: str, source: str) -> bytes:
    try:
        with open(0 if file == "-" else file, "rb") as stream:
            if stream.isatty():
                raise LaunchError("no manifests were given; name a FILE, or pipe them in")
            data = stream.read((_MOST_MIB << 20) + 1)
    except OSError as error:
        raise LaunchError(f"cannot read {source}: {error.strerror}; name one file of manifests") from None
    if len(data) > _MOST_MIB << 20:
        raise LaunchError(f"{source} is over {_MOST_MIB} MiB; pass fewer manifests at a time")
    return data
