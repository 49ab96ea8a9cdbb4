"""llama.cpp: one process that sizes its thread pool for the whole host unless it is told a count."""

from collections.abc import Iterator

from ..command.gguf import read_cache_shape
from ..command.program import Program
from ..model.cpuset import MAX_ID
from ..model.machine import Machine
from ..model.notes import Harm, Note, info, warning
from ..model.options import Options
from ..model.parsers import is_true, natural
from ..model.patterns import lazy_pattern
from ..model.plan import Placement, Translation
from ..model.workload import Binding, MemoryUse, Threads, Weights, Workload
from ..placement.allowance import holds_a_copy
from .base import Engine
from .serving import Serving
from .thread_notes import cpus_of_a_rank, too_many_threads

_THREADS = "LLAMA_ARG_THREADS"
# Under a quota between this and 2, two throttled threads were measured to beat one.
TWO_THREADS_ABOVE = 1.25
# These make it read the weights into its own memory instead of mapping them. Newer builds have only the second.
_UNMAPPING = {"LLAMA_ARG_NO_MMAP": "1", "LLAMA_ARG_LOAD_MODE": "none"}
_SUBCOMMANDS = ("serve", "server", "cli", "completion")
_OTHER_COUNTS = {
    "threads-batch": "-tb",
    "threads-draft": "-td --spec-draft-threads",
    "threads-batch-draft": "-tbd --spec-draft-threads-batch",
}
_MODEL_SOURCES = {"model": "-m", "hf-repo": "-hf -hfr", "model-url": "-mu", "docker-repo": "-dr"}
_ROUTER_FLAGS = {"models-dir": "", "models-preset": ""}
# Each of these loads further weights, whose size and cache are not counted.
_OTHER_MODELS = {"mmproj": "-mm", "mmproj-url": "-mmu", "lora": "--lora-scaled", "model-vocoder": "-mv"}
_DEFAULT_PROMPT_CACHE_MIB = 8192
_SPELLINGS = {
    **_OTHER_COUNTS,
    **_MODEL_SOURCES,
    **_ROUTER_FLAGS,
    "threads": "-t",
    "hf-file": "-hff",
    "device": "-dev",
    "gpu-layers": "-ngl --n-gpu-layers",
    "cpu-moe": "-cmoe",
    "n-cpu-moe": "-ncmoe",
    "spec-draft-model": "-md --model-draft",
    "spec-draft-hf-repo": "-hfd -hfrd --spec-draft-hf --hf-repo-draft",
    "spec-draft-ngl": "-ngld --gpu-layers-draft --n-gpu-layers-draft",
    "spec-draft-cpu-moe": "-cmoed --cpu-moe-draft",
    "spec-draft-n-cpu-moe": "-ncmoed --spec-draft-ncmoe --n-cpu-moe-draft",
    "no-kv-offload": "-nkvo",
    "no-mmproj-offload": "",
    "direct-io": "-dio",
    "load-mode": "-lm",
    "mmap": "",
    "numa": "",
    "ctx-size": "-c",
    "parallel": "-np",
    "cache-ram": "-cram",
    **_OTHER_MODELS,
}
_GPU_BACKENDS = ("libggml-cuda", "libggml-hip", "libggml-cann", "libggml-vulkan", "libggml-sycl")
ALL_LAYERS = 99  # what people write to mean all of them
_MODEL_PRESET = lazy_pattern(r"--(?!spec-).+-(default|spec)")  # such as --gpt-oss-20b-default
THREADS_FLAG = lazy_pattern(r"""(?<!\[)[\s"'](-t|--threads)[\s"'=]""")  # but not the shell's [ -t 1 ]


class LlamaCpp(Engine):
    name = "llamacpp"
    programs = ("llama-server", "llama-cli", "llama-completion", "llama")
    kind = "masked"
    span = "socket"
    threads_variable = _THREADS
    threads_flags = ("-t", "--threads")
    serving = Serving(
        port=8080,
        listens_on_loopback=True,
        port_variable="LLAMA_ARG_PORT",
        host_variable="LLAMA_ARG_HOST",
        key_variables=("LLAMA_API_KEY", "LLAMA_ARG_API_KEY"),
        keeps_connections=False,  # it closes one after a stream, unannounced
        cache_folders={"LLAMA_CACHE": "llama.cpp"},
        maps_weights=True,
    )
    switches = {"LLAMA_ARG_FLASH_ATTN": ("auto", "off")}
    spellings = _SPELLINGS
    variable_prefix = "LLAMA_ARG_"

    @classmethod
    def recognises(cls, program: Program) -> bool:
        if program.name == "llama":  # Llama Stack's command has that name too
            return len(program.words) > 1 and program.words[1] in _SUBCOMMANDS
        return program.name in cls.programs

    def set_to_cpu(self) -> bool:
        offloads_no_layer = natural(self.setting_text("gpu-layers", "N_GPU_LAYERS")) == 0
        if self.setting_text("device") == "none" or offloads_no_layer:
            return True
        backends = [name for name in self.installation.libraries() if name.startswith("libggml")]
        has_gpu_backend = any(name.startswith(_GPU_BACKENDS) for name in backends)
        return bool(backends) and not has_gpu_backend

    def workload(self, options: Options, accelerated: bool) -> Workload:
        may_compute_anywhere = self._is_router() or (accelerated and not self._computes_only_on_gpus())
        binding = Binding(
            uses_all_devices=True,
            narrows_mask=True,
            may_compute_anywhere=may_compute_anywhere and not self._isolates(),
        )
        threads = Threads(
            wanted=self._wanted_threads(),
            preset=natural(self.flags.text("threads")) or self.preset(_THREADS),
            two_above=TWO_THREADS_ABOVE,
        )
        return self.plain_workload(options.ranks or 1)._replace(
            span="node" if self._isolates() else self.span,
            threads=threads,
            binding=binding,
            memory=self._memory_use(options, accelerated),
        )

    def _wanted_threads(self) -> int:
        """Return how many cores the command's own flags call for, or 0 if they leave that open."""
        if self._spreads_threads():
            return MAX_ID
        if self._isolates():
            return 0
        return max(natural(self.flags.text(name)) or 0 for name in ("threads", *_OTHER_COUNTS))

    def _memory_use(self, options: Options, accelerated: bool) -> MemoryUse:
        """Say how the server takes memory, and on CPU how much, and whether it may be given a copy of the weights."""
        weights = self._weights()
        # A router's models need not fit the nodes of a replica's share.
        follows_threads = self._spreads_threads() or (self._is_router() and options.pin != "node")
        memory = MemoryUse(follows_threads=follows_threads, interleaves=True)
        if accelerated:
            return memory
        memory = memory._replace(weight_bytes=weights.size, most_bytes=self._most_bytes(weights))
        may_be_copied = bool(weights.files) and not self._spreads_threads() and not self._chooses_how_to_load()
        if may_be_copied:
            return memory._replace(mapped_files=weights.files, unmapping=_UNMAPPING)
        return memory

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        threads = min(rank.threads for rank in placement.ranks)
        env = {} if self._has_other_count(threads) else {_THREADS: str(threads)}
        escapes = list(self._escapes(placement, machine))
        notes = [*self._too_many_threads(threads, placement, machine, options), *escapes]
        is_all_isolated = placement.affinity <= machine.isolated
        if placement.pinned and threads > 1 and is_all_isolated:
            # The kernel does not spread threads over isolated CPUs. A build with OpenMP follows these places, and
            # any other is no worse off.
            env["OMP_PLACES"] = ",".join(f"{{{cpu}}}" for cpu in placement.ranks[0].cpus)
            env["OMP_PROC_BIND"] = "close"
        # Replicas that start together would fill the page cache from several nodes at once.
        on_different_nodes = len({share.nodes for share in placement.shares}) > 1
        if workload.memory.mapped_files and on_different_nodes and holds_a_copy(placement, machine, workload):
            env |= _UNMAPPING
            message = "the weights are read, not mapped, since replicas on different nodes would share one copy"
            notes.append(info("own-weights", message, logged=True))
        return Translation(env, "none" if escapes else "mask", notes=tuple(notes))

    def _too_many_threads(
        self, threads: int, placement: Placement, machine: Machine, options: Options
    ) -> Iterator[Note]:
        # Prompts gain from SMT siblings, so their count may be as high as the CPUs.
        most = cpus_of_a_rank(placement, machine, options)
        yield from too_many_threads(self.flags.get("threads"), threads)
        for name in _OTHER_COUNTS:
            yield from too_many_threads(self.flags.get(name), max(threads, most))

    def _has_other_count(self, threads: int) -> bool:
        """Return whether a -t may differ from the plan.

        The variable is then left unset, since the fork ik_llama.cpp would let it override the flag.
        """
        if not self.recognises(self.program):
            return bool(THREADS_FLAG.search(self.scripts.text))
        return bool(self.flags.get("threads")) and natural(self.flags.text("threads")) != threads

    def _spreads_threads(self) -> bool:
        """Return whether --numa may put threads on every node. `distribute` does, and forks have modes of their own."""
        return bool(self.setting("numa")) and self.setting_text("numa") not in ("isolate", "numactl")

    def _isolates(self) -> bool:
        """Return whether `--numa isolate` moves every thread to the node that the process starts on."""
        return self.setting_text("numa") == "isolate"

    def _escapes(self, placement: Placement, machine: Machine) -> Iterator[Note]:
        """Warn of a --numa mode that leaves the plan, by setting each thread's mask to a whole node."""
        sets_masks = self._isolates() or self._spreads_threads()
        if not sets_masks or len(machine.nodes) <= 1:
            return
        nodes = placement.nodes_of_cpus(placement.affinity) if self._isolates() else machine.nodes
        if beyond := machine.reachable(nodes) - machine.isolated - placement.affinity:
            message = (
                f"{self.setting('numa')} also puts threads on CPUs {beyond.brief()}, outside the plan; "
                "write numactl in its place, which keeps the mask"
            )
            yield warning("binding-bypassed", message, Harm.RANKS_NOT_APART)

    def _is_router(self) -> bool:
        """Return whether the server loads models on demand, as it does when the command names none.

        It then runs several, of unknown size.
        """
        if any(map(self.setting, _ROUTER_FLAGS)):
            return True
        serves = self.program.name == "llama-server" or self.flags.args[:1] in (("serve",), ("server",))
        has_model = any(map(self.setting, _MODEL_SOURCES)) or any(map(_MODEL_PRESET.fullmatch, self.flags.args))
        return serves and self.recognises(self.program) and not has_model

    def _computes_only_on_gpus(self) -> bool:
        """Return whether the command surely leaves the CPU nothing to compute.

        By default the CPU gets the layers that do not fit the GPUs.
        """
        layers = [self.setting_text("gpu-layers", "N_GPU_LAYERS")]
        if self.setting("spec-draft-model") or self.setting("spec-draft-hf-repo"):
            layers.append(self.setting_text("spec-draft-ngl", "N_GPU_LAYERS_DRAFT"))
        has_all_layers = all(text == "all" or (natural(text) or 0) >= ALL_LAYERS for text in layers)
        return self.recognises(self.program) and has_all_layers and not self._keeps_a_part_on_cpu()

    def _keeps_a_part_on_cpu(self) -> bool:
        """Return whether a setting keeps some tensors, experts, the KV cache or the projector on the CPU."""
        overrides = (*self.flags.args, self.env.get("LLAMA_ARG_OVERRIDE_TENSOR", ""))
        keeps_tensors = any("=CPU" in word for word in overrides)
        keeps_all_experts = any(map(self._is_on, ("cpu-moe", "spec-draft-cpu-moe")))
        expert_layers = map(self.setting_text, ("n-cpu-moe", "spec-draft-n-cpu-moe"))
        keeps_some_experts = any(text not in ("", "0") for text in expert_layers)
        stops_offloading = any(map(self._is_switched_off, ("kv-offload", "mmproj-offload")))
        return keeps_tensors or keeps_all_experts or keeps_some_experts or stops_offloading

    def _is_switched_off(self, flag: str) -> bool:
        """Return whether a switch that is on by default is negated, or is set to something other than on."""
        return self._is_on(f"no-{flag}") or (bool(self.setting(flag)) and not self._is_on(flag))

    def _chooses_how_to_load(self) -> bool:
        """Return whether the user has said if the weights are mapped or read."""
        chosen = any(map(self.setting, ("mmap", "load-mode"))) or any(name in self.env for name in _UNMAPPING)
        return chosen or self._is_on("direct-io", "DIO")

    def _weights(self) -> Weights:
        if model := self.setting_text("model"):
            return self.installation.weights(model)
        repository, _, quantisation = self.setting_text("hf-repo").partition(":")
        chosen = self.setting_text("hf-file") or quantisation
        return self.installation.weights(repository, chosen, self.env.get("LLAMA_CACHE", ""))

    def _most_bytes(self, weights: Weights) -> int:
        """Return the most that the weights, the KV cache and the cache of prompts can take, or 0 if that is unknown."""
        loads_more = any(map(self.setting, (*_OTHER_MODELS, "spec-draft-model", "spec-draft-hf-repo", "hf-repo")))
        if loads_more or not weights.files or not self.recognises(self.program):
            return 0
        shape = read_cache_shape(weights.files[0])
        prompt_cache_mib = natural(self.setting_text("cache-ram") or str(_DEFAULT_PROMPT_CACHE_MIB))
        if shape is None or prompt_cache_mib is None:  # -1 lifts the limit
            return 0
        slots = natural(self.setting_text("parallel", "N_PARALLEL")) or 1
        tokens = natural(self.setting_text("ctx-size")) or shape.trained_tokens * slots
        return weights.size + tokens * shape.bytes_per_token + (prompt_cache_mib << 20)

    def _is_on(self, flag: str, name: str = "") -> bool:
        text = self.setting_text(flag, name)
        return self.flags.is_on(flag) or is_true(text) or text == "enabled"
