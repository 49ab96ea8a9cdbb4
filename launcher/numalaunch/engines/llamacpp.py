"""llama.cpp: one process that sizes its thread pool for the whole host unless it is told a count."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..command.installation import Installation
from ..command.program import Program
from ..model.cpuset import MAX_ID
from ..model.machine import Machine, nodes_of
from ..model.options import Given, Options, variable
from ..model.parsers import clean, is_true, natural
from ..model.plan import (
    Binding,
    Harm,
    MemoryUse,
    Note,
    Placement,
    Threads,
    Translation,
    Weights,
    Workload,
    info,
    warning,
)
from ..placement.room import holds_a_copy
from .base import Engine
from .flags import Flags

_THREADS = "LLAMA_ARG_THREADS"
# Newer builds have only the second.
_UNMAPPING = {"LLAMA_ARG_NO_MMAP": "1", "LLAMA_ARG_LOAD_MODE": "none"}
_SUBCOMMANDS = ("serve", "server", "cli", "completion")
_OTHER_COUNTS = {
    "threads-batch": "-tb",
    "threads-draft": "-td --spec-draft-threads",
    "threads-batch-draft": "-tbd --spec-draft-threads-batch",
}
_SPELLINGS = {
    **_OTHER_COUNTS,
    "threads": "-t",
    "model": "-m",
    "hf-repo": "-hf -hfr",
    "hf-file": "-hff",
    "device": "-dev",
    "gpu-layers": "-ngl --n-gpu-layers",
    "cpu-moe": "-cmoe",
    "n-cpu-moe": "-ncmoe",
    "direct-io": "-dio",
    "load-mode": "-lm",
    "mmap": "",
    "numa": "",
}
_GPU_BACKENDS = ("libggml-cuda", "libggml-hip", "libggml-cann", "libggml-vulkan", "libggml-sycl")
_ALL_LAYERS = 99  # what people write to mean all of them


class LlamaCpp(Engine):
    name = "llamacpp"
    programs = ("llama-server", "llama-cli", "llama-completion", "llama")
    span = "socket"
    port = 8080
    listens_on_loopback = True
    port_variable = "LLAMA_ARG_PORT"
    host_variable = "LLAMA_ARG_HOST"
    key_variables = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY")
    keeps_connections = False  # it closes one after a stream, unannounced
    cache_folders = {"LLAMA_CACHE": "llama.cpp"}
    maps_weights = True
    switches = {"LLAMA_ARG_FLASH_ATTN": ("auto", "off")}

    def __init__(self, program: Program, installation: Installation) -> None:
        super().__init__(program, installation)
        self.flags = Flags(program.words[1:] if self.recognises(program) else (), _SPELLINGS, prefixes=False)

    @classmethod
    def recognises(cls, program: Program) -> bool:
        if program.name == "llama":  # Llama Stack's command has that name too
            return "".join(program.words[1:2]) in _SUBCOMMANDS
        return program.name in cls.programs

    def set_to_cpu(self) -> bool:
        if self._text("device") == "none" or self._gpu_layers() == 0:
            return True
        backends = [name for name in self.installation.libraries() if name.startswith("libggml")]
        return bool(backends) and not any(name.startswith(_GPU_BACKENDS) for name in backends)

    def workload(self, options: Options, accelerated: bool) -> Workload:
        weights, numa = self._weights(), self._text("numa")
        spreads = numa == "distribute" or (accelerated and numa != "isolate" and self._offloads_to_cpu())
        fixed = max(natural(self.flags.text(name)) or 0 for name in ("threads", *_OTHER_COUNTS))
        may_be_copied = bool(weights.files) and not accelerated and not spreads and not self._chooses_how_to_load()
        return replace(
            self.plain_workload(options.ranks or 1),
            # `isolate` moves every thread to the node that the process starts on.
            span="node" if numa == "isolate" else self.span,
            threads=Threads(
                wanted=MAX_ID if spreads else 0 if numa == "isolate" else fixed,
                preset=natural(self.flags.text("threads")) or self.preset(_THREADS),
                two_above=1.25,
            ),
            binding=Binding(uses_all_devices=True),
            memory=MemoryUse(
                follows_threads=spreads,
                interleaves=True,
                weight_bytes=0 if accelerated else weights.size,
                mapped_files=weights.files if may_be_copied else (),
                unmapping=_UNMAPPING if may_be_copied else {},
            ),
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        threads = min(rank.threads for rank in placement.ranks)
        env = {_THREADS: str(threads)}
        escapes = list(self._escapes(placement, machine))
        notes = [*self._too_many_threads(threads, placement, machine, options), *escapes]
        if placement.pinned and threads > 1 and placement.affinity <= machine.isolated:
            # A build with OpenMP follows these. Any other is no worse off.
            env |= {"OMP_PLACES": ",".join(f"{{{cpu}}}" for cpu in placement.ranks[0].cpus), "OMP_PROC_BIND": "close"}
        if workload.memory.mapped_files and _needs_own_copy(placement, machine, workload):
            env |= _UNMAPPING
            message = "the weights are read, not mapped, since replicas on different nodes would share one copy"
            notes.append(info("own-weights", message, logged=True))
        return Translation(env, "none" if escapes else "mask", notes=tuple(notes))

    def _too_many_threads(
        self, threads: int, placement: Placement, machine: Machine, options: Options
    ) -> Iterator[Note]:
        # Prompts gain from SMT siblings, so their count may be as high as the CPUs.
        most = len(placement.affinity) // len(placement.ranks)
        if not placement.pinned:
            most = min(most, int((options.num_cpus or machine.quota or most) // len(placement.shares)))
        for name in ("threads", *_OTHER_COUNTS):
            fitting = threads if name == "threads" else max(threads, most)
            if (given := self.flags.get(name)) and not 0 < (natural(given.text) or 0) <= fitting:
                yield warning(
                    "too-many-threads",
                    f"{given} overrides the {fitting} threads that fit; remove it, or write {given.source} {fitting}",
                )

    def _escapes(self, placement: Placement, machine: Machine) -> Iterator[Note]:
        """These two modes set each thread's mask to a whole node, whatever it inherited."""
        numa = self._text("numa")
        if numa in ("distribute", "isolate") and len(machine.nodes) > 1:
            homes = nodes_of(core for core in placement.cores if not placement.affinity.isdisjoint(core.cpus))
            beyond = machine.reachable(homes if numa == "isolate" else machine.nodes) - machine.isolated
            if beyond := beyond - placement.affinity:
                yield warning(
                    "binding-bypassed",
                    f"{self._setting('numa')} also puts threads on CPUs {beyond.brief()}, outside the plan; "
                    "write numactl in its place, which keeps the mask",
                    Harm.RANKS_NOT_APART,
                )

    def _offloads_to_cpu(self) -> bool:
        """Whether a part of the model computes on the CPU beside a GPU. The number of its layers is not known."""
        overrides = (*self.flags.args, self.env.get("LLAMA_ARG_OVERRIDE_TENSOR", ""))
        return (
            any("=CPU" in word for word in overrides)
            or self._is_on("cpu-moe")
            or bool(natural(self._text("n-cpu-moe")))
            or 0 < (self._gpu_layers() or 0) < _ALL_LAYERS
        )

    def _chooses_how_to_load(self) -> bool:
        chosen = any(map(self._setting, ("mmap", "load-mode"))) or any(name in self.env for name in _UNMAPPING)
        return chosen or self._is_on("direct-io", "DIO")

    def _gpu_layers(self) -> int | None:
        return natural(self._text("gpu-layers", "N_GPU_LAYERS"))

    def _weights(self) -> Weights:
        if model := self._text("model"):
            return self.installation.weights(model)
        repository, _, quantisation = self._text("hf-repo").partition(":")
        chosen = self._text("hf-file") or quantisation
        return self.installation.weights(repository, chosen, self.env.get("LLAMA_CACHE", ""))

    def _setting(self, flag: str, name: str = "") -> Given | None:
        """A flag, or else its variable, which is named after it unless `name` is given."""
        return self.flags.get(flag) or variable(self.env, f"LLAMA_ARG_{name or flag.upper().replace('-', '_')}")

    def _text(self, flag: str, name: str = "") -> str:
        given = self._setting(flag, name)
        return clean(given.text) if given else ""

    def _is_on(self, flag: str, name: str = "") -> bool:
        text = self._text(flag, name)
        return self.flags.is_on(flag) or is_true(text) or text == "enabled"


def _needs_own_copy(placement: Placement, machine: Machine, workload: Workload) -> bool:
    """Replicas that start together would fill the page cache from several nodes at once."""
    if len({share.nodes for share in placement.shares}) == 1:
        return False
    return holds_a_copy(placement, machine, workload)


ENGINE = LlamaCpp
