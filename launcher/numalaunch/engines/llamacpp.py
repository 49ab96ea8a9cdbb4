"""llama.cpp: one process that sizes its thread pool for the whole host unless it is told a count."""

from __future__ import annotations

from ..model.parsers import clean, natural
from ..model.plan import Translation, Workload, warning
from .base import Engine
from .flags import Flags

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..command.installation import Installation
    from ..command.program import Program
    from ..model.machine import Machine
    from ..model.options import Options
    from ..model.plan import Placement

_THREADS = "LLAMA_ARG_THREADS"
_SPELLINGS = {"threads": "-t", "model": "-m", "device": "-dev", "gpu-layers": "-ngl --n-gpu-layers"}
_GPU_BACKENDS = ("libggml-cuda", "libggml-hip", "libggml-cann", "libggml-vulkan", "libggml-sycl")


class LlamaCpp(Engine):
    name = "llamacpp"
    programs = ("llama-server", "llama-cli", "llama-completion")
    span = "socket"
    port = 8080
    listens_on_loopback = True
    port_variable = "LLAMA_ARG_PORT"
    host_variable = "LLAMA_ARG_HOST"
    key_variables = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY")
    keeps_connections = False  # it closes one after a stream, unannounced
    cache_folders = {"LLAMA_CACHE": "llama.cpp"}

    def __init__(self, program: Program, installation: Installation) -> None:
        super().__init__(program, installation)
        self.flags = Flags(program.words[1:] if self.recognises(program) else (), _SPELLINGS, prefixes=False)

    def set_to_cpu(self) -> bool:
        if self._setting("device", "DEVICE") == "none" or self._setting("gpu-layers", "N_GPU_LAYERS") == "0":
            return True
        backends = [name for name in self.installation.libraries() if name.startswith("libggml")]
        return bool(backends) and not any(name.startswith(_GPU_BACKENDS) for name in backends)

    def workload(self, options: Options, accelerated: bool) -> Workload:
        model = self._setting("model", "MODEL")
        return self.plain_workload(options.ranks or 1).replace(
            preset_threads=natural(self.flags.text("threads")) or self.preset(_THREADS),
            two_threads_above=1.25,
            uses_all_devices=True,
            interleaves=True,
            weight_bytes=self.installation.weight_bytes(model) if model and not accelerated else 0,
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        threads = min(rank.threads for rank in placement.ranks)
        translation = Translation({_THREADS: str(threads)})
        given = self.flags.get("threads")
        if given is None or natural(given.text) == threads:
            return translation
        message = f"{given} overrides the {threads} threads that fit; remove it, or write {given.source} {threads}"
        return translation.replace(notes=(warning("too-many-threads", message),))

    def _setting(self, flag: str, name: str) -> str:
        return self.flags.text(flag) or clean(self.env.get(f"LLAMA_ARG_{name}", ""))


ENGINE = LlamaCpp
