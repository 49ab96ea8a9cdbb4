"""Ollama: from 0.30 it runs each model in a llama-server, which inherits its environment."""

from ..command.program import Program
from ..model.cpuset import MAX_ID
from ..model.machine import Machine
from ..model.notes import warning
from ..model.options import Options
from ..model.plan import Placement, Plan, Rank, Translation
from ..model.workload import Binding, Threads, Workload
from .base import Engine
from .llamacpp import TWO_THREADS_ABOVE
from .serving import Serving
from .thread_notes import NO_KNOB, cpus_of_a_rank

_THREADS = "LLAMA_ARG_THREADS"


class Ollama(Engine):
    """`ollama serve`, which spans all nodes, since the models that it will load are not known, nor their sizes."""

    name = "ollama"
    programs = ("ollama",)
    threads_variable = _THREADS
    serving = Serving(
        port=11434,
        listens_on_loopback=True,
        wants_local_host=True,
        port_flags=(),
        host_flags=(),
        port_variable="OLLAMA_HOST",
        host_variable="OLLAMA_HOST",
        health_path="/api/version",
        cache_folders={"OLLAMA_MODELS": "ollama"},
    )

    @classmethod
    def recognises(cls, program: Program) -> bool:
        """Take only the subcommands that serve; the others are clients."""
        return program.name in cls.programs and program.words[1:2] in (("serve",), ("start",))

    def workload(self, options: Options, accelerated: bool) -> Workload:
        # With no count to give it, a narrower mask would only crowd its threads.
        takes_a_count = not self._lacks_llama_server()
        return self.plain_workload(options.ranks or 1)._replace(
            threads=Threads(
                preset=self.preset(_THREADS), two_above=TWO_THREADS_ABOVE, wanted=0 if takes_a_count else MAX_ID
            ),
            # Layers that do not fit the GPU run on the CPU.
            binding=Binding(uses_all_devices=True, narrows_mask=takes_a_count, may_compute_anywhere=accelerated),
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        threads = min(rank.threads for rank in placement.ranks)
        translation = Translation({_THREADS: str(threads)})
        cores = sum(not placement.affinity.isdisjoint(core.cpus) for core in placement.cores)
        siblings = max(len(core.cpus) for core in machine.cores)
        host_cores = max(machine.host_cpu_count, len(machine.all_cpus)) // siblings
        has_the_whole_host = min(cores, cpus_of_a_rank(placement, machine, options)) >= host_cores
        if has_the_whole_host or not self._lacks_llama_server():
            return translation
        message = (
            "no llama-server is installed with this Ollama, and before 0.30 it starts a thread for each core of the "
            "host, which on fewer can be a hundred times slower; "
            f"upgrade it, or write PARAMETER num_thread {threads} in each Modelfile"
        )
        return translation.noted(warning(NO_KNOB, message))

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        return "" if self._lacks_llama_server() else super().describe_threads(plan, rank, workload)

    def _lacks_llama_server(self) -> bool:
        """Return whether its files show a release before 0.30.

        Asking for the version would start it, and reach for a running server.
        """
        files = self.installation.libraries("ollama") if self.recognises(self.program) else []
        return bool(files) and "llama-server" not in files
