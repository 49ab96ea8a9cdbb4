"""Run Python code that calls `numalaunch.place` in a process of its own, on two real CPUs."""

import ast
import subprocess
import sys
import textwrap

from support.lab import ROOT, clean_env, need_cpus

PRELUDE = """
import os, sys, threading
import numalaunch

FIRST = min(os.sched_getaffinity(0))
SECOND = max(os.sched_getaffinity(0))


def masks():
    return sorted({tuple(sorted(os.sched_getaffinity(int(thread)))) for thread in os.listdir("/proc/self/task")})


def policy():
    return open("/proc/thread-self/numa_maps").readline().split()[1]


def late(plan):
    return [f"{note.level}: {note.message}" for note in plan.notes if note.code == "too-late"]


def idle_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


def two_cpus():
    """Two CPUs, from the ends so that they are on different cores."""
    cpus = need_cpus(2)
    return cpus[0], cpus[-1]


def on_two_cpus():
    return ["taskset", "-c", "{},{}".format(*two_cpus())]


def importable():
    """The variable under which another environment's Python imports this checkout."""
    return {"PYTHONPATH": f"{ROOT / 'launcher'}:{ROOT / 'native'}"}


def printed(folder, code, **how):
    """The value that the code prints last."""
    return ast.literal_eval(finished(folder, code, **how).splitlines()[-1])


def finished(folder, code, python=sys.executable, env=None, prefix=()):
    """The output of the code, which must succeed."""
    script = folder / "job.py"
    script.write_text(PRELUDE + textwrap.dedent(code))
    command = [*on_two_cpus(), *prefix, python, script]
    env = clean_env(NUMALAUNCH_DEVICE="cpu") | importable() | (env or {})
    done = subprocess.run(list(map(str, command)), env=env, cwd=folder, capture_output=True, text=True, timeout=570)
    assert done.returncode == 0, done.stderr
    return done.stdout
