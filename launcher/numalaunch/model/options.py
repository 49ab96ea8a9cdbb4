"""The launch options, each defined once: the flag, the variable, the settings key and the help come from here."""

from __future__ import annotations

from . import parsers
from .errors import LaunchError
from .phrases import quoted
from .value import Value

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import TypeVar

    from .cpuset import CpuSet

    T = TypeVar("T")

ENGINES = ("vllm", "sglang", "spyre", "llamacpp", "openmp", "generic")
SPANS = ("node", "socket", "all")


class Given(Value):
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


class Option(Value):
    """An option without a metavar is a switch."""

    name: str
    metavar: str
    parser: Callable[[str], object]
    help: str
    choices: tuple[str, ...] = ()

    @property
    def variable(self) -> str:
        return "NUMALAUNCH_" + self.name.upper().replace("-", "_")


def _choice(name: str, choices: tuple[str, ...], help: str, **aliases: str) -> Option:
    return Option(name, "NAME", parsers.choice(*choices, **aliases), help, choices)


OPTIONS = {
    option.name: option
    for option in (
        _choice("engine", ENGINES, "Whose variables to write. Default: from the command.", llamaserver="llamacpp"),
        Option("ranks", "N", parsers.whole(1), "Workers on this host. Default: from the command."),
        Option("reserve", "N", parsers.whole(0), "Cores per rank kept out of the bind list. Default: by engine."),
        _choice("span", SPANS, "The most that one rank covers. Default: by engine."),
        Option("cpus", "LIST", parsers.id_list, "Narrow the allowed CPUs, as in 0-3,8 or 0-14:2."),
        Option("num-cpus", "N", parsers.cpu_budget, "A CPU budget that replaces detection: 4, 3.5 or 3500m."),
        Option("pin", "NAME", parsers.pin, "auto pins unless the CPUs look shared.", ("auto", "always", "never")),
        Option("threads-per-core", "N", parsers.whole(1), "SMT siblings that compute. Default: 1; 4 on SMT4 and up."),
        _choice("core-type", ("auto", "performance", "all"), "Which cores of a hybrid chip compute."),
        _choice(
            "mem-policy",
            ("auto", "bind", "preferred", "interleave", "none"),
            "The memory policy that the server inherits.",
            membind="bind",
            no="none",
            off="none",
            false="none",
        ),
        Option("mem-nodes", "LIST", parsers.id_list, "Name the memory nodes, such as HBM or CXL. Default: nearest."),
        Option("replica", "I/N", parsers.replica, "Take share I (from 0) of N; auto reads torchrun, Slurm and MPI."),
        Option(
            "device",
            "NAME|PCI",
            parsers.device,
            "Place ranks near these accelerators, or near PCI addresses.",
            parsers.DEVICE_KINDS,
        ),
        Option("store-cores", "N|half", parsers.store_cores, "Cores per rank for KV-store threads. Default: 0."),
        Option("settings", "FILE", str, "A YAML file with these options as keys."),
        Option("strict", "", parsers.switch, "Refuse the launch on a warning."),
        Option("quiet", "", parsers.switch, "Print only warnings and errors."),
        Option("verbose", "", parsers.switch, "Print the whole plan."),
    )
}


class Options(Value):
    """The options after parsing. None leaves the choice to the engine or the machine."""

    given: Mapping[str, Given] = {}
    engine: str | None = None
    ranks: int | None = None
    reserve: int | None = None
    span: str | None = None
    cpus: CpuSet | None = None
    num_cpus: float | None = None
    pin: str = "auto"
    threads_per_core: int | None = None
    core_type: str = "auto"
    mem_policy: str = "auto"
    mem_nodes: CpuSet | None = None
    replica: tuple[int, int] = (0, 1)
    device: str | tuple[str, ...] = "auto"
    store_cores: int | str = 0
    settings: str | None = None
    strict: bool = False
    quiet: bool = False
    verbose: bool = False

    def filled_from(self, layer: Mapping[str, Given]) -> Options:
        """Take from a layer of lower precedence the options that are still unset."""
        new = {name: given for name, given in layer.items() if name not in self.given}
        values = {name.replace("-", "_"): given.parse(OPTIONS[name].parser) for name, given in new.items()}
        return self.replace(given={**self.given, **new}, **values)
