"""How many processes a celery worker starts, from its flags, their variables and its app's settings."""

import math
import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import cached_property

from ..command.program import Program, head_of
from ..model.machine import Machine
from ..model.parsers import clean, natural

CELERY = "celery"
# The flags that may stand before the subcommand and take a value.
_GLOBAL_FLAGS = ("-A", "--app", "-b", "--broker", "--result-backend", "--loader", "--config", "--workdir")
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
_NAMED_MODULE = re.compile(r"""(?:config_from_object\(|_(?:SETTINGS|CONFIG)_MODULE["']\]?\s*[,=])\s*["']([\w.]+)""")
# A setting in any of its spellings: worker_pool, Django's CELERY_WORKER_POOL, or the older CELERYD_POOL.
_SETTING = r"""^[^#\n]*(?:worker|celeryd)_{}["']?\]?(?:\s*:\s*(?:int|str))?\s*[=:]\s*([^\n,)}}#]*)"""


class Unnumbered(Enum):
    """A size of the pool that is no plain number."""

    EACH_CPU_OF_THE_HOST = auto()
    EACH_CPU_OF_THE_LIMIT = auto()
    COMPUTED_BY_THE_APP = auto()


def starts_a_worker(program: Program) -> bool:
    return program.name == CELERY and _subcommand(program.words[1:]) == "worker"


class WorkerPool:
    """The pool of one `celery worker` command."""

    def __init__(self, program: Program) -> None:
        self.program = program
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
        if not starts_a_worker(self.program):
            return 1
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
            concurrency = self._app_setting("concurrency") or "0"
        if concurrency in ("0", "None"):
            return Unnumbered.EACH_CPU_OF_THE_HOST
        if concurrency.lower() == "auto":
            return Unnumbered.EACH_CPU_OF_THE_LIMIT
        return natural(concurrency) or Unnumbered.COMPUTED_BY_THE_APP

    def flag(self, name: str) -> str:
        return _flag_value(self.program.words[1:], self.env, name)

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
        in_the_source = [name for text in texts for name in _NAMED_MODULE.findall(text)]
        # The last part of such a name may be a class in the module.
        parents = [name.rpartition(".")[0] for name in in_the_source]
        return texts + self._texts_of(_files_of([*in_the_source, *parents]))

    def _texts_of(self, paths: set[str]) -> list[str]:
        """Return the texts of these files, in each folder that the app may be imported from."""
        roots = {self.flag("workdir") or ".", *filter(None, self.env.get("PYTHONPATH", "").split(":"))}
        texts = (head_of(self.program.path(f"{root}/{path}")) for root in roots for path in paths)
        return [text for text in texts if text]


def _files_of(modules: Sequence[str]) -> set[str]:
    return {module.replace(".", "/") + ending for module in modules for ending in (".py", "/__init__.py")}


def _subcommand(args: Sequence[str]) -> str:
    """Return the first word that is neither a flag nor a flag's value."""
    for before, word in zip(("", *args), args, strict=False):
        if not word.startswith("-") and before not in _GLOBAL_FLAGS:
            return word
    return ""


def _flag_value(args: Sequence[str], env: Mapping[str, str], name: str) -> str:
    """Return the last value of a flag as click reads it, or else that of its variable."""
    long_flag = f"--{name}"
    prefix = "CELERY_" if long_flag in _GLOBAL_FLAGS else "CELERY_WORKER_"
    value = env.get(prefix + name.upper(), "")
    for word, following in zip(args, (*args[1:], ""), strict=False):
        if word == long_flag:
            value = following
        elif word.startswith(f"{long_flag}="):
            value = word.partition("=")[2]
        elif name in _SHORT_FLAGS and (short := re.fullmatch(f"-[{_SWITCHES}]*{_SHORT_FLAGS[name]}(.*)", word)):
            value = short[1] or following
    return clean(value)
