"""Keep a container's lease with the container: once its first process exists, and after its cpuset has changed."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ...launch.process import STANDALONE, say, true_environment
from ...system.cgroup import Cgroups
from ...system.reader import LiveReader
from .call import parse_call
from .cores import STORE, is_root_of_host
from .spec import Spec
from .view import ContainerView

_STATE_SECONDS = 10


def follow_container(event: str, arguments: Sequence[str]) -> int:
    """Act on the event `created` or `updated`. The container goes on whatever happens here."""
    try:
        if event == "created":
            STORE.hand_over(arguments[0], json.load(sys.stdin)["pid"])
        else:
            _follow_update(arguments)
    except (OSError, ValueError, LookupError, subprocess.SubprocessError) as error:
        say(f"numalaunch: warning: the container's CPUs are not recorded as taken: {error} [no-lease]")
    return 0


def _follow_update(arguments: Sequence[str]) -> None:
    """Count as taken the cpuset that a container has after `runc update`, in place of the one that it had."""
    call = parse_call(arguments)
    reader = LiveReader()
    if call.verb != "update" or not is_root_of_host(reader):
        return
    question = [f"{STANDALONE}/numalaunch-runc", *call.global_flags, "state", call.container]
    state = json.loads(subprocess.check_output(question, env=true_environment(), timeout=_STATE_SECONDS))
    spec = Spec(Path(state["bundle"]))
    cpuset = Cgroups(reader, str(state["pid"])).cpuset("cpus")
    if not cpuset or spec.is_in_a_pod or spec.has_opted_out:
        return
    for lease in STORE.leases():
        if lease.holder.pid == state["pid"] and lease.kind != "launch":
            STORE.rewrite(lease._replace(cpus=cpuset.ids))
            return
    inherited = Cgroups(ContainerView(spec, reader)).cpuset("cpus")
    if inherited and cpuset.ids < inherited.ids:
        STORE.take(lambda _taken: cpuset.ids, state["pid"], "cpuset", call.container)
