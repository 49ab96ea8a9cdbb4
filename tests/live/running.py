"""Start real processes to look at, and look at them through the command."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from numalaunch.system.cgroup import Cgroups
from numalaunch.system.reader import LiveReader
from support.cgroups import Cgroup
from support.lab import NUMALAUNCH, clean_env
from support.launcher import run

# Long enough for dozens of time slices, where a few spinning threads share a CPU. A later --interval overrides it.
BRIEFLY = ("--interval", "0.4")


def follows_remedy(*codes):
    """Mark a test that applies the printed remedy of these findings to a real process, and sees them gone."""

    def mark(test):
        test.remedies = codes
        return test

    return mark


def stand_in(*args):
    return [sys.executable, "-IS", Path(__file__).with_name("stand_in.py"), *args]


def launched(options, command):
    """Return the command behind the launcher. With no option it asks for counts, or it would leave no record."""
    options = options or "--engine generic"
    return [*NUMALAUNCH, *options.split(), "--quiet", "--", *command]


@contextlib.contextmanager
def running(command, **env):
    """The PID of a command that has printed its first line. Its whole process group ends with the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), env=clean_env(**env), start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Checked(dict):
    exit = None

    @property
    def codes(self):
        return [finding["code"] for finding in self["findings"]]

    def evidence(self, code):
        return next(finding["evidence"] for finding in self["findings"] if finding["code"] == code)

    def remedy(self, code):
        return next(finding["remedy"] for finding in self["findings"] if finding["code"] == code)

    def quoted(self, code):
        """The words of each command or setting that the remedy quotes."""
        return [shlex.split(text) for text in re.findall(r"`(.*?)`", self.remedy(code))]

    def variables(self, code):
        """The variables that the remedy names first."""
        return dict(word.split("=", 1) for word in self.quoted(code)[0])

    def run_remedy(self, code):
        """Run the numalaunch command that the remedy names first, and return its output."""
        program, *args = self.quoted(code)[0]
        assert program == "numalaunch"
        return " ".join(run(*args).stdout.split())

    @property
    def threads(self):
        return [t for server in self["servers"] for process in server["processes"] for t in process["threads"]]


def check(*args, **how):
    done = run("check", "--json", *args, check=False, **how)
    assert done.returncode in (0, 1) and not done.stderr, done.stderr
    report = Checked(json.loads(done.stdout))
    report.exit = done.returncode
    return report


def repin(*args, **how):
    return " ".join(run("repin", *args, **how).stdout.split())


def check_briefly(*args, **how):
    return check(*BRIEFLY, *args, **how)


def repin_briefly(*args, **how):
    return repin(*BRIEFLY, *args, **how)


def refusal(*args, **how):
    done = run(*args, check=False, **how)
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr


def masks(pid):
    """Each thread's CPUs in a process tree, from the kernel."""
    root = psutil.Process(pid)
    tree = [root, *root.children(recursive=True)]
    return {thread.id: sorted(os.sched_getaffinity(thread.id)) for process in tree for thread in process.threads()}


def until(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return value


def watcher_of(pid):
    """The process that watches this one, once it has started."""
    found = (each for each in psutil.process_iter(["name", "cmdline"]) if each.info["name"] == "numalaunch-wait")
    return next((each for each in found if str(pid) in (each.info["cmdline"] or ())), None)


@contextlib.contextmanager
def own_cpuset(cpus):
    """Make a child of this process's cpuset, on cgroup v1 or v2, for tests outside the guest."""
    unified, folders = Cgroups(LiveReader()).folders("cpuset")
    with contextlib.ExitStack() as undo:
        try:
            parent = Path(folders[0])
            if unified:
                undo.enter_context(cpuset_controller_below(parent))
            group = Cgroup(Path(tempfile.mkdtemp(prefix="numalaunch-test-", dir=parent)))
        except (OSError, IndexError):
            pytest.skip("needs root, and a cpuset controller that it may write to")
        undo.callback(_remove_once_empty, group)
        group.set(mems=None if unified else (parent / "cpuset.mems").read_text(), cpus=",".join(map(str, cpus)))
        yield group


@contextlib.contextmanager
def cpuset_controller_below(parent):
    """Give a cgroup v2's children the cpuset controller for a while, and then leave that cgroup as it was."""
    control = parent / "cgroup.subtree_control"
    if "cpuset" in control.read_text().split():
        yield
        return
    control.write_text("+cpuset")
    try:
        yield
    finally:
        control.write_text("-cpuset")


def _remove_once_empty(group):
    until(lambda: not (group.path / "cgroup.procs").read_text())
    group.path.rmdir()
