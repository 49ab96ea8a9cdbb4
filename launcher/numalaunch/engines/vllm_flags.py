"""Read vLLM's flags and its --config file: how many workers run here, and what they need."""

from typing import NamedTuple

from ..command.reading import Command
from ..model.cpuset import MAX_ID
from ..model.parsers import decimal, natural
from .binding import BindingEngine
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
    "dtype": "",
    "revision": "",
    "download-dir": "",
    "cpu-offload-gb": "",
    "offload-group-size": "",
    "kv-offloading-size": "",
    "enable-sleep-mode": "",
    "numa-bind": "",
    "numa-bind-nodes": "",
    "numa-bind-cpus": "",
}
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_NEWEST = (9999, 0, 0)


class VllmCommand(BindingEngine):
    """This holds a command's flags, and the release of vLLM that will read them."""

    spellings = SPELLINGS
    sizes = SIZES

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        release = self.installation.release("vllm")
        self.build = release.build if release else ""
        # A build from a shallow clone calls itself 0.1.dev.
        self.version = release.number if release and release.number >= (0, 2) else _NEWEST
        if (uuids := self.flags.text("device-ids")) and not device_ids_of(self.flags):
            # Named so, the devices are the same as if no others were visible.
            self.env = {**self.env, "CUDA_VISIBLE_DEVICES": ",".join(uuids.replace(",", " ").split())}

    def is_known_server(self) -> bool:
        """Return whether the command serves, in a release that was found, and is no batch job or script."""
        serves = self.flags.args[:1] == ("serve",) or "api_server" in self.program.name
        return serves and self.recognises(self.program) and not self.installation.lacks("vllm")


class Layout(NamedTuple):
    """This host runs `engines` data-parallel engines, each with `world` workers spread over `hosts` hosts."""

    engines: int
    world: int
    hosts: int = 1
    host_index: int = 0
    # A further host of one of several data-parallel engines: it starts workers, but no engine.
    follows_an_engine: bool = False

    @property
    def ranks(self) -> int:
        return self.engines * max(1, self.world // self.hosts)


def layout_of(flags: Flags, ranks: int | None = None) -> Layout:
    """Count the workers on this host. `ranks` is the user's own count, which beats the flags."""
    within_engine = [f"{kind}-parallel-size" for kind in ("tensor", "pipeline", "prefill-context")]
    world = flags.product(*within_engine)
    all_engines = flags.product(*within_engine, "data-parallel-size") // world  # `product` refuses an absurd total
    all_hosts = flags.count("nnodes")
    if flags.is_on("data-parallel-external-lb") or flags.get("data-parallel-rank"):
        engines = 1
    else:
        even_part = max(1, all_engines // all_hosts)
        engines = min(all_engines, flags.count("data-parallel-size-local", even_part, least=0))
    groups_of_hosts = max(1, all_engines // max(1, engines))
    hosts = max(1, all_hosts // groups_of_hosts)
    host_index = flags.count("node-rank", 0, least=0) % hosts
    layout = Layout(engines, world, hosts, host_index, follows_an_engine=all_engines > 1 and host_index > 0)
    if ranks and ranks != layout.ranks:
        return Layout(engines=1, world=ranks)
    return layout


def backends_of(flags: Flags) -> set[str]:
    return {flags.text("distributed-executor-backend"), flags.text("data-parallel-backend")}


def device_ids_of(flags: Flags) -> list[int]:
    """Return the indices in --device-ids. There are none if the flag is absent or names UUIDs."""
    indices = []
    for word in flags.text("device-ids").replace(",", " ").split():
        index = natural(word)
        if index is None or index > MAX_ID:
            return []
        indices.append(index)
    return indices


def cache_bytes_of(flags: Flags) -> int:
    """Return the size in --kv-cache-memory-bytes, or 0. vLLM itself reports one that it cannot read."""
    text = flags.text("kv-cache-memory-bytes")
    if text[-1:] in _UNITS:
        return int(decimal(text[:-1]) * _UNITS[text[-1]])
    return int(decimal(text))


def model_of(flags: Flags) -> str:
    """Return the word after `serve`, or else the model that --model names."""
    args = flags.args
    has_positional = len(args) > 1 and args[0] == "serve" and not args[1].startswith("-")
    return args[1] if has_positional else flags.text("model")
