"""IBM Spyre, a vLLM plugin: it takes one CPU count and divides it among its workers."""

from __future__ import annotations

from ..command.installation import Unreadable
from ..model.options import variable
from ..model.parsers import clean
from ..model.plan import Translation, Workload
from .base import Engine
from .vllm_flags import has_rank_flag, layout_of, read_flags

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..model.machine import Machine
    from ..model.options import Options
    from ..model.plan import Placement

# The plugin was renamed at 2.0, and its variable with it.
_COUNTS = ("SENDNN_INFERENCE_NUM_CPUS", "VLLM_SPYRE_NUM_CPUS")


class Spyre(Engine):
    name = "spyre"

    def set_to_cpu(self) -> bool:
        return True  # a GPU beside the Spyre cards is not this server's

    def workload(self, options: Options, accelerated: bool) -> Workload:
        try:
            flags = read_flags(self.target, self.host)
            hidden = self.hides_ranks(has_rank_flag(flags))
        except Unreadable:
            flags, hidden = read_flags(self.target, self.host, config=False), True
        if hidden and not options.ranks:
            return self.left_alone()
        self.layout = layout_of(flags, options.ranks)
        own = (given for name in _COUNTS if (given := variable(self.env, name)) and clean(given.text) != "0")
        implied = {"num-cpus": given} if (given := next(own, None)) else {}
        return Workload(self.layout.ranks, implied=implied, interleaves=True)

    def translate(self, placement: Placement, machine: Machine, workload: Workload) -> Translation:
        # The plugin divides by the workers of one engine, and every data-parallel engine reads the same count.
        count = min(rank.threads for rank in placement.ranks) * self.layout.world
        return Translation(dict.fromkeys(_COUNTS, str(count)))
