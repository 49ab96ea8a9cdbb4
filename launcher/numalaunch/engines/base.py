"""What every engine answers, and the pieces that several of them share."""

from collections.abc import Iterable, Mapping, Sequence

from ..command.allocator import ALLOCATOR_VARIABLES
from ..command.hooks import why_no_hook
from ..command.program import Program
from ..command.reading import Command
from ..model.machine import Machine
from ..model.notes import Harm, Note, warning
from ..model.options import Given, Options, Span, variable
from ..model.parsers import clean, natural
from ..model.phrases import plural
from ..model.plan import Placement, Plan, Rank, Translation
from ..model.workload import Kind, Workload
from .flags import Flags
from .serving import Serving

OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY", "KMP_HW_SUBSET")


class Engine:
    """The class holds an engine's facts, and an instance reads one command of it. No method changes the instance."""

    name: str
    # What the launcher may change by default. model/workload.py explains each kind.
    kind: Kind = "counted"
    # The programs and Python modules that start it, and the phrases that show it in a script.
    programs: tuple[str, ...] = ()
    script_phrases: tuple[str, ...] = ()
    # The defaults of --reserve and --span.
    reserve = 0
    span: Span = "all"
    # The variable that sets its thread count, and the flags that beat it, as the engine spells them.
    threads_variable = ""
    threads_flags: tuple[str, ...] = ()
    # How it titles its processes where it runs helpers beside its workers, and how it titles those workers.
    process_title = ""
    worker_title = ""
    serving = Serving()
    # Variables of its own that change only its speed, each with the values that autotune tries, its default first.
    switches: Mapping[str, tuple[str, ...]] = {}
    # The long flags that it reads, each with its other spellings, and whether it also takes their unique prefixes.
    spellings: Mapping[str, str] = {}
    takes_prefixes = False
    # What stands before a flag's name in the variable that replaces it.
    variable_prefix = ""
    # The files from which it takes variables unasked. One that is set already, as ours would be, beats them.
    env_files: tuple[str, ...] = ()

    def __init__(self, command: Command) -> None:
        program = command.program
        self.program = program
        self.env = program.env
        self.installation = command.installation
        self.scripts = command.with_env_files(self.env_files).scripts
        args = program.words[1:] if self.recognises(program) else ()
        self.flags = Flags(args, self.spellings, prefixes=self.takes_prefixes)

    @classmethod
    def recognises(cls, program: Program) -> bool:
        """Return whether this command starts the engine's server."""
        return program.name in cls.programs

    @classmethod
    def is_enabled(cls, command: Command) -> bool:
        """Return whether it will take a command that it recognises. A plugin shares its command with its host."""
        return True

    @classmethod
    def own_switches(cls, wanted: Mapping[str, str]) -> dict[str, str]:
        """Return those of these switches that the engine has, with a value that it knows."""
        return {name: value for name, value in wanted.items() if value in cls.switches.get(name, ())}

    @classmethod
    def plain_workload(cls, ranks: int) -> Workload:
        """Return what the engine needs for this many ranks, whatever its command says."""
        return Workload(ranks, cls.reserve, cls.span, cls.kind)

    @classmethod
    def thread_setting(cls, count: int) -> str:
        """Return what a user writes to give one worker this many threads, or "" if the engine takes no count."""
        if cls.threads_variable:
            return f"{cls.threads_variable}={count}"
        if cls.threads_flags:
            return f"{cls.threads_flags[0]} {count}"
        return ""

    def set_to_cpu(self) -> bool:
        """Return whether the engine will leave the machine's accelerators alone."""
        return False

    def workload(self, options: Options, accelerated: bool) -> Workload:
        """Return what this command needs from the planner."""
        raise NotImplementedError

    def on_machine(self, workload: Workload, machine: Machine) -> Workload:
        """Adjust a workload to this hardware. Adjusting the result again must change nothing."""
        return workload

    def device_indices(self, workload: Workload, options: Options) -> Sequence[int] | None:
        """Return which of the visible devices each rank uses, the same in every replica.

        None means that the ranks of all replicas take the devices in turn.
        """
        return range(workload.ranks)

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        """Return the variables and arguments that put the server on a placement of that workload."""
        raise NotImplementedError

    def setting(self, flag: str, name: str = "") -> Given | None:
        """Return a flag's value, or else its variable's.

        The variable is named after the flag unless `name` is given.
        """
        name = name or flag.upper().replace("-", "_")
        return self.flags.get(flag) or variable(self.env, self.variable_prefix + name)

    def setting_text(self, flag: str, name: str = "") -> str:
        """Return the text of a setting, or "" if it is absent."""
        given = self.setting(flag, name)
        return clean(given.text) if given else ""

    def preset(self, name: str) -> int:
        """Return the thread count that the user set in a variable, or 0."""
        # OpenMP's variable may go on with the counts of nested teams, as in "4,2".
        outermost = clean(self.env.get(name, "")).partition(",")[0]
        return natural(outermost.strip()) or 0

    def counts(self, names: Iterable[str], threads: int) -> dict[str, str | None]:
        """Set each of these variables to `threads`, but keep a count that the user set if it is no higher."""
        counts: dict[str, str | None] = {}
        for name in names:
            preset = self.preset(name)
            if 0 < preset <= threads:
                counts[name] = clean(self.env.get(name, "")) or str(preset)
            else:
                counts[name] = str(threads)
        return counts

    def removed(self, names: Iterable[str]) -> dict[str, str | None]:
        """Return the changes that unset these variables."""
        return {name: None for name in names if name in self.env}

    def can_edit_command(self) -> bool:
        """Return whether flags can be added, which needs the engine's own command outside a shell's text."""
        return self.recognises(self.program) and not self.program.shell_text

    def is_set(self, name: str) -> bool:
        return variable(self.env, name) is not None

    def count_is_hidden(self) -> bool:
        """Return whether the command does not show how many workers it starts."""
        return True

    def wants_hooks(self, options: Options) -> bool:
        """Return whether to set the hooks, which catch an engine that the command starts later."""
        # Whoever asks for `generic` or `openmp`, which have no programs of their own, wants just that.
        chose_a_kind = options.engine and not self.programs
        return options.hook != "never" and not chose_a_kind and not self.recognises(self.program)

    def left_alone(self, options: Options, why: str = "") -> Workload:
        """Return a workload without ranks, for a command whose workers cannot be counted.

        A wrong count would crash the server or slow it. The note says whether a hook will plan the engine later.
        """
        shown = self.scripts.shown(self.script_phrases)
        starts = [phrase for phrase in shown if not phrase.startswith(("import ", "from "))]
        # An engine that a program imports has no start of its own for a hook to meet.
        shows_an_import = starts != shown
        only_imported = not starts and (shows_an_import or self.scripts.is_python)
        is_imported = only_imported or (shows_an_import and self.scripts.is_python)
        obstacle = self._hook_obstacle(starts)
        if self.wants_hooks(options) and not is_imported and not obstacle:
            return Workload(ranks=0, notes=(self.hand_over_note(),))

        why = why or f"{self.program.title} hides how many workers it starts"
        if obstacle:
            why += f" ({obstacle})"
        return Workload(ranks=0, notes=(self.unplaced_note(why),))

    def _hook_obstacle(self, starts: Iterable[str]) -> str:
        """Return why no hook would meet one of these starts of an engine, or "" if a hook meets them all."""
        for start in starts:
            if why := why_no_hook(self.scripts, start, in_python=True):
                return why
        return ""

    def hand_over_note(self) -> Note:
        message = f"if {self.program.title} starts an engine through a hook, it is planned then and logs its own ranks"
        return Note("opaque-command", "info", message, "aside")

    @staticmethod
    def unplaced_note(why: str) -> Note:
        remedy = "set --engine and --ranks (or NUMALAUNCH_ENGINE and NUMALAUNCH_RANKS)"
        return warning("opaque-command", f"{why}, so it starts unchanged; {remedy}")

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        """Describe a rank's thread count for the launch's log, or return "" if the server will not follow it."""
        sets_a_variable = any(value for name, value in plan.env.items() if name not in ALLOCATOR_VARIABLES)
        is_instructed = sets_a_variable or plan.command != plan.typed_command
        is_overridden = any(note.harm is Harm.COUNT_OVERRIDDEN for note in plan.notes)
        if not is_instructed or is_overridden or workload.accelerated:
            return ""
        if plan.enforced_by == "engine" or self.recognises(self.program):
            return plural(rank.threads, "thread")
        # A hidden command can have a flag that beats the variables.
        return f"thread variables at {rank.threads}"
