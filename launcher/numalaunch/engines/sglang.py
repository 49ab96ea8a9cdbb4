"""SGLang: a bind list on CPU, which it follows only with AMX or on Arm. Elsewhere a count and the mask hold it."""

from collections.abc import Iterator
from typing import NamedTuple

from ..command.program import Program
from ..model.cpuset import MAX_ID, CpuSet
from ..model.machine import Machine
from ..model.notes import Harm, Note, info, warning
from ..model.options import Options
from ..model.parsers import decimal
from ..model.phrases import gibibytes
from ..model.plan import Placement, Translation
from ..model.workload import Binding, MemoryUse, Threads, Workload
from ..placement.allowance import allowances
from .base import OPENMP_BINDING
from .binding import BindingEngine
from .serving import Serving

_SIZES = {"tp-size": "--tensor-parallel-size", "dp-size": "--data-parallel-size", "pp-size": "--pipeline-parallel-size"}
_OTHERS = ("nnodes", "node-rank", "device", "enable-dp-attention", "base-gpu-id", "gpu-id-step", "numa-node")
_FRACTION = "mem-fraction-static"
_MEMORY = (_FRACTION, "max-total-tokens", "revision", "download-dir")
# KTransformers' experts compute on the CPU, in pools that pin themselves to nodes 0, 1 and so on.
_EXPERT_POOLS = ("kt-weight-path", "kt-cpuinfer", "kt-threadpool-count", "kt-method", "kt-num-gpu-experts")
# These keep weights in host memory, which need not fit the one node that --numa-node allows.
_OFFLOADING = ("cpu-offload-gb", "offload-group-size", "enable-weights-cpu-backup")
_SPELLINGS = {
    **_SIZES,
    **dict.fromkeys((*_OTHERS, *_MEMORY, *_EXPERT_POOLS, *_OFFLOADING, "num-gpus"), ""),
    "model-path": "--model",
}
_DEFAULT_FRACTION = 0.95  # of a server with a bind list
# The part of the memory left after its weights that a rank's cache gets when the launcher sizes it.
_HEADROOM = 0.9
_COUNTS = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")
_KERNELS = ("sgl_kernel", "sgl_kernel_cpu", "sglang_kernel", "sglang_kernel_cpu")
_OWN_AFFINITY = "SGLANG_SET_CPU_AFFINITY"
_MUST_PIN = "SGLang on CPU cannot run unpinned, so it is pinned to CPUs that others may use; give it a cpuset"
_RANKS_NOT_APART = warning(
    "binding-bypassed",
    "SGLang binds its ranks only on Arm, or with Intel AMX and its CPU kernels, so here they share one mask; "
    "run servers of one rank through numalaunch --replica I/N",
    Harm.RANKS_NOT_APART,
)


class _Sizes(NamedTuple):
    """These are the tensor-, pipeline- and data-parallel sizes, and the number of hosts that they cover."""

    tp: int
    pp: int = 1
    dp: int = 1
    hosts: int = 1

    @property
    def ranks(self) -> int:
        return self.dp * max(1, self.tp * self.pp // self.hosts)


class Sglang(BindingEngine):
    name = "sglang"
    programs = ("sglang", "sglang.cli.main", "sglang.launch_server")
    script_phrases = ("import sglang", "from sglang", "sglang serve", "sglang.launch_server")
    reserve = 1
    span = "socket"
    process_title = "sglang::"
    worker_title = "sglang::scheduler"
    serving = Serving(port=30000, listens_on_loopback=True)
    bind_variable = "SGLANG_CPU_OMP_THREADS_BIND"
    spellings = _SPELLINGS
    sizes = _SIZES

    @classmethod
    def recognises(cls, program: Program) -> bool:
        serves = program.name == "sglang.launch_server" or program.words[1:2] == ("serve",)
        return program.name in cls.programs and serves

    def set_to_cpu(self) -> bool:
        if device := self.flags.text("device"):
            return device.partition(":")[0] == "cpu"
        return self.env.get("SGLANG_USE_CPU_ENGINE") == "1" or bool(self.installation.release("sglang_cpu"))

    def device_indices(self, workload: Workload, options: Options) -> list[int]:
        return self._gpu_ids(workload.ranks)

    def workload(self, options: Options, accelerated: bool) -> Workload:
        sizes = self._sizes(options, accelerated)
        if self.cannot_count_ranks(options, accelerated):
            return self.left_alone(options, self.unreadable)
        if accelerated:
            return self._gpu_workload(sizes)
        if self._needs_an_accelerator(options):
            message = "no accelerator was found, and SGLang is not set to --device cpu, so it starts unchanged"
            return Workload(ranks=0, notes=(warning("device-node-unknown", f"{message}; name one with --device"),))
        return self._cpu_workload(sizes)

    def _gpu_workload(self, sizes: _Sizes) -> Workload:
        chooses_devices = self._may_run_a_recipe() or bool(self.flags.get("num-gpus"))
        has_own_nodes = bool(self.flags.get("numa-node"))
        binding = Binding(
            may_compute_anywhere=self._has_expert_pools(),
            uses_all_devices=chooses_devices,
            keeps_mask=has_own_nodes,  # it binds a worker only to CPUs of its mask
        )
        memory = MemoryUse(follows_threads=has_own_nodes)
        return self.plain_workload(sizes.ranks)._replace(binding=binding, memory=memory)

    def _cpu_workload(self, sizes: _Sizes) -> Workload:
        positions = self._positions(sizes)
        notes: tuple[Note, ...] = ()
        if self._lists_by_tp_rank() and len(positions) < sizes.ranks:
            message = "before 0.5.19, SGLang's data- and pipeline-parallel workers share the same CPUs; upgrade it"
            notes = (warning("binding-bypassed", message, Harm.RANKS_NOT_APART),)
        weights = self.installation.weights(self._model(), self.flags.text("revision"), self.flags.text("download-dir"))
        binding = Binding(
            own_list=self.own_list(positions),
            pins_threads=True,
            # It divides the free memory by the nodes in its mask, so a narrower one would raise its budget.
            keeps_mask=True,
            must_pin=_MUST_PIN,
        )
        memory = MemoryUse(
            # On a device that was not found, a fraction would cut that device's memory.
            has_budget=self.set_to_cpu() and not self.flags.get("max-total-tokens"),
            interleaves=True,
            rebinds=True,
            weight_bytes=weights.size // (sizes.tp * sizes.pp),
        )
        return self.plain_workload(len(positions))._replace(
            implied=self.implied_pin(),
            lockstep=True,
            heads=weights.heads,
            notes=notes,
            threads=Threads(from_list=True, fills_two_cores=True),
            binding=binding,
            memory=memory,
        )

    def on_machine(self, workload: Workload, machine: Machine) -> Workload:
        """Adjust the workload to a processor on which SGLang ignores its bind list.

        There it gets a thread count and no reserve, and a sole rank gets every core, as it would by default.
        """
        if self._follows_its_list(machine) or not workload.binding.pins_threads:
            return workload
        if machine.processor == "unknown":  # it gets both the list and a count
            return workload._replace(threads=workload.threads._replace(from_list=False))
        preset = self.preset("MKL_NUM_THREADS") or self.preset("OMP_NUM_THREADS")  # torch prefers the first
        return workload._replace(
            reserve=0,
            threads=Threads(preset=preset, wanted=MAX_ID),
            binding=Binding(own_list=workload.binding.own_list),
            memory=workload.memory._replace(rebinds=False),
        )

    def _follows_its_list(self, machine: Machine) -> bool:
        if machine.processor == "amx":
            return not self._lacks_cpu_kernels()
        return machine.processor == "arm"

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        env: dict[str, str | None] = {}
        if self.is_set(_OWN_AFFINITY):  # that binding ignores the cpuset
            env[_OWN_AFFINITY] = "0"
        if workload.accelerated:
            if not self._needs_numa_nodes(placement, workload):
                return Translation(env)
            nodes = [str(min(rank.nodes)) for rank in placement.ranks]
            return Translation(env, args=(*self.flags.args, "--numa-node", *nodes))
        sizes = self._sizes(options, accelerated=False)
        positions = self._positions(sizes)
        length = sizes.tp if self._lists_by_tp_rank() else positions[-1] + 1
        env[self.bind_variable] = self.bind_list(placement, workload, positions, length)
        env.update(self.removed(OPENMP_BINDING))
        if not workload.threads.from_list:
            threads = min(rank.threads for rank in placement.ranks)
            env.update(self.counts(["OMP_NUM_THREADS", *filter(self.is_set, _COUNTS)], threads))
        if workload.binding.pins_threads:
            translation = Translation(env, "engine", notes=tuple(_memory_overrides(placement, machine)))
        elif len(placement.ranks) > 1:
            translation = Translation(env, notes=(_RANKS_NOT_APART,))
        else:
            translation = Translation(env)
        if workload.memory.has_budget:
            return self._with_budget(translation, placement, machine, workload)
        return translation

    def _needs_an_accelerator(self, options: Options) -> bool:
        """Return whether the command surely starts no CPU server.

        A script, or an installation that was not found, may yet make it one.
        """
        is_known = self.can_edit_command() and self.installation.release("sglang") and options.device != "cpu"
        return bool(self.flags.text("device") or is_known) and not self.set_to_cpu()

    def _lacks_cpu_kernels(self) -> bool:
        """Return whether SGLang is installed without its kernels or with those for a GPU. It then uses no AMX."""
        release = self.installation.release
        torch = release("torch")
        has_cpu_kernels = torch and torch.build == "cpu" and any(map(release, _KERNELS))
        return bool(release("sglang")) and not has_cpu_kernels

    def _has_expert_pools(self) -> bool:
        return any(map(self.flags.get, _EXPERT_POOLS)) or "--kt-" in self.scripts.text

    def _needs_numa_nodes(self, placement: Placement, workload: Workload) -> bool:
        """Return whether to add --numa-node for the store cores. It binds each worker and its memory strictly."""
        has_store = any(rank.store for rank in placement.ranks)
        uses_first_gpus = self._gpu_ids(workload.ranks)[-1] < workload.ranks and not workload.binding.uses_all_devices
        needs_other_nodes = workload.binding.may_compute_anywhere or self.flags.any_in_use(_OFFLOADING)
        may_add = self.can_edit_command() and not self.flags.get("numa-node")
        return has_store and uses_first_gpus and may_add and not needs_other_nodes

    def _with_budget(
        self, translation: Translation, placement: Placement, machine: Machine, workload: Workload
    ) -> Translation:
        """Lower SGLang's memory fraction until each rank stays within its allowance, or warn that it will not.

        SGLang gives each rank a cache of (fraction * free memory - this host's weights) / nodes.
        """
        allowance = min(allowances(placement, machine), key=lambda each: each.size, default=None)
        free, nodes = self._free_memory_and_nodes(placement, machine)
        weights = workload.memory.weight_bytes
        if allowance is None or not free or weights >= allowance.size:
            return translation

        def fraction_for(size: float) -> float:
            return ((size - weights) * nodes + weights * len(placement.ranks)) / free

        given = self.flags.get(_FRACTION)
        fraction = decimal(given.text) if given else _DEFAULT_FRACTION
        if fraction <= fraction_for(allowance.size):
            return translation
        thousandths = int(1000 * fraction_for(weights + (allowance.size - weights) * _HEADROOM))
        fitting = f"{max(1, thousandths) / 1000:g}"
        problem = f"each rank would take more than the {gibibytes(allowance.size)} that it can have of {allowance}"
        if given or not self.can_edit_command():
            message = f"{problem}; pass --{_FRACTION} {fitting} or less"
            return translation.noted(warning("memory-does-not-fit", message, Harm.OUT_OF_MEMORY))
        message = f"added --{_FRACTION} {fitting}, since {problem}; pass it yourself for another size"
        translation = translation._replace(args=self.flags.replaced(_FRACTION, fitting))
        return translation.noted(info("cache-size", message, logged=True))

    def _free_memory_and_nodes(self, placement: Placement, machine: Machine) -> tuple[int, int]:
        """Count both as SGLang does. Where it divides by L3 caches instead, which are more, it takes less."""
        free = machine.available or sum(node.available or 0 for node in machine.nodes.values())
        if self._is_before(0, 5, 10):
            return free, max(1, sum(bool(node.cpus) for node in machine.nodes.values()))
        return min(free, machine.visible_memory_limit or free), len(placement.nodes_of_cpus(placement.affinity))

    def _model(self) -> str:
        """Return the model that --model-path names, or else the word after `serve`."""
        if path := self.flags.text("model-path"):
            return path
        args = self.flags.args
        has_positional = len(args) > 1 and args[0] == "serve" and not args[1].startswith("-")
        return args[1] if has_positional else ""

    def _may_run_a_recipe(self) -> bool:
        """Return whether the command names only a model.

        SGLang then takes its flags from a recipe, and most recipes use every visible GPU.
        """
        return len(self.flags.args) == 2 and self.flags.args == ("serve", self._model())

    def _sizes(self, options: Options, accelerated: bool) -> _Sizes:
        """Return the sizes in the flags, unless --ranks or the user's bind list gives another number of ranks."""
        tp = self.flags.count("tp-size")
        pp = self.flags.count("pp-size")
        hosts = self.flags.count("nnodes")
        dp = 1
        if not self.flags.is_on("enable-dp-attention"):  # that kind of data parallelism adds no process
            dp = self.flags.product(*_SIZES) // (tp * pp)  # `product` refuses an absurd total
        sizes = _Sizes(tp, pp, dp, hosts)

        counted = options.ranks
        if not counted and not accelerated and self.count_is_hidden():
            counted = len(self.own_groups())
        if counted and counted != sizes.ranks:
            return _Sizes(tp=counted)
        return sizes

    def _gpu_ids(self, ranks: int) -> list[int]:
        first = self.flags.count("base-gpu-id", 0, least=0)
        step = self.flags.count("gpu-id-step")
        return list(range(first, min(first + step * ranks, MAX_ID + 1), step))

    def _lists_by_tp_rank(self) -> bool:
        """Return whether the list has one group for each tensor-parallel rank of all hosts, as before 0.5.19."""
        return self._is_before(0, 5, 19)

    def _is_before(self, *number: int) -> bool:
        """Return whether the installed release is older than this. An unknown one counts as the newest."""
        release = self.installation.release("sglang") or self.installation.release("sglang_cpu")
        return release is not None and (0, 1) < release.number < number

    def _positions(self, sizes: _Sizes) -> list[int]:
        """Return where this host's groups stand in the list."""
        if not self._lists_by_tp_rank():
            return self._gpu_ids(sizes.ranks)
        local = max(1, sizes.tp // max(1, sizes.hosts // sizes.pp))
        first = self.flags.count("node-rank", 0, least=0) * local % sizes.tp
        return list(range(first, min(sizes.tp, first + local)))


def _memory_overrides(placement: Placement, machine: Machine) -> Iterator[Note]:
    """Warn of nodes in a rank's memory that are not planned for it.

    SGLang binds a rank's memory to every node from that of its first CPU to that of its last.
    """
    node_of = {cpu: core.node for core in placement.cores for cpu in core.cpus}
    for index, rank in enumerate(placement.ranks):
        low, high = sorted((node_of[min(rank.cpus)], node_of[max(rank.cpus)]))
        bound = CpuSet(node for node in machine.nodes if low <= node <= high and machine.nodes[node].usable)
        if foreign := bound - rank.nodes:
            yield warning(
                "remote-memory",
                f"SGLang binds the memory of rank {index} to nodes {bound}, of which it should not use {foreign}; "
                "pass --span node",
            )
