"""SGLang: a bind list on CPU, where it always pins; on accelerators only the process mask."""

from __future__ import annotations

from ..command.installation import Unreadable
from ..model import parsers
from ..model.cpuset import CpuSet
from ..model.plan import Note, Translation, Workload, warning
from .base import OPENMP_BINDING
from .binding import BindingEngine
from .flags import Flags

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from ..command.installation import Host
    from ..command.program import Target
    from ..model.machine import Machine
    from ..model.options import Options
    from ..model.plan import Placement

_SIZES = {"tp-size": "--tensor-parallel-size", "dp-size": "--data-parallel-size", "pp-size": "--pipeline-parallel-size"}
_OTHERS = ("nnodes", "node-rank", "device", "enable-dp-attention", "base-gpu-id", "gpu-id-step", "numa-node")
_SPELLINGS = {**_SIZES, **dict.fromkeys(_OTHERS, ""), "model-path": "--model"}
_OWN_AFFINITY = "SGLANG_SET_CPU_AFFINITY"


class Sglang(BindingEngine):
    name = "sglang"
    bind_variable = "SGLANG_CPU_OMP_THREADS_BIND"

    def __init__(self, target: Target, host: Host) -> None:
        super().__init__(target, host)
        self.flags = Flags.of(target, _SPELLINGS, _SIZES)
        self.unreadable = ""
        try:
            self.flags.with_config(host)
        except Unreadable as path:
            self.unreadable = f"{path} cannot be read yet"
        self.tp, self.pp, self.hosts = map(self.flags.count, ("tp-size", "pp-size", "nnodes"))
        self.dp = 1 if self.flags.is_on("enable-dp-attention") else self.flags.product(*_SIZES) // (self.tp * self.pp)
        self.ranks = self.dp * max(1, self.tp * self.pp // self.hosts)
        release = host.release("sglang")
        # Until 0.5.19 the list has exactly one group for each tensor-parallel rank, on all hosts together.
        self.by_tp_rank = release is not None and (0, 1) < release.number < (0, 5, 19)

    def set_to_cpu(self) -> bool:
        return self.flags.text("device") == "cpu" or parsers.is_true(self.env.get("SGLANG_USE_CPU_ENGINE", ""))

    def device_indices(self) -> list[int]:
        first, step = self.flags.count("base-gpu-id", 0, least=0), self.flags.count("gpu-id-step")
        return list(range(first, min(first + step * self.ranks, 1 << 16), step))

    def workload(self, options: Options, accelerated: bool) -> Workload:
        counted = options.ranks
        if not counted and (self.unreadable or self.hides_ranks(any(map(self.flags.get, _SIZES)))):
            counted = 0 if accelerated else len(self.own_groups())
            if not counted:
                return self.left_alone(self.unreadable)
        if counted and counted != self.ranks:
            self.tp, self.pp, self.dp, self.hosts, self.ranks = counted, 1, 1, 1, counted
        if accelerated:
            return Workload(self.ranks, reserve=1, span="socket")
        notes: tuple[Note, ...] = ()
        if self.by_tp_rank and len(self._positions()) < self.ranks:
            message = "before 0.5.19, SGLang's data- and pipeline-parallel workers share the same CPUs; upgrade it"
            notes = (warning("binding-bypassed", message),)
        model = self.flags.text("model-path")
        return Workload(
            len(self._positions()),
            reserve=1,
            span="socket",
            implied=self.implied_pin(),
            own_list=self.own_list(self._positions()),
            lockstep=True,
            must_pin="SGLang on CPU cannot run unpinned, so it is pinned to CPUs that others may use; give it a cpuset",
            interleaves=True,
            rebinds_memory=True,
            weight_bytes=self.host.weight_bytes(model) // (self.tp * self.pp) if model else 0,
            notes=notes,
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload) -> Translation:
        env: dict[str, str | None] = {_OWN_AFFINITY: "0"} if self.is_set(_OWN_AFFINITY) else {}
        if workload.accelerated:
            wanted = any(rank.store for rank in placement.ranks) and self.device_indices()[-1] < self.ranks
            if not wanted or self.flags.get("numa-node") or not self.can_edit_command():
                return Translation(env)
            return Translation(
                env, args=(*self.flags.args, "--numa-node", *(str(min(r.nodes)) for r in placement.ranks))
            )
        positions = self._positions()
        env[self.bind_variable] = self.bind_list(
            placement, workload, positions, self.tp if self.by_tp_rank else positions[-1] + 1
        )
        env.update(self.removed(OPENMP_BINDING))
        return Translation(env, "engine", notes=tuple(_memory_overrides(placement, machine)))

    def _positions(self) -> list[int]:
        if not self.by_tp_rank:
            return self.device_indices()
        local = max(1, self.tp // max(1, self.hosts // self.pp))
        first = self.flags.count("node-rank", 0, least=0) * local % self.tp
        return list(range(first, min(self.tp, first + local)))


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
