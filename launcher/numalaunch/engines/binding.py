"""What vLLM and SGLang share: workers that are counted from flags and pinned by a list of `|`-joined groups."""

from __future__ import annotations

from ..model import parsers
from ..model.options import Given, variable
from ..model.plan import OwnList
from .base import Engine

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..model.cpuset import CpuSet
    from ..model.plan import Placement, Workload

_UNSET = ("auto", "all")


class BindingEngine(Engine):
    bind_variable: str

    def own_groups(self) -> list[CpuSet]:
        given = variable(self.env, self.bind_variable)
        if given is None or self._keyword() in (*_UNSET, "nobind"):
            return []
        return given.parse(_parse_groups)

    def own_list(self, positions: Sequence[int]) -> OwnList | None:
        """The user's groups at the positions that this host's ranks read."""
        groups = self.own_groups()
        chosen = tuple(groups[position] for position in positions if position < len(groups))
        return OwnList(chosen, Given(self.env[self.bind_variable], self.bind_variable)) if groups else None

    def implied_pin(self) -> dict[str, Given]:
        return {"pin": Given("never", f"{self.bind_variable}=nobind")} if self._keyword() == "nobind" else {}

    def bind_list(self, placement: Placement, workload: Workload, positions: Sequence[int], length: int) -> str:
        """Each rank's CPUs at its position. Other positions keep the user's groups, or repeat this host's."""
        kept = self.own_groups() if workload.own_list else []
        ranks = placement.ranks
        groups = [*kept, *(ranks[index % len(ranks)].cpus for index in range(len(kept), length))]
        for position, rank in zip(positions, ranks, strict=True):
            groups[position] = rank.cpus
        return "|".join(map(str, groups))

    def _keyword(self) -> str:
        words = {word.strip() for word in parsers.clean(self.env.get(self.bind_variable, "")).lower().split("|")}
        return words.pop() if len(words) == 1 else ""


def _parse_groups(text: str) -> list[CpuSet]:
    groups = text.strip("| ").split("|")
    if len(groups) > 4096:
        raise ValueError("write one group for each rank")
    return [parsers.id_list(parsers.clean(group)) for group in groups]
