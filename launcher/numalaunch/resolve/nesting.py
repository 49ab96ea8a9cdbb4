"""Wrapping twice must place as wrapping once, so an inner launcher starts from what the outer one found."""

from __future__ import annotations

import os

from ..command.program import Target
from ..model.cpuset import CpuSet
from ..model.options import OPTIONS, Given
from ..model.value import Value
from ..system import launch_record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ..model.options import Options

# Two different values of these ask for a part of a part, so there both launchers act.
_NARROWING = ("cpus", "replica")


class Before(Value):
    """The process as it was before any launcher placed it."""

    env: Mapping[str, str]
    affinity: CpuSet | None = None
    outer_flags: Mapping[str, Given] | None = None
    outer_set_policy: bool = False

    def restored(self, env: Mapping[str, str]) -> dict[str, str | None]:
        """The changes that take the present environment back to this one."""
        if self.env is env:
            return {}
        return {name: self.env.get(name) for name in {**env, **self.env} if env.get(name) != self.env.get(name)}


class Handover(Value):
    """How to start a command whose own numalaunch will do the placing, so that it gets our flags too."""

    command: tuple[str, ...]
    env: Mapping[str, str]


def merge_flags(
    target: Target, flags: Mapping[str, Given], command: Sequence[str], env: Mapping[str, str]
) -> tuple[Target, Mapping[str, Given], Handover | None]:
    """For a second numalaunch in plain sight: the target, the flags of both, and how to leave the work to it."""
    inner = target.inner_flags
    if inner is None:
        return target, flags, None
    if any(name in flags and name in inner and flags[name].text != inner[name].text for name in _NARROWING):
        return Target(tuple(command), env), flags, None
    ours = {name: given.text for name, given in flags.items() if name not in inner}
    if target.shell_text:
        handover = Handover(tuple(command), {**env, **{OPTIONS[name].variable: text for name, text in ours.items()}})
    else:
        at = len(command) - target.inner_words
        handover = Handover((*command[:at], *(f"--{name}={text}" for name, text in ours.items()), *command[at:]), env)
    return target, {**flags, **inner}, handover


def undo_outer_launch(options: Options, env: Mapping[str, str]) -> Before:
    """For a launcher that a script hid from the outer one: take back what is still as the outer one left it."""
    record = launch_record.find(os.getpid(), own=True)
    if record is None:
        return Before(env)
    written = record.plan["env"]
    undone = {name: value for name, value in record.env_before.items() if env.get(name) == written.get(name)}
    original = {name: value for name, value in {**env, **undone}.items() if value is not None}
    mask_untouched = CpuSet(os.sched_getaffinity(0)) == record.affinity
    subdivides = any(
        name in record.options and name in options.given and record.options[name] != text_of(options, name)
        for name in _NARROWING
    )
    if not mask_untouched or subdivides:
        return Before(original, outer_flags={})
    flags = {name: Given(record.options[name], f"the outer --{name}") for name in record.flags if name in OPTIONS}
    return Before(original, record.affinity_before, flags, record.plan["memory"]["policy"] != "none")


def text_of(options: Options, name: str) -> str:
    """An option as a record keeps it: with `auto` replicas and CPU lists worked out."""
    if name == "replica":
        return "{}/{}".format(*options.replica)
    return str(options.cpus) if name == "cpus" else options.given[name].text
