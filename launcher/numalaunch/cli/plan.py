"""The subcommands around one plan: `run`, `plan` and `snapshot`."""

import json

import click

from ..launch.process import true_environment
from ..launch.run import run as launch
from ..model.errors import LaunchError
from ..model.options import Given
from ..render.explain import as_document, explain, explain_replicas, replicas_document
from ..replicas.count import Count, count_or_auto, read_flags_and_replicas
from ..replicas.shares import plan_host
from ..resolve.resolution import resolve
from ..resolve.subject import read_subject
from ..system.snapshot import open_machine, take_snapshot
from .common import TAKES_COMMAND, launch_options, machine_option, option, wants_colour

_RUN_EPILOG = """Each option is also a variable, such as NUMALAUNCH_MEM_POLICY, and a key of the --settings file.
A flag beats a variable, which beats the file.

\b
Examples:
  numalaunch -- vllm serve MODEL -tp 2
  numalaunch --reserve 2 --strict -- vllm serve MODEL
  torchrun --nproc-per-node 2 --no-python numalaunch --replica auto -- python train.py"""


# click knows `run` for its help and completion. config/arguments.py reads a real launch.
@click.command("run", context_settings=TAKES_COMMAND, epilog=_RUN_EPILOG)
@launch_options(listed=True)
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="[--] COMMAND...")
def run(flags: dict[str, Given], server: tuple[str, ...]) -> None:
    """Plan, apply and exec. The word `run` is optional."""
    launch(flags, server, true_environment())


_PLAN_EPILOG = """\b
Examples:
  numalaunch plan -- vllm serve MODEL -tp 2
  numalaunch plan --replicas auto -- vllm serve MODEL
  numalaunch plan --engine sglang --ranks 4 --json
  numalaunch plan --machine other-host.json -- llama-server -m model.gguf"""


@click.command("plan", context_settings=TAKES_COMMAND, epilog=_PLAN_EPILOG)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@option("--replicas", "N|auto", count_or_auto, "Show this many replicas on one map.")
@machine_option
@launch_options()
@click.argument("server", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")
def plan(
    as_json: bool, replicas: Count | None, machine: str | None, flags: dict[str, Given], server: tuple[str, ...]
) -> None:
    """Show where a command would run, and start nothing."""
    reader = open_machine(machine)
    env = true_environment()
    colour = wants_colour()
    if replicas is None:
        one = resolve(read_subject(flags, server, env, live=reader.live), reader)
        if as_json:
            print(json.dumps(as_document(one.plan), indent=2))
        else:
            print(explain(one.plan, one.machine, colour=colour))
    elif "replica" in flags:
        raise LaunchError("--replica shows one replica and --replicas shows all; leave one of them out")
    else:
        flags, _ = read_flags_and_replicas(flags, env, replicas)
        host = plan_host(flags, server, env, replicas, reader)
        if as_json:
            print(json.dumps(replicas_document(host.plans, host.notes), indent=2))
        else:
            print(explain_replicas(host.plans, host.machine, host.notes, colour=colour))


_SNAPSHOT_EPILOG = """\b
Example:
  numalaunch snapshot > host.json
  numalaunch plan --machine host.json -- vllm serve MODEL"""


@click.command("snapshot", epilog=_SNAPSHOT_EPILOG)
@machine_option
def snapshot(machine: str | None) -> None:
    """Print what the probe reads here, as JSON.

    It holds no environment, host name or device serial, so it can go into a bug report.
    """
    click.echo(json.dumps(take_snapshot(open_machine(machine)), indent=1))
