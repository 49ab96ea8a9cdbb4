"""Leave the hooks in a command's environment, so that an engine's start comes back to the launcher."""

import sys
from collections.abc import Iterable, Mapping

from ..command import hook_variables, hooks, pythonpath
from ..command.program import find_program
from ..command.scripts import Scripts
from ..engines.base import Engine
from ..engines.generic import default_counts
from ..engines.libraries import FOLLOWERS, READ_IN_PYTHON
from ..engines.pools import Pool
from ..engines.registry import STEMS
from ..engines.steady_heap import libraries_that_may_churn
from ..model.machine import Machine
from ..model.options import Options
from ..system.launch_record import LaunchRecord, encoded
from .process import self_command

_LONGEST_RECORD = 1 << 15  # the kernel takes 128 KiB for one variable


def with_hooks(
    env: Mapping[str, str], engine: Engine, record: LaunchRecord, options: Options, machine: Machine
) -> dict[str, str]:
    """Return the environment with each hook that can serve this command and is safe for it."""
    if sys.platform != "linux" or not sys.executable:
        return dict(env)
    scripts = engine.scripts
    pool = engine.name if isinstance(engine, Pool) and engine.recognises(engine.program) else ""
    # An engine that is planned already must not be handed over again. The hook knows a pool's start by itself.
    is_planned = engine.recognises(engine.program) and not pool
    stems = [stem for stem in STEMS if not (is_planned and stem in engine.programs)]
    # A count that a script assigns is the script's, even where its value is ours. No hook hides it or takes it back.
    counts = default_counts(record.plan.env, engine)
    assigned = set(filter(scripts.may_assign, counts))
    kept = counts if _is_divided_among_programs(scripts, record) else assigned
    env_before = {name: value for name, value in record.env_before.items() if name not in kept}
    lists = {
        hook_variables.LAUNCHER: self_command(),
        hook_variables.ENGINES: stems,
        hook_variables.POOL: [pool],
        hook_variables.COUNTS: [f"{name}={value}" for name, value in counts.items() if name not in assigned],
        hook_variables.RECORD: _record_words(record._replace(env_before=env_before)),
    }
    if counts or pool:
        lists[hook_variables.FOLLOWING] = sorted(FOLLOWERS)
        lists[hook_variables.VISIBLE] = sorted(READ_IN_PYTHON)
    if counts:
        libraries = libraries_that_may_churn(engine, counts, options, machine)
        lists[hook_variables.HEAP] = [f"{library.module}={library.variable}" for library in libraries]
    hooked = dict(env)
    is_of_no_use = pool and hooks.why_python_is_too_old(scripts)
    if not is_of_no_use and not hooks.why_site_is_withheld(scripts):
        hooked["PYTHONPATH"] = ":".join(filter(None, (hooks.SITE, env.get("PYTHONPATH"))))
        lists[hook_variables.PYTHONPATH] = _pythonpath_words(scripts, env)
    if shims := _shim_folders(scripts, env, [stem for stem in stems if stem != pool]):
        hooked["PATH"] = ":".join((*shims, env["PATH"]))
    return hooked | hook_variables.joined(lists)


def _is_divided_among_programs(scripts: Scripts, record: LaunchRecord) -> bool:
    """Say whether --ranks counts a supervisord's processes. Its counts then also bound a pool that is planned later."""
    if "ranks" not in record.options or "supervisord" not in scripts.text:
        return False
    from ..engines.supervisord import starts_supervisord  # only its launch needs configparser

    return starts_supervisord(scripts)


def _shim_folders(scripts: Scripts, env: Mapping[str, str], programs: Iterable[str]) -> list[str]:
    """Return the folders of these programs' shims. An absent program gets none, which would make it seem installed."""
    if not env.get("PATH"):
        return []
    names = [name for name in programs if find_program(name, env["PATH"])]
    return [f"{hooks.SHIMS}/{name}" for name in names if not hooks.why_shim_is_withheld(scripts, name)]


def _pythonpath_words(scripts: Scripts, env: Mapping[str, str]) -> list[str]:
    """Return what the hooks must know to take our folder out of PYTHONPATH again."""
    if env.get("PYTHONPATH"):
        return []
    words = []
    if "PYTHONPATH" in env:
        words.append(hook_variables.WAS_EMPTY)
    if pythonpath.Use.EXTENDS in pythonpath.uses_in(scripts):
        words.append(hook_variables.EMPTY_ENTRY)
    return words


def _record_words(record: LaunchRecord) -> list[str]:
    """Return the record as one word, or none if it is so long that an inner launch must read its file."""
    data = encoded(record)
    return [data.hex()] if len(data) <= _LONGEST_RECORD else []
