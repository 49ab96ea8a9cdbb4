"""A server that is launched with a watcher cannot tell."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from live.running import check, launched, running, stand_in, until, watcher_of
from support.lab import NUMALAUNCH, need_cpus, need_program
from support.starts import Folder


def block_children():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])


def ignore_children():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)


@pytest.mark.parametrize("prepare", [block_children, ignore_children])
def test_it_gains_no_child_descriptor_or_signal_and_a_short_run_gives_no_error(prepare):
    code = (
        "import os; print([line for line in open('/proc/self/status') if line[3:6] in ('Pnd', 'Blk', 'Ign')],"
        " os.listdir('/proc/self/fd'), open('/proc/thread-self/children').read())"
    )
    plain, watched = (
        subprocess.run(launched(options, [sys.executable, "-ISc", code]), capture_output=True, preexec_fn=prepare)
        for options in ("", "--watch repin")
    )
    assert (watched.stdout, watched.stderr, watched.returncode) == (plain.stdout, b"", 0) and plain.stdout


def test_the_watchers_death_leaves_the_server_and_the_servers_ends_the_watcher():
    need_cpus(1)
    command = launched("--watch restart", stand_in())
    with running(command) as first, running(command) as second:
        killed, other = until(lambda: watcher_of(first)), until(lambda: watcher_of(second))
        killed.kill()
        os.kill(second, signal.SIGKILL)
        until(lambda: not watcher_of(first) and not watcher_of(second))
        assert psutil.Process(first).status() != psutil.STATUS_ZOMBIE and other.pid != killed.pid


@pytest.mark.engine
@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="needs root")
def test_at_pid_1_from_the_zipapp_it_runs_and_is_no_part_of_the_server(zipapp):
    unshare = [need_program("unshare", "apt-get install util-linux"), "--pid", "--kill-child", "--mount-proc"]
    with running([*unshare, sys.executable, "-I", zipapp, "--watch", "repin", "--", *stand_in()]) as outside:
        (server,) = psutil.Process(outside).children()
        until(lambda: [child.name() for child in server.children()] == ["numalaunch-wait"])
        (seen,) = check("--interval", "0.1", server.pid)["servers"]
    assert [process["pid"] for process in seen["processes"]] == [server.pid]


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="needs root")
def test_a_pid_1_whose_script_execs_the_engine_keeps_its_one_watcher(tmp_path):
    """A second would end at once, and PID 1 would get its SIGCHLD."""
    children = f"#!{sys.executable}\nprint(len(open('/proc/1/task/1/children').read().split()))"
    folder = Folder(tmp_path, {"start.sh": "#!/bin/sh\nexec llama-server", "bin/llama-server": children})
    unshare = [need_program("unshare", "apt-get install util-linux"), "--pid", "--kill-child", "--mount-proc"]
    got = folder.launched(["./start.sh"], options="--watch repin", launcher=[*unshare, *NUMALAUNCH])
    assert (got.output, "llamacpp rank 0" in got.log) == ("1\n", True)
