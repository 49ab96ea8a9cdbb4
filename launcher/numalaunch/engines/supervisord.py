"""supervisord, whose programs all inherit a thread count that is meant for one of them.

Only the user knows which of them compute, so the launcher warns and divides nothing.
"""

import configparser
import glob
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import dropwhile

from ..command.installation import Installation
from ..command.program import Program
from ..command.scripts import Scripts
from ..command.sources import statements, words_of
from ..command.wrappers import past_wrappers, see_through
from ..model.machine import Machine
from ..model.notes import Note, warning
from ..model.parsers import natural
from ..model.phrases import plural
from .celery_flags import AIRFLOW, CELERY, pools_of, starts_a_worker
from .flags import Flags
from .libraries import OPENMP

_PROGRAMS = ("supervisord", "supervisor.supervisord")
# What may stand in a shell's statement before its program.
_BEFORE_A_PROGRAM = re.compile(r"then|else|do|\w+=.*")
_CONFIG_FLAG = re.compile(r"-[nkts]*c(?P<short>.*)|--c(?:o\w*)(?:=(?P<long>.*))?")
_LOCAL_PLACES = ("supervisord.conf", "etc/supervisord.conf")
_SYSTEM_PLACES = ("/etc/supervisord.conf", "/etc/supervisor/supervisord.conf")
_EXPANSION = re.compile(r"%\((\w+)\)\d*[sd]")
_ASSIGNMENT = re.compile(r"""(\w+)=["']?([^,"'\s]*)""")
_WEB_POOLS = ("gunicorn", "uvicorn", "granian", "fastapi")
_OFF = ("false", "no", "off", "0")
# Programs that often run beside a server, and have no pool that a thread count sizes.
_HELPER = re.compile(
    r"nginx|httpd|apache2\w*|caddy|haproxy|traefik|envoy|redis-server|valkey-server|memcached|rabbitmq-server|postgres"
    r"|mysqld\w*|mariadbd|mongod|a?crond?|supercronic|sshd|r?syslog[\w-]*|php-fpm[\d.]*|tail|sleep|Xvfb|x11vnc|flower"
)


def shared_count_notes(
    scripts: Scripts, installation: Installation, machine: Machine, threads: int, cpus: int
) -> Iterator[Note]:
    """Warn if the command starts a supervisord with several processes whose threads together exceed the CPUs."""
    start = _start_of(scripts)
    path = _config_path(start, scripts.program, installation) if start else None
    if not path:
        return
    program = scripts.program
    try:
        config = _read_config(path, program.env)
    except (OSError, ValueError, configparser.Error):
        return  # supervisord itself says what is wrong with its file
    if OPENMP in config.get("supervisord", "environment", fallback=""):
        return
    sections = [config[name] for name in config.sections() if name.startswith(("program:", "fcgi-program:"))]
    copies = [(_copies(section, program.env), _workers(section, program, machine)) for section in sections]
    computing = [(count, workers) for count, workers in copies if count and workers]
    started = sum(count for count, _ in computing)
    ranks = sum(count * workers for count, workers in computing)
    if started > 1 and started * threads > cpus:
        yield warning(
            "count-not-divided",
            f"supervisord starts {started} programs, each with {threads} threads on the same {plural(cpus, 'CPU')}; "
            f"pass --ranks {ranks}, or the number of its processes that compute",
        )


def starts_supervisord(scripts: Scripts) -> bool:
    return bool(_start_of(scripts))


def _start_of(scripts: Scripts) -> Sequence[str]:
    """Return the words that start supervisord, in the command or in its shell script."""
    if scripts.program.name in _PROGRAMS:
        return scripts.program.words
    if not scripts.is_shell:
        return ()
    for statement in statements(scripts.text):
        for command in re.split("[&|]", statement):
            words = [scripts.files.expanded(word) for word in dropwhile(_BEFORE_A_PROGRAM.fullmatch, words_of(command))]
            program = past_wrappers(words, scripts.program.env)
            if program.name in _PROGRAMS:
                return program.words
    return ()


def _config_path(start: Sequence[str], program: Program, installation: Installation) -> str | None:
    """Return the file that supervisord will read: the one of -c, or else the first in its default places."""
    named = None
    for word, following in zip(start[1:], (*start[2:], ""), strict=False):
        if flag := _CONFIG_FLAG.fullmatch(word):
            named = flag["short"] or flag["long"] or following
    if named is not None:
        return program.path(named)
    places = list(_LOCAL_PLACES)
    if installation.live:
        prefix = os.path.dirname(os.path.dirname(program.which(start[0]) or ""))
        places = [os.path.join(prefix, place) for place in reversed(places)] + places + list(_SYSTEM_PLACES)
    return next(filter(os.path.exists, map(program.path, places)), None)


def _read_config(path: str, env: Mapping[str, str]) -> configparser.RawConfigParser:
    """Read the file and those that it includes, as supervisord does. A pipe is left for supervisord to read."""
    config = configparser.RawConfigParser(inline_comment_prefixes=(";", "#"), strict=False)
    config.read(filter(os.path.isfile, [path]), encoding="utf-8-sig")
    here = os.path.dirname(os.path.abspath(path))
    for pattern in _expanded(config.get("include", "files", fallback=""), env, here).split():
        included = sorted(glob.glob(os.path.join(here, pattern)))
        config.read(filter(os.path.isfile, included), encoding="utf-8-sig")
    return config


def _expanded(text: str, env: Mapping[str, str], here: str = "") -> str:
    """Fill in %(here)s and %(ENV_NAME)s."""
    values = {"here": here, **{f"ENV_{name}": value for name, value in env.items()}}
    return _EXPANSION.sub(lambda found: values.get(found[1], found[0]), text)


def _copies(section: configparser.SectionProxy, env: Mapping[str, str]) -> int:
    """Return how many copies of a program start by themselves."""
    if _expanded(section.get("autostart", ""), env).lower() in _OFF:
        return 0
    copies = natural(_expanded(section.get("numprocs", "1"), env))
    return 1 if copies is None else copies


def _workers(section: configparser.SectionProxy, supervisord: Program, machine: Machine) -> int:
    """Return how many processes of one copy may compute with the inherited count."""
    command = _expanded(section.get("command", ""), supervisord.env)
    own_variables = dict(_ASSIGNMENT.findall(_expanded(section.get("environment", ""), supervisord.env)))
    has_own_count = f"{OPENMP}=" in command or OPENMP in own_variables or "numalaunch" in command
    try:
        words = shlex.split(command)
    except ValueError:
        return 0
    if has_own_count or not words:
        return 0
    program = see_through(words, {**supervisord.env, **own_variables}, _is_known)
    folder = _expanded(section.get("directory", ""), supervisord.env)
    program = program._replace(cwd=supervisord.path(os.path.join(folder, program.cwd)))
    if starts_a_worker(program):
        return sum(pool.processes_on(machine) for pool in pools_of(program))
    if program.name in _WEB_POOLS:
        typed = Flags(program.words[1:], {"workers": "-w"}, prefixes=False).text("workers")
        return natural(typed or program.env.get("WEB_CONCURRENCY", "")) or 1
    is_celerys = program.name == CELERY or (program.name, *program.words[1:2]) == (AIRFLOW, CELERY)
    is_helper = is_celerys or _HELPER.fullmatch(program.name)
    return 0 if is_helper else 1


def _is_known(program: Program) -> bool:
    """Return whether this is a program to look for in a shell text."""
    return program.name in (CELERY, *_WEB_POOLS) or starts_a_worker(program)
