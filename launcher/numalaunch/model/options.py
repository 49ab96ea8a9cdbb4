"""The launch options. The flag, the variable, the settings key and the help of each come from OPTIONS."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from . import parsers
from .cpuset import CpuSet
from .errors import LaunchError
from .parsers import DEVICE_KINDS, PIN_MODES
from .phrases import quoted

T = TypeVar("T")

# What stands for the number of ranks in a command that autotune varies.
RANKS = "{ranks}"
# The variable in which the runtime answers a container's request for cores: their CPUs, or `none COUNT REASON`.
RUNTIME_ANSWER = "NUMALAUNCH_LEASE"
Span = Literal["node", "socket", "all"]
CoreType = Literal["auto", "performance", "all"]
PolicyChoice = Literal["auto", "bind", "preferred", "interleave", "none"]
Allocator = Literal["auto", "default", "keep", "tcmalloc"]
HookMode = Literal["auto", "never"]
WatchMode = Literal["never", "repin", "restart"]
SPANS: tuple[Span, ...] = get_args(Span)


class Given(NamedTuple):
    """A value as the user typed it, and where: a flag, a variable, or a key of a file."""

    text: str
    source: str
    from_file: bool = False
    may_be_secret: bool = False

    def __str__(self) -> str:
        return f"{'the value' if self.may_be_secret else quoted(self.text)} from {self.source}"

    def parse(self, parser: Callable[[str], T]) -> T:
        try:
            return parser(parsers.clean(self.text))
        except ValueError as error:
            raise LaunchError(f"{self} is not valid: {error}") from None


def variable(env: Mapping[str, str], name: str) -> Given | None:
    """Return an environment variable, or None if it is absent or empty."""
    return Given(env[name], name) if parsers.clean(env.get(name, "")) else None


class Option(NamedTuple):
    """How the field of Options with this name is typed. One without a metavar is a switch."""

    name: str
    metavar: str
    parser: Callable[[str], object]
    help: str
    choices: tuple[str, ...] = ()

    @property
    def variable(self) -> str:
        return f"NUMALAUNCH_{self.name.upper().replace('-', '_')}"


def _field_of(name: str) -> str:
    return name.replace("-", "_")


def _choice(name: str, choices: tuple[str, ...], help: str, aliases: Mapping[str, str] = {}) -> Option:
    return Option(name, "NAME", parsers.choice(*choices, **aliases), help, choices)


_NEVER = dict.fromkeys(("no", "none", "off", "false", "0"), "never")
_NEVER_OR_AUTO = _NEVER | dict.fromkeys(("yes", "on", "true", "1"), "auto")
_POLICY_ALIASES = dict.fromkeys(_NEVER, "none") | {"membind": "bind"}
_ALL = (
    # engines/registry.py knows its values.
    Option("engine", "NAME", parsers.name_of, "Whose variables to write. Default: from the command."),
    Option("ranks", "N", parsers.whole(1), "Workers on this host. Default: from the command."),
    Option("reserve", "N", parsers.whole(0), "Cores per rank kept out of the bind list. Default: by engine."),
    _choice("span", SPANS, "The most that one rank covers. Default: by engine."),
    Option("cpus", "LIST", parsers.id_list, "Narrow the allowed CPUs, as in 0-3,8 or 0-14:2."),
    Option("cores", "N|A/B|auto", parsers.cores, "Lease whole cores: a number, a fraction, or the quota's."),
    Option("num-cpus", "N", parsers.cpu_budget, "A CPU budget that replaces detection: 4, 3.5 or 3500m."),
    Option("pin", "NAME", parsers.pin, "auto pins unless the CPUs look shared; node stays on one node.", PIN_MODES),
    Option("threads-per-core", "N", parsers.whole(1), "SMT siblings that compute. Default: 1; 4 on SMT4 and up."),
    _choice("core-type", get_args(CoreType), "Which cores of a hybrid chip compute."),
    _choice("mem-policy", get_args(PolicyChoice), "The memory policy that the server inherits.", _POLICY_ALIASES),
    Option("mem-nodes", "LIST", parsers.id_list, "Name the memory nodes, such as HBM or CXL. Default: nearest."),
    _choice("allocator", get_args(Allocator), "keep has malloc keep freed memory; tcmalloc preloads the image's."),
    Option("replica", "I/N", parsers.replica, "Take share I (from 0) of N; auto reads torchrun, Slurm and MPI."),
    Option("device", "NAME|PCI", parsers.device, "Place ranks near these accelerators or addresses.", DEVICE_KINDS),
    Option("store-cores", "N|half", parsers.store_cores, "Cores per rank for KV-store threads. Default: 0."),
    _choice("hook", get_args(HookMode), "auto leaves hooks that plan an engine which starts later.", _NEVER_OR_AUTO),
    _choice("watch", get_args(WatchMode), "Start a watcher that follows the cpuset and quota.", _NEVER),
    Option("switches", "NAME=VALUE", parsers.assignments, "The engine's own switches, as autotune writes them."),
    Option("settings", "FILE", str, "A YAML file with these options as keys."),
    Option("strict", "", parsers.switch, "Refuse the launch on a warning."),
    Option("quiet", "", parsers.switch, "Print only warnings and errors."),
    Option("verbose", "", parsers.switch, "Print the whole plan."),
)
OPTIONS = {option.name: option for option in _ALL}


class Options(NamedTuple):
    """The options after parsing. None leaves the choice to the engine or the machine."""

    given: Mapping[str, Given] = {}
    # The settings file's `replicas`, which is for the commands that start several.
    stored_replicas: Given | None = None
    engine: str | None = None
    ranks: int | None = None
    reserve: int | None = None
    span: Span | None = None
    cpus: CpuSet | None = None
    cores: parsers.CoreRequest | None = None
    num_cpus: float | None = None
    pin: parsers.PinMode = "auto"
    threads_per_core: int | None = None
    core_type: CoreType = "auto"
    mem_policy: PolicyChoice = "auto"
    mem_nodes: CpuSet | None = None
    allocator: Allocator = "auto"
    replica: tuple[int, int] = (0, 1)
    device: parsers.DeviceKind | tuple[str, ...] = "auto"
    store_cores: int | Literal["half"] = 0
    hook: HookMode = "auto"
    watch: WatchMode = "never"
    switches: Mapping[str, str] = {}
    settings: str | None = None
    strict: bool = False
    quiet: bool = False
    verbose: bool = False

    def filled_from(self, layer: Mapping[str, Given]) -> "Options":
        """Take from a layer of lower precedence the options that are still unset."""
        return self.overridden_by({name: given for name, given in layer.items() if name not in self.given})

    def overridden_by(self, layer: Mapping[str, Given]) -> "Options":
        """Parse the options of a layer of higher precedence, and put them in place of these."""
        values: dict[str, Any] = {_field_of(name): given.parse(OPTIONS[name].parser) for name, given in layer.items()}
        return self._replace(given={**self.given, **layer}, **values)

    def as_flags(self) -> dict[str, Given]:
        """Return the options of every source, to hand on to launchers that should not read the sources again."""
        return {name: given for name, given in self.given.items() if name != "settings"}

    def as_texts(self) -> dict[str, str]:
        """Return the given options for another process to read, with `auto` replicas and CPU lists worked out."""
        worked_out = {"replica": "{}/{}".format(*self.replica), "cpus": str(self.cpus)}
        texts = {}
        for name, given in self.given.items():
            if getattr(self, _field_of(name)) is not None:
                texts[name] = worked_out.get(name, given.text)
        return texts
