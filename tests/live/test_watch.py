"""The watcher on real processes, in a real cpuset that the test resizes."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from live.running import launched, masks, own_cpuset, refusal, running, stand_in, until, watcher_of
from numalaunch.live.claims import is_claimed
from support.lab import NUMALAUNCH, need_cpus


@pytest.fixture
def cpus():
    return need_cpus(2)[:2]


@contextlib.contextmanager
def watching(pid, *options):
    """The watcher's process, and a function that reads its log."""
    with tempfile.NamedTemporaryFile() as log:
        command = [*NUMALAUNCH, "repin", str(pid), "--watch", "--interval", "0.4", *options]
        with subprocess.Popen(command, stderr=log) as process:
            try:
                read = Path(log.name).read_text
                until(lambda: f"watching process {pid}" in read())
                yield process, read
            finally:
                process.terminate()


def test_a_server_has_one_watcher_which_ends_with_it(cpus):
    with running(stand_in()) as pid, watching(pid) as (watcher, _):
        assert "has a watcher already" in refusal("repin", pid, "--watch")
        os.kill(pid, signal.SIGKILL)
        assert watcher.wait(60) == 0


def test_a_part_of_a_watched_server_gets_no_second_watcher():
    with running(launched("", stand_in("--child", "--sleepers 1"))) as pid, watching(pid):
        assert "has a watcher already" in refusal("repin", psutil.Process(pid).children()[0].pid, "--watch")


def test_a_launch_inside_a_watched_script_takes_its_watchers_place_and_hands_it_back():
    inner = shlex.join(map(str, launched("--watch repin", stand_in())))
    with running(launched("--watch repin", ["sh", "-c", f"{inner}; read line"])) as script:
        (server,) = psutil.Process(script).children()
        watcher = until(lambda: watcher_of(server.pid))
        until(lambda: is_claimed(server.pid) and not is_claimed(script) and not watcher_of(script))
        server.kill()
        until(lambda: is_claimed(script))
        assert watcher.is_running()
    until(lambda: not watcher_of(server.pid))


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_users_locks_do_not_keep_a_watcher_away():
    with running(stand_in()) as pid:
        folders = " ".join(f"/proc/{pid}/{name}" for name in ("", "task", "fd", f"task/{pid}/fd"))
        script = f"exec 3<&0 2>/dev/null; for f in {folders}; do flock $f cat <&3 & done; echo ready; wait"
        with running(["setpriv", "--reuid=2001", "sh", "-c", script]), watching(pid) as (watcher, _):
            assert watcher.poll() is None


@pytest.mark.engine
def test_a_share_follows_a_shrink_and_returns(cpus):
    with own_cpuset(cpus) as group, running(group.wrap(launched("--replica 1/2", stand_in("--sleepers", 3)))) as pid:
        before = masks(pid)
        with watching(pid) as (_, log):
            group.set(cpus=cpus[0])
            until(lambda: "recorded the new plan" in log())
            group.set(cpus=f"{cpus[0]},{cpus[1]}")
            until(lambda: log().count("recorded the new plan") == 2)
        assert masks(pid) == before


@pytest.mark.engine
def test_a_server_that_was_idle_gets_its_cores_once_it_works(cpus):
    command = launched("--engine openmp --threads-per-core 2", stand_in("--spin", *cpus))
    with own_cpuset(cpus) as group, running(group.wrap(command)) as pid, watching(pid) as (_, log):
        os.kill(pid, signal.SIGSTOP)
        group.set(cpus=cpus[0])
        until(lambda: "only a new thread count can help: the server has 2 threads and room for 1" in log())
        group.set(cpus=f"{cpus[0]},{cpus[1]}")
        until(lambda: log().count("recorded the new plan") == 2)
        os.kill(pid, signal.SIGCONT)
        until(lambda: sorted(masks(pid).values()) == [[cpus[0]], cpus, [cpus[1]]])


@pytest.mark.engine
def test_a_restart_is_graceful_and_is_not_repeated_for_the_next_server(cpus):
    command = launched("--threads-per-core 2", stand_in())
    with own_cpuset(cpus) as group:
        with running(group.wrap(command)) as pid, watching(pid, "--restart"):
            group.set(cpus=cpus[0])
            ended = until(lambda: os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG))
            assert (ended.si_code, ended.si_status) == (os.CLD_KILLED, signal.SIGTERM)
        with running(group.wrap(command)) as pid, watching(pid, "--restart") as (_, log):
            group.set(cpus=f"{cpus[0]},{cpus[1]}")
            until(lambda: "once the limits have held for 600 s" in log())
            assert psutil.Process(pid).status() == psutil.STATUS_SLEEPING


def test_only_a_launched_server_is_restarted(cpus):
    with running(stand_in()) as pid:
        assert "which numalaunch did not start" in refusal("repin", pid, "--watch", "--restart")
