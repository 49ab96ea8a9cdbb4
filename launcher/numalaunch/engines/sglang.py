"""SGLang: a bind list on CPU, where it always pins; on accelerators only the process mask."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..command.program import Program
from ..model import parsers
from ..model.cpuset import CpuSet
from ..model.machine import Machine
from ..model.options import Options
from ..model.plan import Binding, Harm, MemoryUse, Note, Placement, Translation, Workload, warning
from .base import OPENMP_BINDING
from .binding import BindingEngine
from .sglang_memory import with_budget

_SIZES = {"tp-size": "--tensor-parallel-size", "dp-size": "--data-parallel-size", "pp-size": "--pipeline-parallel-size"}
_OTHERS = ("nnodes", "node-rank", "device", "enable-dp-attention", "base-gpu-id", "gpu-id-step", "numa-node")
_MEMORY = ("mem-fraction-static", "max-total-tokens", "revision", "download-dir")
_SPELLINGS = {**_SIZES, **dict.fromkeys((*_OTHERS, *_MEMORY, "num-gpus"), ""), "model-path": "--model"}
_OWN_AFFINITY = "SGLANG_SET_CPU_AFFINITY"
_MUST_PIN = "SGLang on CPU cannot run unpinned, so it is pinned to CPUs that others may use; give it a cpuset"


@dataclass(frozen=True)
class _Sizes:
    """Tensor-, pipeline- and data-parallel sizes, over so many hosts."""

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
    port = 30000
    listens_on_loopback = True
    bind_variable = "SGLANG_CPU_OMP_THREADS_BIND"
    spellings, sizes = _SPELLINGS, _SIZES

    @classmethod
    def recognises(cls, program: Program) -> bool:
        serves = program.name == "sglang.launch_server" or program.words[1:2] == ("serve",)
        return program.name in cls.programs and serves

    def set_to_cpu(self) -> bool:
        return self.flags.text("device") == "cpu" or parsers.is_true(self.env.get("SGLANG_USE_CPU_ENGINE", ""))

    def device_indices(self, workload: Workload, options: Options) -> list[int]:
        return self._gpu_ids(workload.ranks)

    def workload(self, options: Options, accelerated: bool) -> Workload:
        sizes = self._sizes(options, accelerated)
        if not options.ranks and self.count_is_hidden() and (accelerated or not self.own_groups()):
            return self.left_alone(self.unreadable)
        if accelerated:
            chooses_devices = self._may_run_a_recipe() or bool(self.flags.get("num-gpus"))
            own_nodes = bool(self.flags.get("numa-node"))  # it binds a worker only to CPUs of its mask
            return replace(
                self.plain_workload(sizes.ranks),
                binding=Binding(uses_all_devices=chooses_devices, keeps_mask=own_nodes),
                memory=MemoryUse(follows_threads=own_nodes),
            )
        positions = self._positions(sizes)
        notes: tuple[Note, ...] = ()
        if self._lists_by_tp_rank() and len(positions) < sizes.ranks:
            message = "before 0.5.19, SGLang's data- and pipeline-parallel workers share the same CPUs; upgrade it"
            notes = (warning("binding-bypassed", message, Harm.RANKS_NOT_APART),)
        weights = self.installation.weights(self._model(), self.flags.text("revision"), self.flags.text("download-dir"))
        return replace(
            self.plain_workload(len(positions)),
            implied=self.implied_pin(),
            lockstep=True,
            heads=weights.heads,
            notes=notes,
            binding=Binding(
                own_list=self.own_list(positions),
                pins_threads=True,
                # It divides the free memory by the nodes in its mask, so a narrower one would raise its budget.
                keeps_mask=True,
                must_pin=_MUST_PIN,
            ),
            memory=MemoryUse(
                has_budget=not self.flags.get("max-total-tokens"),
                interleaves=True,
                rebinds=True,
                weight_bytes=weights.size // (sizes.tp * sizes.pp),
            ),
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        env: dict[str, str | None] = {_OWN_AFFINITY: "0"} if self.is_set(_OWN_AFFINITY) else {}
        if workload.accelerated:
            wanted = any(rank.store for rank in placement.ranks) and self._gpu_ids(workload.ranks)[-1] < workload.ranks
            if (
                not wanted
                or workload.binding.uses_all_devices
                or self.flags.get("numa-node")
                or not self.can_edit_command()
            ):
                return Translation(env)
            return Translation(
                env, args=(*self.flags.args, "--numa-node", *(str(min(r.nodes)) for r in placement.ranks))
            )
        sizes = self._sizes(options, accelerated=False)
        positions = self._positions(sizes)
        length = sizes.tp if self._lists_by_tp_rank() else positions[-1] + 1
        env[self.bind_variable] = self.bind_list(placement, workload, positions, length)
        env.update(self.removed(OPENMP_BINDING))
        translation = Translation(env, "engine", notes=tuple(_memory_overrides(placement, machine)))
        if workload.memory.has_budget:
            return with_budget(self, translation, placement, machine, workload)
        return translation

    def _model(self) -> str:
        positional = self.flags.args[1:2] if self.flags.args[:1] == ("serve",) else ()
        return self.flags.text("model-path") or "".join(word for word in positional if not word.startswith("-"))

    def _may_run_a_recipe(self) -> bool:
        """Given only a model, it takes its flags from a recipe, and most of those use every visible GPU."""
        return len(self.flags.args) == 2 and self.flags.args == ("serve", self._model())

    def _sizes(self, options: Options, accelerated: bool) -> _Sizes:
        tp, pp, hosts = map(self.flags.count, ("tp-size", "pp-size", "nnodes"))
        dp = 1 if self.flags.is_on("enable-dp-attention") else self.flags.product(*_SIZES) // (tp * pp)
        sizes = _Sizes(tp, pp, dp, hosts)
        counted = options.ranks or (len(self.own_groups()) if not accelerated and self.count_is_hidden() else 0)
        return _Sizes(counted) if counted and counted != sizes.ranks else sizes

    def _gpu_ids(self, ranks: int) -> list[int]:
        first, step = self.flags.count("base-gpu-id", 0, least=0), self.flags.count("gpu-id-step")
        return list(range(first, min(first + step * ranks, 1 << 16), step))

    def _lists_by_tp_rank(self) -> bool:
        """Until 0.5.19 the list has exactly one group for each tensor-parallel rank, on all hosts together."""
        release = self.installation.release("sglang")
        return release is not None and (0, 1) < release.number < (0, 5, 19)

    def _positions(self, sizes: _Sizes) -> list[int]:
        """Where this host's groups stand in the list."""
        if not self._lists_by_tp_rank():
            return self._gpu_ids(sizes.ranks)
        local = max(1, sizes.tp // max(1, sizes.hosts // sizes.pp))
        first = self.flags.count("node-rank", 0, least=0) * local % sizes.tp
        return list(range(first, min(sizes.tp, first + local)))


def _memory_overrides(placement: Placement, machine: Machine) -> Iterator[Note]:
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


ENGINE = Sglang
