"""IBM Spyre, a vLLM plugin: it takes one CPU count and divides it among its workers."""

from ..command.reading import Command
from ..model.machine import Machine
from ..model.options import Options, variable
from ..model.parsers import clean, natural
from ..model.plan import Placement, Translation
from ..model.workload import MemoryUse, Threads, Workload
from .vllm import Vllm
from .vllm_flags import layout_of

# The plugin was renamed at 2.0. Its variables begin with its name.
_PLUGINS = ("sendnn_inference", "vllm_spyre")
_WORKER_COUNTS = ("MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "DT_PARALLEL_THREADS")


class Spyre(Vllm):
    name = "spyre"
    kind = "counted"
    reserve = 0
    span = "all"
    process_title = ""  # vLLM's titles do not show the plugin

    @classmethod
    def is_enabled(cls, command: Command) -> bool:
        enabled = command.program.env.get("VLLM_PLUGINS", "spyre")
        return any(map(command.installation.release, _PLUGINS)) and ("spyre" in enabled or "sendnn" in enabled)

    def set_to_cpu(self) -> bool:
        return True  # a GPU beside the Spyre cards is not this server's

    def workload(self, options: Options, accelerated: bool) -> Workload:
        if not options.ranks and self.count_is_hidden():
            return self.left_alone(options)
        # The installed plugin's variable comes first, but the user's count is also taken under the other name.
        names = (*self._variables("NUM_CPUS"), *_named(_PLUGINS, "NUM_CPUS"))
        counts = [variable(self.env, name) for name in names]
        own = [given for given in counts if given and clean(given.text) != "0"]
        preset = 0
        if not self._sets_its_threads():
            preset = self.preset("MKL_NUM_THREADS") or self.preset("OMP_NUM_THREADS")
        return self.plain_workload(layout_of(self.flags, options.ranks).ranks)._replace(
            implied={"num-cpus": own[0]} if own else {},
            threads=Threads(preset=preset),
            memory=MemoryUse(interleaves=True),
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        threads = min(rank.threads for rank in placement.ranks)
        env = {} if self._sets_its_threads() else self.counts(_WORKER_COUNTS, threads)
        # The plugin divides by the workers of one engine, and every data-parallel engine reads the same count.
        count = threads * layout_of(self.flags, options.ranks).world
        return Translation(env | dict.fromkeys(self._variables("NUM_CPUS"), str(count)))

    def _sets_its_threads(self) -> bool:
        """Return whether the plugin sets its workers' thread counts, as it does unless told not to."""
        return all(natural(clean(self.env.get(name, "1"))) != 0 for name in self._variables("UPDATE_THREAD_CONFIG"))

    def _variables(self, suffix: str) -> list[str]:
        """Return a variable's name under the installed plugin, or under both if none was found."""
        return _named(tuple(filter(self.installation.release, _PLUGINS)) or _PLUGINS, suffix)


def _named(plugins: tuple[str, ...], suffix: str) -> list[str]:
    return [f"{plugin.upper()}_{suffix}" for plugin in plugins]
