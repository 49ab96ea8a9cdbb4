"""Plan every replica of one command, with the planner that `run` uses."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.machine import Machine
from ..model.notes import Note, warning
from ..model.options import OPTIONS, RANKS, Given
from ..model.parsers import whole
from ..model.phrases import quoted_program
from ..model.plan import Plan
from ..resolve.planning import Job, make_plans, refuse_if_strict
from ..resolve.resolution import read_job
from ..resolve.subject import Subject, read_subject
from ..system.probe import probe
from ..system.reader import Reader
from .count import Count, automatic_count


@dataclass(frozen=True)
class HostPlan:
    """The plans of one host's replicas. `notes` are about them together; each plan has its own."""

    machine: Machine
    subjects: Sequence[Subject]
    plans: Sequence[Plan]
    notes: Sequence[Note]


def plan_host(
    flags: Mapping[str, Given], command: Sequence[str], env: Mapping[str, str], count: Count, reader: Reader
) -> HostPlan:
    """Plan the replicas that run side by side on one host, each behind `--replica I/N`.

    `flags` come from `Options.as_flags`, so that the settings file is not read again.
    """
    command = with_ranks(command, flags)
    env = {name: value for name, value in env.items() if name != OPTIONS["settings"].variable}
    subjects = read_replicas(flags, command, env, 1 if count == "auto" else count, reader.live)
    machine = probe(reader, affinity=subjects[0].before.affinity)
    notes = []
    if count == "auto":
        count, reason = automatic_count(machine, read_job(subjects[0], reader))
        subjects = read_replicas(flags, command, env, count, reader.live)
        notes.append(reason)
    plans = plan_replicas(machine, subjects, lambda subject: read_job(subject, reader))
    if overlap := overlap_of(rank.cpus for plan in plans for rank in plan.ranks):
        message = f"several ranks would compute on CPUs {overlap.brief()}; remove the bind list that you set"
        notes.append(warning("replicas-overlap", message))
    return HostPlan(machine, subjects, plans, notes)


def replica_name(index: int) -> str:
    return f"replica-{index}"


def fill(words: Iterable[str], index: int, port: int) -> list[str]:
    """Fill in `{port}` and `{replica}`. Other braces, as in JSON, stay."""
    return [word.replace("{port}", str(port)).replace("{replica}", str(index)) for word in words]


def with_ranks(words: Iterable[str], flags: Mapping[str, Given]) -> list[str]:
    """Fill in `{ranks}`, so that the command that `autotune` was given goes with the settings that it wrote."""
    ranks = flags["ranks"].parse(whole(1)) if "ranks" in flags else 1
    return [word.replace(RANKS, str(ranks)) for word in words]


def require_command(command: Sequence[str]) -> None:
    remedy = "write the server's whole command after --, as in -- vllm serve MODEL"
    if not command:
        raise LaunchError(f"no command was given; {remedy}")
    if not command[0] or command[0].startswith("-"):
        raise LaunchError(f"the command starts with {quoted_program(command[0].partition('=')[0])}; {remedy}")


def read_replicas(
    flags: Mapping[str, Given],
    command: Sequence[str],
    env: Mapping[str, str],
    count: int,
    live: bool,
    mounts: Mapping[str, str] | None = None,
) -> list[Subject]:
    """Read each replica's engine and options. `{replica}` is filled in, but not `{port}`, on which no plan depends."""
    flags = {**flags, "replica": Given(f"0/{count}", "--replicas")}

    def read(index: int) -> Subject:
        words = [word.replace("{replica}", str(index)) for word in command]
        subject = read_subject(flags, words, env, live=live, mounts=mounts)
        if cores := subject.options.given.get("cores"):
            raise LaunchError(
                f"{cores} is for servers that are started one by one, while replicas divide the CPUs among them; "
                "leave it out, and name the CPUs to divide with --cpus"
            )
        return subject

    if any("{replica}" in word for word in command):
        return [read(index) for index in range(count)]
    return [read(0)] * count


def plan_replicas(machine: Machine, subjects: Sequence[Subject], job_of: Callable[[Subject], Job]) -> list[Plan]:
    """Return each replica's plan. Replicas of one subject share one division of the machine."""
    plans = []
    for subject, indices in itertools.groupby(range(len(subjects)), key=lambda index: subjects[index]):
        job = job_of(subject)
        for plan in make_plans(machine, job, indices):
            notes = (*subject.notes, *plan.notes)
            refuse_if_strict(notes, job.options)
            plans.append(plan._replace(notes=notes))
    return plans


def overlap_of(cpusets: Iterable[CpuSet]) -> CpuSet:
    """Return the CPUs that are in more than one of these."""
    uses = Counter(cpu for cpuset in cpusets for cpu in cpuset)
    return CpuSet(cpu for cpu, count in uses.items() if count > 1)


def as_words(flags: Mapping[str, Given]) -> list[str]:
    """Return launch options as `run` takes them."""
    return [f"--{name}={flags[name].text}" for name in OPTIONS if name in flags]


def warnings_of(plans: Iterable[Plan]) -> list[Note]:
    """Return each warning once, however many replicas have it."""
    notes = {note.message: note for plan in plans for note in plan.notes if note.level == "warning"}
    return list(notes.values())
