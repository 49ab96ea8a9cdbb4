"""Make thread counts follow a `taskset` or `numactl` that confines the program after the launcher has gone."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..model.cpuset import CpuSet, union
from ..model.machine import Machine
from ..model.patterns import lazy_pattern
from .program import Program
from .scripts import Scripts, only_prints
from .sources import statements, words_of

_IN_THE_BACKGROUND = lazy_pattern(r"(?<![<>])&(?!>)")
# The mask stands among the first words after `taskset` or `numactl`, so no more than these are read.
_MOST_ARGUMENTS = 15
_NUMACTL_CPUS = ("-C", "--physcpubind")
_NUMACTL_NODES = ("-N", "--cpunodebind", "-c", "--cpubind")
_NUMACTL_OTHERS = ("-m", "--membind", "-i", "--interleave", "-p", "--preferred", "-P", "--preferred-many", "-w")


class Mask(NamedTuple):
    """The CPUs that one `taskset` or `numactl` gives, or None where only running the command could tell."""

    cpus: CpuSet | None
    # It holds for what the command ends in, and not only for a helper or in one branch.
    is_for_the_program: bool


def counts_within_masks(
    counts: Mapping[str, str | None], scripts: Scripts, machine: Machine, ranks: int
) -> dict[str, str | None]:
    """Return the counts that suit the masks which the command sets itself.

    A count that is too high for the program's mask is lowered. Where it is too high for only some of the processes, or
    a mask is not known, it is left out. Each library then sizes itself by its mask, as it would without the launcher.
    """
    masks = list(_masks_in(scripts, machine))
    if not masks:
        return dict(counts)
    known = [mask.cpus for mask in masks if mask.cpus]
    if len(known) < len(masks) or any(_widens(cpus, machine) for cpus in known):
        return {}
    most = max(1, min(_core_count(cpus, machine) for cpus in known) // ranks)
    too_high = {name for name, value in counts.items() if value and value.isdecimal() and int(value) > most}
    fitting = {name: value for name, value in counts.items() if name not in too_high}
    if len(masks) == 1 and masks[0].is_for_the_program:
        return {name: fitting.get(name, str(most)) for name in counts}
    return fitting


def cores_behind_wrappers(program: Program, machine: Machine) -> int | None:
    """Return how many cores a mask among a program's wrappers leaves it, if that is fewer than it has now."""
    counts = [_core_count(cpus, machine) for cpus in _cpus_in(_wrappers_of(program), machine) if cpus]
    return min((count for count in counts if count < len(machine.cores)), default=None)


def cpus_of_program(scripts: Scripts, machine: Machine) -> CpuSet:
    """Return the CPUs to which the command is known to move its own program. That is none if it sets no mask."""
    return union(mask.cpus for mask in _masks_in(scripts, machine) if mask.cpus and mask.is_for_the_program)


def _wrappers_of(program: Program) -> tuple[str, ...]:
    return program.typed[: max(0, len(program.typed) - len(program.words))]


def _widens(cpus: CpuSet, machine: Machine) -> bool:
    """Say whether a mask gives CPUs that the counts did not reckon with. A quota limits it all the same."""
    reachable = cpus & (machine.cpuset or machine.all_cpus)
    return not machine.quota and not reachable <= machine.allowed


def _core_count(cpus: CpuSet, machine: Machine) -> int:
    cores = [core for core in machine.cores if not cpus.isdisjoint(core.cpus)]
    return len(cores) or len(cpus)


def _masks_in(scripts: Scripts, machine: Machine) -> Iterator[Mask]:
    """Yield the masks that the command's words, its shell texts and its scripts set."""
    program = scripts.program
    is_compiled = program.kind == "program" and scripts.own in ("", None)
    wrappers = _wrappers_of(program)
    words = (*wrappers, *program.words) if is_compiled else wrappers
    yield from (Mask(cpus, True) for cpus in _cpus_in(words, machine))
    if is_compiled:
        # As in `nice xargs sh -c 'taskset ...'`, where a text is only one word.
        texts = [word for word in program.words if " " in word]
        texts += [source.text for source in scripts.files.sources]
    else:
        texts = [source.text for source in scripts.sources]
    for text in texts:
        is_own = scripts.is_shell and text == scripts.own_source.text
        yield from _masks_in_text(text, is_own, scripts, machine)


def _masks_in_text(text: str, is_own: bool, scripts: Scripts, machine: Machine) -> Iterator[Mask]:
    """Yield the masks of one text. Only the command's own script is known to end in the program."""
    lines = [line for line in statements(text) if line.strip()]
    for number, line in enumerate(lines, 1):
        if only_prints(line) or not ("taskset" in line or "numactl" in line):
            continue
        words = [scripts.files.expanded(word) for word in words_of(line)]
        ends_the_script = number == len(lines) and not _IN_THE_BACKGROUND.search(line)
        confines_the_shell = "$$" in words
        is_for_the_program = is_own and (ends_the_script or confines_the_shell)
        yield from (Mask(cpus, is_for_the_program) for cpus in _cpus_in(words, machine))


def _cpus_in(words: Sequence[str], machine: Machine) -> Iterator[CpuSet | None]:
    """Yield the CPUs that each `taskset` or `numactl` among these words gives, or None if they cannot be read."""
    for index, word in enumerate(words):
        reader = {"taskset": _taskset_cpus, "numactl": _numactl_cpus}.get(os.path.basename(word))
        if reader is None:
            continue
        first = index + 1
        try:
            yield from reader(words[first : first + _MOST_ARGUMENTS], machine)
        except ValueError:
            yield None


def _taskset_cpus(args: Sequence[str], machine: Machine) -> Iterator[CpuSet]:
    """Yield the CPUs of `taskset [FLAGS] MASK COMMAND` or of `taskset -p [FLAGS] MASK PID`."""
    first = next((index for index, word in enumerate(args) if not word.startswith("-")), len(args))
    flags = args[:first]
    operands = args[first:]
    if len(operands) < 2:  # it only shows a mask
        return
    is_list = any(flag.startswith("--c") or (not flag.startswith("--") and "c" in flag) for flag in flags)
    yield CpuSet.parse(operands[0]) if is_list else CpuSet.from_mask(operands[0])


def _numactl_cpus(args: Sequence[str], machine: Machine) -> Iterator[CpuSet]:
    """Yield the CPUs that numactl's flags bind to. A memory policy alone binds to none."""
    waiting = list(args)
    while waiting and waiting[0].startswith("-"):
        flag, value = _flag_and_value(waiting.pop(0))
        if not value and waiting and flag in (*_NUMACTL_CPUS, *_NUMACTL_NODES, *_NUMACTL_OTHERS):
            value = waiting.pop(0)
        if value == "all":
            continue
        if flag in _NUMACTL_CPUS:
            yield _numactl_list(value, machine.allowed)
        elif flag in _NUMACTL_NODES:
            yield machine.reachable(_numactl_list(value, machine.usable_nodes))
    if waiting and waiting[0].startswith("$"):
        raise ValueError("a variable may hold further flags")


def _flag_and_value(word: str) -> tuple[str, str]:
    if word.startswith("--"):
        flag, _, value = word.partition("=")
        return flag, value
    return word[:2], word[2:]


def _numactl_list(text: str, allowed: CpuSet) -> CpuSet:
    """Read a list of ids, in which `!` inverts and `+` counts within the allowed ones."""
    if text.startswith("!"):
        return allowed - _numactl_list(text.lstrip("!"), allowed)
    if text.startswith("+"):
        positions = CpuSet.parse(text[1:])
        return CpuSet(each for position, each in enumerate(allowed) if position in positions)
    return CpuSet.parse(text)
