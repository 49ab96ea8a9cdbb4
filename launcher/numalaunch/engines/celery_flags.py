"""How many processes celery's workers start, from their flags, those flags' variables and the app's settings."""

import math
import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import cached_property

from ..command.program import Program, head_of
from ..model.machine import Machine
from ..model.parsers import clean, natural

CELERY = "celery"
AIRFLOW = "airflow"
# Beyond this every process has one thread on any machine, and a plan need not list them all.
MOST_PLANNED = 1024
# The flags that may stand before the subcommand and take a value.
_GLOBAL_FLAGS = ("-A", "--app", "-b", "--broker", "--result-backend", "--loader", "--config", "--workdir")
# `celery multi` takes these for itself, wherever they stand.
_FLAGS_OF_MULTI = ("--nosplash", "--quiet", "-q", "--verbose", "--no-color")
_SHORT_FLAGS = {"app": "A", "concurrency": "c", "pool": "P"}
# The short flags that take no value, and so may stand in one word with another, as in `-Bc4`.
_SWITCHES = "BDE"
_FORKING_POOLS = ("", "prefork", "processes", "celery.concurrency.prefork:TaskPool")
# Where apps keep their settings, in the working folder and in the app's package.
_SETTINGS_FILES = (
    *("celeryconfig.py", "celery_config.py", "config.py", "settings.py"),
    *("settings/__init__.py", "settings/base.py", "settings/production.py"),
)
# The module of settings that an app's source names, for celery itself or for Django.
_NAMED_MODULE = r"""(?:config_from_object\(|_(?:SETTINGS|CONFIG)_MODULE["']\]?\s*[,=])\s*["']([\w.]+)"""
# A setting in any of its spellings: worker_pool, Django's CELERY_WORKER_POOL, or the older CELERYD_POOL.
_SETTING = r"""^[^#\n]*(?:worker|celeryd)_{}["']?\]?(?:\s*:\s*(?:int|str))?\s*[=:]\s*([^\n,)}}#]*)"""
# The setting as a word of the command, as in `-- worker.concurrency=4` or `-- .concurrency=(int)4`.
_TYPED_CONCURRENCY = r"(?i)(?:worker)?[._]concurrency=(?:\(int\))?(.*)"
_AIRFLOW_SECTION = r"(?ms)^\[celery\](.*?)(?=^\[|\Z)"
# The file that Airflow writes explains every setting, and so is longer than a script.
_LONGEST_AIRFLOW_FILE = 1 << 20


class Unnumbered(Enum):
    """A size of the pool that is no plain number."""

    EACH_CPU_OF_THE_HOST = auto()
    EACH_CPU_OF_THE_LIMIT = auto()
    COMPUTED_BY_THE_APP = auto()


def starts_a_worker(program: Program) -> bool:
    return bool(pools_of(program))


def pools_of(program: Program) -> "list[WorkerPool]":
    """Return the pool of each worker that the command starts."""
    args = program.words[1:]
    if "--help" in args:
        return []
    if program.name == AIRFLOW and args[:2] == (CELERY, "worker"):
        return [_AirflowPool(program, args)]
    if program.name != CELERY:
        return []
    before, subcommand = _split_at_subcommand(args)
    if subcommand[:1] == ("worker",):
        return [WorkerPool(program, args)]
    words = [word for word in (*subcommand, *before) if word not in _FLAGS_OF_MULTI]  # in multi's own order
    if words[:2] in (["multi", "start"], ["multi", "restart"]):
        nodes = _args_of_nodes(words[2:])
        pools = {node: WorkerPool(program, node) for node in nodes}  # equal nodes read the app only once
        return [pools[node] for node in nodes]
    return []


class WorkerPool:
    """The pool of one worker, which runs with these arguments in the program's folder and environment."""

    default_size: int | Unnumbered = Unnumbered.EACH_CPU_OF_THE_HOST

    def __init__(self, program: Program, args: Sequence[str]) -> None:
        self.program = program
        self.args = args
        self.env = program.env

    def processes_on(self, machine: Machine) -> int:
        """Return the most processes that will run tasks on this machine, or 1 if only the app knows."""
        if self.size is Unnumbered.EACH_CPU_OF_THE_HOST:
            return machine.host_cpu_count or len(machine.all_cpus)
        if self.size is Unnumbered.EACH_CPU_OF_THE_LIMIT:
            return min(len(machine.allowed), math.ceil(machine.quota or len(machine.allowed)))
        return 1 if self.size is Unnumbered.COMPUTED_BY_THE_APP else self.size

    @cached_property
    def size(self) -> int | Unnumbered:
        """Return the pool's size, from the flags, their variables and the app's settings, in celery's own order."""
        pool = self.flag("pool")
        if pool in _FORKING_POOLS:
            pool = self._app_setting("pool") or ""
        if pool not in _FORKING_POOLS:  # threads, greenlets or a pool of the app's own
            return 1
        bounds = [natural(bound.strip()) or 0 for bound in self.flag("autoscale").split(",")]
        if max(bounds):
            return max(bounds)
        concurrency = self.flag("concurrency")
        if concurrency in ("", "0"):
            concurrency = self._app_setting("concurrency") or self._typed_concurrency() or "0"
        if concurrency in ("0", "None"):
            return self.default_size
        if concurrency.lower() == "auto":
            return Unnumbered.EACH_CPU_OF_THE_LIMIT
        return natural(concurrency) or Unnumbered.COMPUTED_BY_THE_APP

    def flag(self, name: str) -> str:
        """Return the value of a flag, or else that of its variable."""
        prefix = "CELERY_" if f"--{name}" in _GLOBAL_FLAGS else "CELERY_WORKER_"
        return _flag_value(self.args, name, _SHORT_FLAGS) or clean(self.env.get(prefix + name.upper(), ""))

    def _typed_concurrency(self) -> str:
        """Return the setting that the command gives. celery applies it too late to beat the app's, or to set a pool."""
        matches = (re.fullmatch(_TYPED_CONCURRENCY, word) for word in reversed(self.args))
        return next((found[1] for found in matches if found), "")

    def _app_setting(self, name: str) -> str | None:
        """Return what the app's source assigns to a setting of the worker. The launcher never runs that source."""
        pattern = re.compile(_SETTING.format(name), re.IGNORECASE | re.MULTILINE)
        values = {clean(value) or "computed" for text in self._app_sources for value in pattern.findall(text)}
        return "computed" if len(values) > 1 else next(iter(values), None)

    @cached_property
    def _app_sources(self) -> list[str]:
        """Return the texts of the app's module, of the settings that it names, and of the usual files of settings."""
        app = self.flag("app").partition(":")[0].replace(".", "/")
        package = app.rpartition("/")[0]
        named = (self.flag("config"), self.env.get("CELERY_CONFIG_MODULE"), self.env.get("DJANGO_SETTINGS_MODULE"))
        paths = _files_of([app, package, f"{app}/celery", *filter(None, named)])
        paths |= {f"{folder}/{name}" for folder in (".", app, package) for name in _SETTINGS_FILES}
        texts = self._texts_of(paths)
        in_the_source = [name for text in texts for name in re.findall(_NAMED_MODULE, text)]
        # The last part of such a name may be a class in the module.
        parents = [name.rpartition(".")[0] for name in in_the_source]
        return texts + self._texts_of(_files_of([*in_the_source, *parents]))

    def _texts_of(self, paths: set[str]) -> list[str]:
        """Return the texts of these files, in each folder that the app may be imported from."""
        roots = {self.flag("workdir") or ".", *filter(None, self.env.get("PYTHONPATH", "").split(":"))}
        texts = (head_of(self.program.path(f"{root}/{path}")) for root in roots for path in paths)
        return [text for text in texts if text]


class _AirflowPool(WorkerPool):
    """Airflow fills in each of these flags from its own settings, and passes it to celery."""

    default_size = 16

    def flag(self, name: str) -> str:
        key = name if name == "pool" else f"worker_{name}"
        typed = _flag_value(self.args, name, {"concurrency": "c", "autoscale": "a"})
        in_the_file = re.search(rf"(?mi)^[ \t]*{key}[ \t]*[=:](.*)", self._section)
        from_the_file = in_the_file[1] if in_the_file else ""
        return typed or clean(self.env.get(f"AIRFLOW__CELERY__{key.upper()}", from_the_file))

    def _app_setting(self, name: str) -> None:
        """Return nothing, since the app is Airflow's own."""

    @cached_property
    def _section(self) -> str:
        """Return the text of the `[celery]` section of airflow.cfg."""
        home = self.env.get("AIRFLOW_HOME", "~/airflow")
        path = self.env.get("AIRFLOW_CONFIG", f"{home}/airflow.cfg")
        if path.startswith("~/"):
            path = self.env.get("HOME", "") + path[1:]
        text = head_of(self.program.path(path), _LONGEST_AIRFLOW_FILE) or ""
        return "".join(re.findall(_AIRFLOW_SECTION, text))


def _args_of_nodes(args: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the flags that `celery multi` gives each node. A flag such as `-c:1,3` is only for the nodes it lists."""
    names = []
    options: list[list[str]] = []
    for before, word in zip(("", *args), args, strict=False):
        is_passed_through = bool(options) and options[-1][0] == "--"
        follows_a_short_flag = before.startswith("-") and not before.startswith("--")
        if word.startswith("-"):
            options.append(word.split("=", 1))
        elif follows_a_short_flag or is_passed_through:
            options[-1].append(word)
        else:
            names.append(word)
    if len(names) == 1 and (count := natural(names[0])):
        names = [""] * min(count, MOST_PLANNED)
    options.sort(key=lambda option: ":" in option[0])  # a node's own flag comes last, and so wins
    nodes = []
    for number, name in enumerate(names, start=1):
        words = []
        for spelling, *values in options:
            flag, _, listed = spelling.partition(":")
            if not listed or any(_means_node(item, name, number) for item in listed.split(",")):
                words += [flag, *values]
        nodes.append(tuple(words))
    return nodes


def _means_node(item: str, name: str, number: int) -> bool:
    """Return whether this item of a list is the node's name, its number or a range that holds its number."""
    first, _, last = item.partition("-")
    return item == name or (natural(first) or 0) <= number <= (natural(last or first) or 0)


def _files_of(modules: Sequence[str]) -> set[str]:
    return {module.replace(".", "/") + ending for module in modules for ending in (".py", "/__init__.py")}


def _split_at_subcommand(args: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Split the arguments before the first word that is neither a flag nor a flag's value."""
    for at, (before, word) in enumerate(zip(("", *args), args, strict=False)):
        if not word.startswith("-") and before not in _GLOBAL_FLAGS:
            return args[:at], args[at:]
    return args, ()


def _flag_value(args: Sequence[str], name: str, letters: Mapping[str, str]) -> str:
    """Return the last value of a flag as click reads it. `letters` has the flags' short spellings."""
    long_flag = f"--{name}"
    value = ""
    for word, following in zip(args, (*args[1:], ""), strict=False):
        if word == long_flag:
            value = following
        elif word.startswith(f"{long_flag}="):
            value = word.partition("=")[2]
        elif name in letters and (short := re.fullmatch(f"-[{_SWITCHES}]*{letters[name]}(.*)", word)):
            value = short[1] or following
    return clean(value)
