"""llama-cpp-python's server: it sizes its threads for the host, and takes each setting as a flag or a variable."""

from ..model.cpuset import MAX_ID
from ..model.machine import Machine
from ..model.notes import Harm, warning
from ..model.options import Options
from ..model.parsers import natural
from ..model.plan import Placement, Plan, Rank, Translation
from ..model.workload import Binding, MemoryUse, Threads, Workload
from .base import Engine
from .llamacpp import ALL_LAYERS, TWO_THREADS_ABOVE
from .serving import Serving
from .thread_notes import cpus_of_a_rank, too_many_threads

_COUNTS = ("n-threads", "n-threads-batch")
_SPELLINGS = dict.fromkeys((*_COUNTS, "n-gpu-layers", "model", "numa", "offload-kqv", "config-file"), "")
_FALSE = ("", "0", "off", "f", "false", "n", "no")


class LlamaCppPython(Engine):
    name = "llamacpp_python"
    programs = ("llama_cpp.server",)
    kind = "masked"
    threads_variable = "N_THREADS"
    threads_flags = ("--n_threads",)
    serving = Serving(
        listens_on_loopback=True,
        port_variable="PORT",
        host_variable="HOST",
        key_variables=("API_KEY",),
        # It has no health route, and /v1/models wants the key. It listens only once its model is loaded.
        health_path="/docs",
    )
    spellings = _SPELLINGS
    takes_prefixes = True

    def set_to_cpu(self) -> bool:
        return not self._hides_settings() and self.setting_text("n-gpu-layers") in ("", "0")

    def workload(self, options: Options, accelerated: bool) -> Workload:
        spreads = self._spreads_threads()
        fixed = max(natural(self.flags.text(name)) or 0 for name in _COUNTS)
        wants_all = spreads or (self._hides_settings() and not accelerated)
        return self.plain_workload(options.ranks or 1)._replace(
            threads=Threads(
                preset=natural(self.setting_text("n-threads")) or 0,
                wanted=MAX_ID if wants_all else fixed,
                two_above=TWO_THREADS_ABOVE,
            ),
            binding=Binding(
                uses_all_devices=True,
                narrows_mask=True,
                may_compute_anywhere=accelerated and not self._computes_only_on_gpus(),
            ),
            memory=MemoryUse(
                follows_threads=spreads,
                interleaves=True,
                weight_bytes=0 if accelerated else self.installation.weights(self.setting_text("model")).size,
            ),
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        threads = min(rank.threads for rank in placement.ranks)
        fitting = max(threads, cpus_of_a_rank(placement, machine, options))
        # A low count that the user set for generating says nothing of prompts.
        has_own_count = threads == workload.threads.preset or self.preset("N_THREADS_BATCH")
        env = {"N_THREADS": str(threads), **self.counts(["N_THREADS_BATCH"], fitting if has_own_count else threads)}
        notes = [note for name in _COUNTS for note in too_many_threads(self.flags.get(name), fitting)]
        leaves_mask = len(machine.nodes) > 1 and not machine.reachable(machine.nodes) <= placement.affinity
        if not (self._spreads_threads() and leaves_mask):
            return Translation(env, notes=tuple(notes))
        message = f"{self.setting('numa')} puts threads on every node, outside the plan; remove it"
        return Translation(env, "none", notes=(*notes, warning("binding-bypassed", message, Harm.RANKS_NOT_APART)))

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        overridden = self._hides_settings() or self.flags.text("n-threads") not in ("", str(rank.threads))
        return "" if overridden else super().describe_threads(plan, rank, workload)

    def _computes_only_on_gpus(self) -> bool:
        """Return whether the settings surely put every layer and the attention on the GPU."""
        layers = self.setting_text("n-gpu-layers")
        has_all_layers = layers == "-1" or (natural(layers) or 0) >= ALL_LAYERS
        offloads_attention = (self.setting_text("offload-kqv") or "true").lower() not in _FALSE
        return has_all_layers and offloads_attention and not self._hides_settings()

    def _hides_settings(self) -> bool:
        """Return whether a script or a config file has the settings.

        Such a file replaces the flags and beats the variables.
        """
        return bool(self.setting_text("config-file")) or not self.recognises(self.program)

    def _spreads_threads(self) -> bool:
        return self.setting_text("numa").lower() not in _FALSE
