"""Whether a server needs another thread count, which only a restart can give it. Pure."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ...model.errors import LaunchError
from ...model.phrases import plural
from ...model.plan import Plan
from ...resolve.planning import make_plan, refuse_if_strict
from ..observation import Server
from ..rules.resizes import quota_shrank
from .replan import fits, job_of

# A restart interrupts the service, which a few more threads do not repay.
_WORTH_GROWING = 1.25


class Recount(NamedTuple):
    message: str
    restart_helps: bool


def recount(server: Server, plan: Plan) -> Recount | None:
    """`plan` is the one that the server has been moved onto."""
    launch, machine = server.launch and server.launch.original, server.machine
    if not launch or not plan.ranks or (machine.cpuset, machine.quota) == (launch.cpuset, launch.quota):
        return None
    job = replace(job_of(launch, machine), workload=launch.workload)
    try:
        fresh = make_plan(machine, job)
        refuse_if_strict(fresh.notes, job.options)
    except LaunchError as error:
        return Recount(f"a new launch would now be refused, so do not restart: {' '.join(str(error).split())}", False)
    running, fitting = (max(rank.threads for rank in each.ranks) for each in (plan, fresh))
    housed = plan.pinned and fits(plan, running) and not quota_shrank(server)
    if not (fitting < running and not housed) and fitting < _WORTH_GROWING * running:
        return None
    problem = f"only a new thread count can help: the server has {plural(running, 'thread')} and room for {fitting}"
    preset = launch.workload.threads.preset
    if preset > fitting and str(preset) not in launch.env_before.values():
        return Recount(f"{problem}; take the count out of its command and restart it", False)
    return Recount(f"{problem}; restart it", True)
