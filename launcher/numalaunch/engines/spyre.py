"""IBM Spyre, a vLLM plugin: it takes one CPU count and divides it among its workers."""

from ..command.installation import Installation
from ..command.program import Program
from ..model.machine import Machine
from ..model.options import Options, variable
from ..model.parsers import clean
from ..model.plan import MemoryUse, Placement, Translation, Workload
from .vllm import Vllm
from .vllm_flags import layout_of

# The plugin was renamed at 2.0, and its variable with it.
_PLUGINS = ("vllm_spyre", "sendnn_inference")
_COUNTS = ("SENDNN_INFERENCE_NUM_CPUS", "VLLM_SPYRE_NUM_CPUS")


class Spyre(Vllm):
    name = "spyre"
    reserve = 0
    span = "all"
    process_title = ""  # vLLM's titles do not show the plugin

    @classmethod
    def is_enabled(cls, program: Program, installation: Installation) -> bool:
        enabled = program.env.get("VLLM_PLUGINS", "spyre")
        return any(map(installation.release, _PLUGINS)) and ("spyre" in enabled or "sendnn" in enabled)

    def set_to_cpu(self) -> bool:
        return True  # a GPU beside the Spyre cards is not this server's

    def workload(self, options: Options, accelerated: bool) -> Workload:
        if not options.ranks and self.count_is_hidden():
            return self.left_alone(options)
        counts = [variable(self.env, name) for name in _COUNTS]
        own = [given for given in counts if given and clean(given.text) != "0"]
        implied = {"num-cpus": own[0]} if own else {}
        return Workload(layout_of(self.flags, options.ranks).ranks, implied=implied, memory=MemoryUse(interleaves=True))

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        # The plugin divides by the workers of one engine, and every data-parallel engine reads the same count.
        count = min(rank.threads for rank in placement.ranks) * layout_of(self.flags, options.ranks).world
        return Translation(dict.fromkeys(_COUNTS, str(count)))
