"""Wrapping twice must place as wrapping once, so an inner launcher starts from what the outer one found."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..command.hook_variables import RECORD
from ..command.hooks import without_hooks
from ..command.program import Program
from ..model.cpuset import CpuSet
from ..model.options import OPTIONS, Given, Options
from ..system import launch_record
from ..system.launch_record import LaunchRecord, fields_of

# Two different values of these ask for a part of a part, so there both launchers act.
_NARROWING = ("cpus", "replica")


class Before(NamedTuple):
    """The process as it was before any launcher placed it."""

    env: Mapping[str, str]
    # The changes that take the present environment, less any hooks, back to `env`.
    undone: Mapping[str, str | None] = {}
    # The launch that this one replaces, and its original mask, unless something has set another since.
    outer: LaunchRecord | None = None
    affinity: CpuSet | None = None


def inner_launch(
    flags: Mapping[str, Given], program: Program, env: Mapping[str, str]
) -> tuple[Sequence[str], Mapping[str, str]] | None:
    """Return the command and environment that hand our flags on to a second numalaunch, if the command shows one."""
    if program.inner_flags is None or _divides_further(flags, program.inner_flags):
        return None
    command = program.typed
    ours = {name: given.text for name, given in flags.items() if name not in program.inner_flags}
    if program.shell_text:
        return command, {**env, **{OPTIONS[name].variable: text for name, text in ours.items()}}
    at = len(command) - program.inner_words
    return (*command[:at], *(f"--{name}={text}" for name, text in ours.items()), *command[at:]), env


def with_inner_flags(
    program: Program, flags: Mapping[str, Given], env: Mapping[str, str]
) -> tuple[Program, Mapping[str, Given]]:
    """Return the program and the flags to plan for, where the command may hold a second numalaunch."""
    if program.inner_flags is not None and _divides_further(flags, program.inner_flags):
        return Program(program.typed, env, program.typed), flags
    return program, {**flags, **(program.inner_flags or {})}


def _divides_further(outer: Mapping[str, Given], inner: Mapping[str, Given]) -> bool:
    return any(name in outer and name in inner and outer[name].text != inner[name].text for name in _NARROWING)


def find_outer_launch(env: Mapping[str, str]) -> Before:
    """Find the launch that this one runs under, and take back what is still as that one left it."""
    record = _outer_record(env)
    env = without_hooks(env)
    if record is None:
        return Before(env)
    untouched = {name for name in record.env_before if env.get(name) == record.plan.env.get(name)}
    undone = {name: value for name, value in record.env_before.items() if name in untouched and value != env.get(name)}
    original = {name: value for name, value in {**env, **undone}.items() if value is not None}
    mask_untouched = CpuSet(os.sched_getaffinity(0)) == record.plan.affinity
    return Before(original, undone, record, record.affinity_before if mask_untouched else None)


def options_under(before: Before, options: Options, flags: Mapping[str, Given]) -> tuple[Options, Before]:
    """Add the outer launcher's options to ours, unless we divide its part further."""
    outer = before.outer
    if outer is None:
        return options, before
    ours = options.as_texts()
    theirs = outer.options
    if any(name in ours and name in theirs and ours[name] != theirs[name] for name in _NARROWING):
        return options, before._replace(outer=None, affinity=None)
    typed = {name: Given(theirs[name], f"the outer --{name}") for name in outer.flags if name in OPTIONS}
    options = options.overridden_by({name: given for name, given in typed.items() if name not in flags})
    if before.affinity is None:  # a mask that was set since is the user's choice, and is not narrowed a second time
        options = options._replace(cpus=options.cpus if "cpus" in flags else None)
        if outer.plan.pinned and outer.plan.replica == options.replica and "replica" not in flags:
            options = options._replace(replica=(0, 1))
    return options, before


def _outer_record(env: Mapping[str, str]) -> LaunchRecord | None:
    """Return the record of the launch that this process comes from, if there is one.

    The copy in the hooks also reaches a process that has lost its parent, or cannot see the record's folder.
    """
    try:
        if env.get(RECORD):
            return launch_record.LaunchRecord(0, **fields_of(dict(json.loads(bytes.fromhex(env[RECORD])))))
        record = launch_record.find(os.getpid(), own=True)
    except (launch_record.DamagedRecord, ValueError, TypeError):
        return None
    if record and (record.pid == os.getpid() or _comes_from(record, env)):
        return record
    return None


def _comes_from(record: LaunchRecord, env: Mapping[str, str]) -> bool:
    """Say whether an environment has at least half of the changes that an ancestor's launch made.

    Descent alone proves nothing, since init is the ancestor of all. A script in between may have replaced a few.
    """
    planned = record.original.plan.env
    changed = [name for name, before in record.env_before.items() if planned.get(name) != before]
    inherited = [name for name in changed if env.get(name) == planned.get(name)]
    return 2 * len(inherited) >= len(changed)
