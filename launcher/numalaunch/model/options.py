"""The launch options, each defined once: the flag, the variable, the settings key and the help come from here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar, get_args

from . import parsers
from .cpuset import CpuSet
from .errors import LaunchError
from .phrases import quoted

T = TypeVar("T")

# The names of the engines in engines/registry.py.
ENGINES = (
    *("spyre", "vllm", "sglang", "llamacpp", "llamacpp_python", "ollama", "whispercpp", "ray"),
    *("localai", "tei", "triton", "ovms", "tfserving"),
    *("gunicorn", "uvicorn", "fastapi", "granian", "openmp", "generic"),
)
# What stands for the number of ranks in a command that autotune varies.
RANKS = "{ranks}"
Span = Literal["node", "socket", "all"]
CoreType = Literal["auto", "performance", "all"]
PolicyChoice = Literal["auto", "bind", "preferred", "interleave", "none"]
Allocator = Literal["auto", "default", "keep", "tcmalloc"]
HookMode = Literal["auto", "never"]
WatchMode = Literal["never", "repin", "restart"]
SPANS: tuple[Span, ...] = get_args(Span)


@dataclass(frozen=True)
class Given:
    """A value as the user typed it, and where: a flag, a variable, or a key of a file."""

    text: str
    source: str

    def __str__(self) -> str:
        return f"{quoted(self.text)} from {self.source}"

    def parse(self, parser: Callable[[str], T]) -> T:
        try:
            return parser(parsers.clean(self.text))
        except ValueError as error:
            raise LaunchError(f"{self} is not valid: {error}") from None


def variable(env: Mapping[str, str], name: str) -> Given | None:
    """An environment variable, unless it is absent or empty."""
    return Given(env[name], name) if parsers.clean(env.get(name, "")) else None


@dataclass(frozen=True)
class Option:
    """How a field of Options is typed. One without a metavar is a switch."""

    metavar: str
    parser: Callable[[str], object]
    help: str
    choices: tuple[str, ...] = ()
    name: str = ""

    @property
    def variable(self) -> str:
        return f"NUMALAUNCH_{self.name.upper().replace('-', '_')}"


def _option(
    metavar: str, parser: Callable[[str], object], help: str, default: object = None, choices: tuple[str, ...] = ()
) -> Any:
    return field(default_factory=lambda: default, metadata={"option": Option(metavar, parser, help, choices)})


def _choice(choices: tuple[str, ...], help: str, default: str | None = None, **aliases: str) -> Any:
    return _option("NAME", parsers.choice(*choices, **aliases), help, default, choices)


def _off(choice: str) -> dict[str, str]:
    return dict.fromkeys(("no", "none", "off", "false", "0"), choice)


@dataclass(frozen=True)
class Options:
    """The options after parsing. None leaves the choice to the engine or the machine."""

    given: Mapping[str, Given] = field(default_factory=dict)
    # The settings file's `replicas`, which is for the commands that start several.
    stored_replicas: Given | None = None
    engine: str | None = _choice(
        ENGINES, "Whose variables to write. Default: from the command.", llamaserver="llamacpp"
    )
    ranks: int | None = _option("N", parsers.whole(1), "Workers on this host. Default: from the command.")
    reserve: int | None = _option(
        "N", parsers.whole(0), "Cores per rank kept out of the bind list. Default: by engine."
    )
    span: Span | None = _choice(SPANS, "The most that one rank covers. Default: by engine.")
    cpus: CpuSet | None = _option("LIST", parsers.id_list, "Narrow the allowed CPUs, as in 0-3,8 or 0-14:2.")
    num_cpus: float | None = _option("N", parsers.cpu_budget, "A CPU budget that replaces detection: 4, 3.5 or 3500m.")
    pin: parsers.PinMode = _option(
        "NAME", parsers.pin, "auto pins unless the CPUs look shared; node stays on one node.", "auto", parsers.PIN_MODES
    )
    threads_per_core: int | None = _option(
        "N", parsers.whole(1), "SMT siblings that compute. Default: 1; 4 on SMT4 and up."
    )
    core_type: CoreType = _choice(get_args(CoreType), "Which cores of a hybrid chip compute.", "auto")
    mem_policy: PolicyChoice = _choice(
        get_args(PolicyChoice), "The memory policy that the server inherits.", "auto", membind="bind", **_off("none")
    )
    mem_nodes: CpuSet | None = _option(
        "LIST", parsers.id_list, "Name the memory nodes, such as HBM or CXL. Default: nearest."
    )
    allocator: Allocator = _choice(
        get_args(Allocator), "keep has glibc's malloc keep freed memory; tcmalloc preloads the image's.", "auto"
    )
    replica: tuple[int, int] = _option(
        "I/N", parsers.replica, "Take share I (from 0) of N; auto reads torchrun, Slurm and MPI.", (0, 1)
    )
    device: parsers.DeviceKind | tuple[str, ...] = _option(
        "NAME|PCI",
        parsers.device,
        "Place ranks near these accelerators, or near PCI addresses.",
        "auto",
        parsers.DEVICE_KINDS,
    )
    store_cores: int | Literal["half"] = _option(
        "N|half", parsers.store_cores, "Cores per rank for KV-store threads. Default: 0.", 0
    )
    hook: HookMode = _choice(
        get_args(HookMode),
        "auto leaves hooks that plan an engine which the command starts later.",
        "auto",
        **_off("never"),
        **dict.fromkeys(("yes", "on", "true", "1"), "auto"),
    )
    watch: WatchMode = _choice(
        get_args(WatchMode), "Start a watcher that follows the cpuset and quota.", "never", **_off("never")
    )
    switches: Mapping[str, str] = _option(
        "NAME=VALUE", parsers.assignments, "The engine's own switches, as autotune writes them.", {}
    )
    settings: str | None = _option("FILE", str, "A YAML file with these options as keys.")
    strict: bool = _option("", parsers.switch, "Refuse the launch on a warning.", False)
    quiet: bool = _option("", parsers.switch, "Print only warnings and errors.", False)
    verbose: bool = _option("", parsers.switch, "Print the whole plan.", False)

    def filled_from(self, layer: Mapping[str, Given]) -> Options:
        """Take from a layer of lower precedence the options that are still unset."""
        return self.overridden_by({name: given for name, given in layer.items() if name not in self.given})

    def overridden_by(self, layer: Mapping[str, Given]) -> Options:
        values: dict[str, Any] = {
            name.replace("-", "_"): given.parse(OPTIONS[name].parser) for name, given in layer.items()
        }
        return replace(self, given={**self.given, **layer}, **values)

    def as_flags(self) -> dict[str, Given]:
        """The options of every source, to hand on to launchers that should not read the sources again."""
        return {name: given for name, given in self.given.items() if name != "settings"}

    def as_texts(self) -> dict[str, str]:
        """The given options for another process to read, with `auto` replicas and CPU lists worked out."""
        texts = {
            name: given.text for name, given in self.given.items() if getattr(self, name.replace("-", "_")) is not None
        }
        worked_out = {"replica": "{}/{}".format(*self.replica), "cpus": str(self.cpus)}
        return {name: worked_out.get(name, text) for name, text in texts.items()}


OPTIONS: dict[str, Option] = {
    each.name.replace("_", "-"): replace(each.metadata["option"], name=each.name.replace("_", "-"))
    for each in fields(Options)
    if each.metadata
}
