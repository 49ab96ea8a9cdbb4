"""What vLLM and SGLang share: workers that are counted from flags and pinned by a list of `|`-joined groups."""

from collections.abc import Mapping, Sequence

from ..command.installation import Unreadable
from ..command.reading import Command
from ..model import parsers
from ..model.cpuset import CpuSet
from ..model.options import Given, Options, variable
from ..model.plan import Placement
from ..model.workload import Kind, OwnList, Workload
from .base import Engine
from .flags import Flags

# The words that stand in a bind variable in place of a list.
_KEYWORDS = ("auto", "all", "nobind")
# No host has this many ranks. The limit keeps a runaway value from taking memory.
_MOST_GROUPS = 4096


class BindingEngine(Engine):
    kind: Kind = "self-binding"
    bind_variable: str
    takes_prefixes = True
    # The spellings that count workers.
    sizes: Mapping[str, str]

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self.unreadable = ""
        if not self.recognises(self.program):
            # Another program's flags are its own, unless they are spelt exactly as the engine's sizes.
            self.flags = Flags(self.program.words[1:], self.sizes, prefixes=False)
            return
        try:
            self.flags.read_config(self.installation)
        except Unreadable as path:
            self.unreadable = f"{path} cannot be read yet"

    def count_is_hidden(self) -> bool:
        shows_sizes = self.recognises(self.program) or any(map(self.flags.get, self.sizes))
        if shows_sizes or not self.program.words:
            return bool(self.unreadable)
        return self.scripts.may_start_programs() or bool(self.scripts.shown(self.script_phrases))

    def cannot_count_ranks(self, options: Options, accelerated: bool) -> bool:
        """Return whether nothing gives the number of ranks: not --ranks, the command, or on CPU the user's list."""
        if options.ranks or not self.count_is_hidden():
            return False
        return accelerated or not self.own_groups()

    def own_groups(self) -> list[CpuSet]:
        """Return the groups of the bind list that the user wrote, if there is one."""
        given = variable(self.env, self.bind_variable)
        if given is None or self._keyword() in _KEYWORDS:
            return []
        return given.parse(_parse_groups)

    def own_list(self, positions: Sequence[int]) -> OwnList | None:
        """Return the user's groups at the positions that this host's ranks read."""
        groups = self.own_groups()
        if not groups:
            return None
        chosen = tuple(groups[position] for position in positions if position < len(groups))
        return OwnList(chosen, Given(self.env[self.bind_variable], self.bind_variable))

    def implied_pin(self) -> dict[str, Given]:
        """Return `--pin never` as an implied option if the user has set the bind variable to nobind."""
        if self._keyword() == "nobind":
            return {"pin": Given("never", f"{self.bind_variable}=nobind")}
        return {}

    def bind_list(self, placement: Placement, workload: Workload, positions: Sequence[int], length: int) -> str:
        """Write a list of `length` groups with each rank's CPUs at its position.

        The other positions belong to other hosts. They keep the user's groups, or repeat this host's.
        """
        groups = self.own_groups() if workload.binding.own_list else []
        local = [rank.cpus or placement.affinity for rank in placement.ranks]  # an unpinned rank has no CPUs
        for index in range(len(groups), length):
            groups.append(local[index % len(local)])
        for position, cpus in zip(positions, local, strict=True):
            groups[position] = cpus
        return "|".join(map(str, groups))

    def _keyword(self) -> str:
        """Return the word that every group of the bind variable holds, as in `all|all`, or "" if they differ."""
        words = {word.strip() for word in parsers.clean(self.env.get(self.bind_variable, "")).lower().split("|")}
        return words.pop() if len(words) == 1 else ""


def _parse_groups(text: str) -> list[CpuSet]:
    groups = text.strip("| ").split("|")
    if len(groups) > _MOST_GROUPS:
        raise ValueError("write one group for each rank")
    return [parsers.id_list(parsers.clean(group)) for group in groups]
