"""Count vLLM's local workers from its flags and its --config file."""

from __future__ import annotations

from ..model.value import Value
from .flags import Flags

SIZES = {
    "tensor-parallel-size": "-tp",
    "pipeline-parallel-size": "-pp",
    "prefill-context-parallel-size": "-pcp",
    "data-parallel-size": "-dp",
    "data-parallel-size-local": "-dpl",
}
SPELLINGS = {
    **SIZES,
    "data-parallel-rank": "-dpn",
    "data-parallel-backend": "-dpb",
    "data-parallel-external-lb": "-dpe",
    "data-parallel-multi-port-external-lb": "-dpm",
    "distributed-executor-backend": "",
    "nnodes": "-n",
    "node-rank": "-r",
    "model": "",
    "kv-transfer-config": "",
    "kv-cache-memory-bytes": "",
    "gpu-memory-utilization": "--device-memory-utilization",
    "device": "",
    "device-ids": "",
    "numa-bind": "",
    "numa-bind-nodes": "",
    "numa-bind-cpus": "",
}


class Layout(Value):
    """`engines` data-parallel engines on this host, each with `world` workers over `hosts` hosts."""

    engines: int
    world: int
    hosts: int = 1
    host_index: int = 0

    @property
    def ranks(self) -> int:
        return self.engines * max(1, self.world // self.hosts)


def layout_of(flags: Flags, ranks: int | None = None) -> Layout:
    """`ranks` is the user's own count, which beats the flags."""
    within_engine = [f"{kind}-parallel-size" for kind in ("tensor", "pipeline", "prefill-context")]
    world = flags.product(*within_engine)
    replicas, nnodes = flags.product(*within_engine, "data-parallel-size") // world, flags.count("nnodes")
    if flags.is_on("data-parallel-external-lb") or flags.get("data-parallel-rank"):
        engines = 1
    else:
        engines = min(replicas, flags.count("data-parallel-size-local", max(1, replicas // nnodes), least=0))
    hosts = max(1, nnodes // max(1, replicas // max(1, engines)))
    layout = Layout(engines, world, hosts, flags.count("node-rank", 0, least=0) % hosts)
    return Layout(1, ranks) if ranks and ranks != layout.ranks else layout


def model_of(flags: Flags) -> str:
    positional = flags.args[1] if flags.args[:1] == ("serve",) and len(flags.args) > 1 else "-"
    return flags.text("model") if positional.startswith("-") else positional
