"""Drive the `numalaunch` command from outside, as a user does."""

import ast
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass

from support import witness
from support.lab import NUMALAUNCH, clean_env

WITNESS = [sys.executable, "-I", "-S", witness.__file__]


def cpu_ids(text):
    """A kernel list as sorted numbers. The launcher's own parser is not used to judge its output."""
    bounds = (part.split("-") for part in text.split(",") if part)
    return sorted(cpu for ends in bounds for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def run(*args, env=None, prefix=(), check=True):
    """Run numalaunch behind `prefix` (taskset, a cgroup), with `env` added to a clean environment."""
    command = [*map(str, prefix), *NUMALAUNCH, *map(str, args)]
    done = subprocess.run(command, env=clean_env(**env or {}), capture_output=True, text=True, timeout=300)
    assert not check or done.returncode == 0, done.stderr
    return done


def plan(*args, **how):
    return json.loads(run("plan", "--json", *args, **how).stdout)


def planned_env(plan, inherited=None):
    """The environment that the plan leaves a server with."""
    return {name: value for name, value in ((inherited or {}) | plan["env"]).items() if value is not None}


@dataclass(frozen=True)
class Seen:
    """What a launched process found: its mask, memory policy, pages by node and environment, and the launcher's log."""

    cpus: str
    policy: str
    pages: dict
    env: dict
    log: str


def observe(*options, command=WITNESS, **how):
    done = run(*options, "--", *command, **how)
    return Seen(**ast.literal_eval(done.stdout), log=done.stderr)


def install_stand_in(prefix, program, *distributions):
    """Make an installation whose `program` is the witness and whose `distributions` are (name, version) pairs.

    Returns the environment that puts it first on PATH.
    """
    (prefix / "bin").mkdir(parents=True)
    script = prefix / "bin" / program
    script.write_text(f"#!/bin/sh\nexec {shlex.join(WITNESS)}\n")
    script.chmod(0o755)
    for name, version in distributions:
        folder = prefix / "lib/python3.12/site-packages" / f"{name}-{version}.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return {"PATH": f"{prefix / 'bin'}:{os.environ['PATH']}"}
