"""Plan all the replicas of a command that run side by side on one host, each behind `--replica I/N`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..model.machine import Machine
from ..model.options import OPTIONS, Given
from ..model.plan import Note, Plan, warning
from ..resolve.resolution import Subject, read_job
from ..system.probe import probe
from ..system.reader import Reader
from .count import automatic_count
from .shares import overlap_of, plan_replicas, read_replicas, with_ranks


@dataclass(frozen=True)
class HostPlan:
    """`notes` are about the replicas together. Each plan has its own."""

    machine: Machine
    subjects: Sequence[Subject]
    plans: Sequence[Plan]
    notes: Sequence[Note]


def plan_host(
    flags: Mapping[str, Given], command: Sequence[str], env: Mapping[str, str], count: int | str, reader: Reader
) -> HostPlan:
    """`count` is a number or `auto`. `flags` come from `read_flags`, so that the settings file is not read again."""
    command = with_ranks(command, flags)
    env = {name: value for name, value in env.items() if name != OPTIONS["settings"].variable}
    subjects = read_replicas(flags, command, env, 1 if isinstance(count, str) else count, reader.live)
    machine = probe(reader, affinity=subjects[0].before.affinity)
    notes = []
    if isinstance(count, str):
        count, reason = automatic_count(machine, read_job(subjects[0], reader))
        subjects = read_replicas(flags, command, env, count, reader.live)
        notes.append(reason)
    plans = plan_replicas(machine, subjects, lambda subject: read_job(subject, reader))
    if overlap := overlap_of(rank.cpus for plan in plans for rank in plan.ranks):
        message = f"several ranks would compute on CPUs {overlap.brief()}; remove the bind list that you set"
        notes.append(warning("replicas-overlap", message))
    return HostPlan(machine, subjects, plans, notes)
