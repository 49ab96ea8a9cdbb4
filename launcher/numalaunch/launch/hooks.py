"""Leave the hooks in a command's environment, so that an engine's start comes back to the launcher."""

import shutil
import sys
from collections.abc import Mapping

from ..command import hooks
from ..engines.base import Engine
from ..engines.generic import default_counts
from ..engines.libraries import FOLLOWERS, READ_IN_PYTHON
from ..engines.pools import Pool
from ..engines.registry import STEMS
from ..system.launch_record import LaunchRecord, encoded
from .process import self_command

_LONGEST_RECORD = 1 << 15  # the kernel takes 128 KiB for one variable


def with_hooks(env: Mapping[str, str], engine: Engine, record: LaunchRecord) -> dict[str, str]:
    """The environment with each hook that is safe for this command."""
    hooked, scripts = dict(env), engine.scripts
    if sys.platform != "linux" or not sys.executable:
        return hooked
    pool = engine.name if isinstance(engine, Pool) and engine.recognises(engine.program) else ""
    was: hooks.Was = "nothing"
    if not hooks.why_site_is_withheld(scripts):
        was = hooks.what_site_stands_for(scripts, env)
        hooked["PYTHONPATH"] = ":".join(filter(None, (hooks.SITE, env.get("PYTHONPATH"))))
    # An engine that is planned already must not be handed over again. The hook knows a pool's start by itself.
    is_planned = engine.recognises(engine.program) and not pool
    stems = [stem for stem in STEMS if not (is_planned and stem in engine.programs)]
    # A shim for an absent program would make it seem installed, and a pool's own start is planned already.
    names = [name for name in stems if name != pool and env.get("PATH") and shutil.which(name, path=env["PATH"])]
    if shims := [f"{hooks.SHIMS}/{name}" for name in names if not hooks.why_shim_is_withheld(scripts, name)]:
        hooked["PATH"] = ":".join((*shims, env["PATH"]))
    if counts := default_counts(record.plan.env, engine):
        hooked[hooks.COUNTS] = ",".join(f"{name}={value}" for name, value in counts.items())
    if counts or pool:
        hooked[hooks.FOLLOWING] = ",".join(sorted(FOLLOWERS))
        hooked[hooks.VISIBLE] = ",".join(sorted(READ_IN_PYTHON))
    state = encoded(record)
    hooked[hooks.FILTER] = f"{','.join(stems)}:{was}:{pool}"
    hooked[hooks.LAUNCHER] = ":".join(self_command())
    hooked[hooks.RECORD] = state.hex() if len(state) <= _LONGEST_RECORD else ""
    return hooked
