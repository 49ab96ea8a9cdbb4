"""IBM Spyre, a vLLM plugin: it takes one CPU count and divides it among its workers."""

from __future__ import annotations

from ..host import Unreadable
from ..options import variable
from ..parsers import clean
from ..plan import Translation, Workload
from .base import Engine
from .vllm_flags import has_rank_flag, layout_of, read_flags

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..machine import Machine
    from ..options import Options
    from ..plan import Placement

# The plugin was renamed at 2.0, and its variable with it.
_COUNTS = ("SENDNN_INFERENCE_NUM_CPUS", "VLLM_SPYRE_NUM_CPUS")


class Spyre(Engine):
    name = "spyre"

    def set_to_cpu(self) -> bool:
        return True  # a GPU beside the Spyre cards is not this server's

    def workload(self, options: Options, accelerated: bool) -> Workload:
        ranks = options.ranks
        if not ranks:
            try:
                flags = read_flags(self.target, self.host)
            except Unreadable as path:
                return self.left_alone(f"{path} cannot be read yet")
            if self.hides_ranks(has_rank_flag(flags)):
                return self.left_alone()
            ranks = layout_of(flags).ranks
        own = (given for name in _COUNTS if (given := variable(self.env, name)) and clean(given.text) != "0")
        return Workload(ranks, implied={"num-cpus": given} if (given := next(own, None)) else {}, interleaves=True)

    def translate(self, placement: Placement, machine: Machine, workload: Workload) -> Translation:
        # The plugin divides by the workers of one engine, and every data-parallel engine reads the same count.
        layout = layout_of(read_flags(self.target, self.host, config=False))
        workers = layout.world if layout.ranks == workload.ranks else workload.ranks
        return Translation(dict.fromkeys(_COUNTS, str(min(rank.threads for rank in placement.ranks) * workers)))
