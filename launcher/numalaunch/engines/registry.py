"""Recognise an engine from its command. Each engine counts its ranks and translates a placement; none chooses CPUs."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..command.installation import Host
    from ..command.program import Target
    from .base import Engine

_CLASSES = {
    "vllm": "Vllm",
    "sglang": "Sglang",
    "spyre": "Spyre",
    "llamacpp": "LlamaCpp",
    "openmp": "OpenMp",
    "generic": "Generic",
}
_LLAMA_PROGRAMS = ("llama-server", "llama-cli", "llama-completion")
_VLLM_CLIENTS = (
    ("chat",),
    ("complete",),
    ("collect-env",),
    ("bench", "serve"),
    ("bench", "sweep"),
    ("--version",),
    ("--help",),
)
_SPYRE_PLUGINS = ("vllm_spyre", "sendnn_inference")


def recognise(target: Target) -> str | None:
    name, args = target.name, target.words[1:]
    if name == "vllm" or name.startswith("vllm.entrypoints."):
        return None if args[:1] in _VLLM_CLIENTS or args[:2] in _VLLM_CLIENTS else "vllm"
    if name == "sglang.launch_server" or (name in ("sglang", "sglang.cli.main") and args[:1] == ("serve",)):
        return "sglang"
    return "llamacpp" if name in _LLAMA_PROGRAMS else None


def engine_for(target: Target, host: Host, chosen: str | None) -> Engine:
    name = chosen or recognise(target) or "generic"
    if name == "vllm" and not chosen and any(map(host.release, _SPYRE_PLUGINS)):
        enabled = target.env.get("VLLM_PLUGINS", "spyre")
        name = "spyre" if "spyre" in enabled or "sendnn" in enabled else name
    # importlib is not loaded yet, and __import__ needs none of it.
    engine: type[Engine] = getattr(__import__(name, globals(), level=1, fromlist=["*"]), _CLASSES[name])
    return engine(target, host)
