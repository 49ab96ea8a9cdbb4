"""What every engine answers, and the pieces that several of them share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..command.installation import Installation
from ..command.program import SHELLS, Program
from ..command.scripts import Scripts
from ..model.machine import Machine
from ..model.options import Options, Span, variable
from ..model.parsers import clean, natural
from ..model.phrases import plural
from ..model.plan import Placement, Plan, Rank, Translation, Workload, warning

OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET")


class Engine:
    """The class holds an engine's facts, and an instance reads one command of it. No method changes the instance."""

    name: str
    # The programs and Python modules that start it, and the phrases that show it in a script.
    programs: tuple[str, ...] = ()
    script_phrases: tuple[str, ...] = ()
    # The defaults of --reserve and --span.
    reserve = 0
    span: Span = "all"
    # How it titles its processes where it runs helpers beside its workers, and how it titles those workers.
    process_title = ""
    worker_title = ""
    # Where it listens by default, and the flags and variables that change it. One may hold both, as HOST:PORT.
    port = 8000
    listens_on_loopback = False
    port_flags: tuple[str, ...] = ("--port",)
    host_flags: tuple[str, ...] = ("--host",)
    port_variable = ""
    host_variable = ""
    health_path = "/health"
    key_variables: tuple[str, ...] = ()
    # Whether a proxy may send a second request over one connection.
    keeps_connections = True
    # Variables that name a download folder of its own, each with a name for that folder inside a shared cache.
    cache_folders: Mapping[str, str] = {}
    # Whether its servers map their weights, and so share one copy of them.
    maps_weights = False
    # Variables of its own that change only its speed, each with the values that autotune tries, its default first.
    switches: Mapping[str, tuple[str, ...]] = {}

    def __init__(self, program: Program, installation: Installation) -> None:
        self.program, self.installation, self.env = program, installation, program.env

    @classmethod
    def recognises(cls, program: Program) -> bool:
        """Whether this command starts the engine's server."""
        return program.name in cls.programs

    @classmethod
    def is_enabled(cls, program: Program, installation: Installation) -> bool:
        """For a plugin, which shares its command with its host: whether it will take over."""
        return True

    @classmethod
    def is_imported_by(cls, script: str) -> bool:
        """For an engine that can be planned for without its arguments: whether this Python program will start it."""
        return False

    @classmethod
    def plain_workload(cls, ranks: int) -> Workload:
        """What it needs whatever its command says."""
        return Workload(ranks, cls.reserve, cls.span)

    def set_to_cpu(self) -> bool:
        """Whether the engine will leave the machine's accelerators alone."""
        return False

    def workload(self, options: Options, accelerated: bool) -> Workload:
        """What this command needs."""
        raise NotImplementedError

    def device_indices(self, workload: Workload, options: Options) -> Sequence[int] | None:
        """The visible device of each rank of any replica. None gives the devices to all replicas' ranks in turn."""
        return range(workload.ranks)

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        """The variables and arguments that put the server on a placement of that workload."""
        raise NotImplementedError

    def preset(self, name: str) -> int:
        """A thread count that the user set, or 0. OpenMP's may go on with the counts of nested teams."""
        return natural(clean(self.env.get(name, "")).partition(",")[0].strip()) or 0

    def counts(self, names: Iterable[str], threads: int) -> dict[str, str | None]:
        """Each preset count is kept if it fits, else lowered."""
        counts: dict[str, str | None] = {}
        for name in names:
            preset = self.preset(name)
            counts[name] = clean(self.env[name]) if preset and preset <= threads else str(threads)
        return counts

    def removed(self, names: Iterable[str]) -> dict[str, str | None]:
        """The changes that unset these variables."""
        return {name: None for name in names if name in self.env}

    def can_edit_command(self) -> bool:
        return self.recognises(self.program) and not self.program.shell_text

    def is_set(self, name: str) -> bool:
        return variable(self.env, name) is not None

    def script_and_arguments(self) -> str:
        """A wrapper that is not known, such as numactl or a profiler, can have an engine among its arguments."""
        return " ".join([self.installation.script or "", *self.program.words])

    def is_shell_script(self) -> bool:
        if self.program.kind != "program":
            return self.program.kind in ("script", "text")
        script = self.installation.script
        if script is None:
            return self.program.name.endswith(".sh")
        return bool(script) and "python" not in script.partition("\n")[0]

    def is_python_program(self) -> bool:
        return bool(self.program.python) or (bool(self.installation.script) and not self.is_shell_script())

    def count_is_hidden(self) -> bool:
        """Whether the command does not show how many workers it starts."""
        return True

    def hides_ranks(self, has_rank_flag: bool) -> bool:
        """Whether the command is something other than the engine, which may start it with flags of its own."""
        if not self.program.words or self.recognises(self.program) or has_rank_flag:
            return False
        if self.installation.script == "":
            return self.program.name in SHELLS or self.installation.names_a_program()
        return self.installation.script is None or self.is_shell_script() or bool(self.phrases_shown())

    def may_start_an_engine(self, options: Options) -> bool:
        """Whether the launch leaves its hooks. Whoever asks for `generic` or `openmp` wants just that."""
        chose_a_kind = options.engine and not self.programs
        return options.hook != "never" and not chose_a_kind and not self.recognises(self.program)

    def pool_of(self, plan: Plan) -> str:
        """For a worker pool whose workers the hook is to place: how the hook knows them."""
        return ""

    def phrases_shown(self) -> list[str]:
        """The signs of an engine in the command and its script."""
        text = self.script_and_arguments()
        return [phrase for phrase in self.script_phrases if phrase in text]

    def scripts_in_sight(self) -> Scripts:
        return Scripts(self.program, self.script_and_arguments())

    def starts_engine_as_a_program(self) -> bool:
        """Whether a hidden engine will probably pass a hook. One that a program imports does not."""
        phrases = self.phrases_shown()
        if self.scripts_in_sight().evades_both_hooks(phrases):
            return False
        imports = [phrase.startswith(("import ", "from ")) for phrase in phrases]
        if self.is_python_program():
            return bool(imports) and not any(imports)
        return not imports or not all(imports)

    def left_alone(self, why: str = "") -> Workload:
        """For a command whose workers cannot be counted: a wrong count would crash the server or slow it."""
        message = (
            f"{why or f'{self.program.title} hides how many workers it starts'}, so it starts unchanged; "
            "set --engine and --ranks (or NUMALAUNCH_ENGINE and NUMALAUNCH_RANKS)"
        )
        return Workload(ranks=0, notes=(warning("opaque-command", message),))

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        """For the launch's log. It is empty unless the server will follow the count."""
        instructed = any(plan.env.values()) or plan.command != plan.typed_command
        overridden = any(note.code in ("too-many-threads", "variable-overridden") for note in plan.notes)
        if not instructed or overridden or workload.accelerated:
            return ""
        # A hidden command can have a flag that beats the variables.
        sure = plan.enforced_by == "engine" or self.recognises(self.program)
        return plural(rank.threads, "thread") if sure else f"thread variables at {rank.threads}"
