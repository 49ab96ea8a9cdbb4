"""whisper.cpp: four threads whatever its CPUs, unless -t gives another count."""

from ..command.reading import Command
from ..model.machine import Machine
from ..model.notes import info
from ..model.options import Options
from ..model.parsers import natural
from ..model.plan import Placement, Translation
from ..model.workload import Binding, MemoryUse, Threads, Workload
from .base import Engine
from .serving import Serving
from .thread_notes import NO_KNOB, cpus_of_a_rank, too_many_threads

_DEFAULT_THREADS = 4
_MOST_THREADS = 16  # a cautious bound: its models are small, and every step waits for all threads


class WhisperCpp(Engine):
    name = "whispercpp"
    programs = ("whisper-server", "whisper-cli")
    kind = "masked"
    threads_flags = ("-t", "--threads")
    spellings = {"threads": "-t", "processors": "-p", "model": "-m", "no-gpu": "-ng", "request-path": ""}
    serving = Serving(port=8080, listens_on_loopback=True)

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self.serving = self.serving._replace(health_path=f"{self.flags.text('request-path')}/health")
        # Each part of a recording gets that many threads.
        self._parts = natural(self.flags.text("processors")) or 1

    @classmethod
    def is_enabled(cls, command: Command) -> bool:
        """Leave out the commands of these names that Python packages install, since they would refuse -t."""
        return not command.scripts.is_python

    def set_to_cpu(self) -> bool:
        return self.flags.is_on("no-gpu")

    def workload(self, options: Options, accelerated: bool) -> Workload:
        given = natural(self.flags.text("threads")) or 0
        most = _DEFAULT_THREADS if accelerated or not self._takes_a_flag() else _MOST_THREADS
        return self.plain_workload(options.ranks or 1)._replace(
            threads=Threads(preset=self._parts * (given or most), wanted=self._parts * given),
            # The command does not show whether this build has a GPU backend.
            binding=Binding(uses_all_devices=True, narrows_mask=True, may_compute_anywhere=accelerated),
            memory=MemoryUse(
                weight_bytes=0 if accelerated else self.installation.weights(self.flags.text("model")).size
            ),
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        threads = max(1, min(rank.threads for rank in placement.ranks) // self._parts)
        if given := self.flags.get("threads"):
            fitting = max(threads, cpus_of_a_rank(placement, machine, options) // self._parts)
            return Translation(notes=tuple(too_many_threads(given, fitting)))
        if self._takes_a_flag():
            return Translation(args=("-t", str(threads), *self.flags.args))
        count = threads if threads < _DEFAULT_THREADS else "with a count"
        message = f"whisper.cpp reads no thread variable, and this command cannot be edited; give it -t {count}"
        return Translation(notes=(info(NO_KNOB, message, logged=True),))

    def _takes_a_flag(self) -> bool:
        """Return whether -t can be added. The program reads its arguments from @FILE only if that is the sole one."""
        return self.can_edit_command() and not (self.flags.args and self.flags.args[0].startswith("@"))
