"""When the watcher repairs, and when it restarts."""

import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

from live.samples import asleep, process, record, server
from numalaunch.live import watcher
from numalaunch.live.discovery import tree_of
from numalaunch.live.limits import Limits
from numalaunch.live.replan import recount, replan
from numalaunch.live.watcher import Schedule
from numalaunch.live.watcher_repair import History, RepairResult, history_name
from numalaunch.system.reader import LiveReader
from support.machines import LAPTOP, TWO_NODES

NODE_0 = TWO_NODES.but(cpuset="0-15")
VLLM = "vllm serve m"


def repairs(changes, seconds, *, finished=True, used=0.0):
    schedule, times = Schedule(0), []
    for now in range(seconds):
        if now in changes:
            schedule.changed(now)
        if schedule.repair_is_due(now, used):
            schedule.repaired(now, finished)
            times.append(now)
    return times


def test_a_burst_of_changes_is_repaired_once_and_endless_ones_now_and_then():
    assert repairs({3, 4, 5}, 60) == [7]
    assert repairs(range(30), 30) == [10, 21]


def test_an_unfinished_repair_waits_for_work_and_backs_off():
    assert repairs({0}, 60, finished=False) == [2]
    assert repairs({0}, 60, finished=False, used=1.0) == [2, 3, 5, 9, 17, 33]


@pytest.fixture
def signal_after(monkeypatch, tmp_path):
    """What ends a real process whose watcher is shown a new quota at some seconds, and is told that a restart helps."""
    state = SimpleNamespace(now=0, quota=1)
    limits = SimpleNamespace(
        sees_cgroup=True,
        read=lambda: Limits(None, None, state.quota),
        mark=lambda _: None,
        masks_were_wiped=lambda: False,
    )
    monkeypatch.setattr(watcher, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(watcher, "LimitReader", lambda _: limits)

    def watch(changes, seconds, *, restart):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
            tree = tree_of(LiveReader(), process.pid)
            result = RepairResult(["restart it"], restartable={tree: History("history", [tmp_path])})
            monkeypatch.setattr(watcher, "repair_servers", lambda *_: result)
            watching = watcher.Watcher(tree, 0.1, restart, lambda _: None)
            for state.now in range(seconds):
                state.quota += state.now in changes
                watching.tick(0.0)
        return -process.returncode

    return watch


@pytest.mark.parametrize(("restart", "received"), [(False, 0), (True, signal.SIGTERM)])
def test_only_a_watcher_that_may_restart_signals_the_server(signal_after, restart, received):
    assert signal_after({0}, 60, restart=restart) == received


@pytest.mark.parametrize("changes", [range(0, 60, 9), range(60)])
def test_there_is_no_restart_while_the_limits_still_change(signal_after, changes):
    assert signal_after(changes, 60, restart=True) == 0


@pytest.mark.parametrize("kind", ["link", "fifo", "foreign"])
def test_only_this_users_regular_file_is_a_history(tmp_path, kind):
    path, other = tmp_path / "name", tmp_path / "other"
    other.write_text(str(int(time.time())))
    if kind == "link":
        path.symlink_to(other)
    elif kind == "fifo":
        os.mkfifo(path)
    elif os.geteuid():
        pytest.skip("needs root")
    else:
        os.chown(other.rename(path), 2001, 2001)
    assert History("name", [tmp_path]).hold() == 10


def test_each_restart_lengthens_the_hold_while_either_folder_survives(tmp_path):
    folders = [tmp_path / "shm", tmp_path / "tmp"]
    history = History("name", folders)
    assert not history.add()
    for folder in folders:
        folder.mkdir()
    (folders[0] / "name").write_text(f"junk 17 {int(time.time()) - 90_000}")
    assert history.hold() == 10
    (folders[0] / "name").write_text(str(int(time.time()) - 900))
    assert (history.hold(), history.add()) == (600, True)
    (folders[0] / "name").unlink()
    assert history.hold() == 1200


def test_the_history_follows_a_server_into_its_next_container_and_not_to_another_replica():
    first, second = (record(LAPTOP, f"--replica {index}/2 app") for index in (0, 1))
    names = [history_name(f"3:cpuset:/kubepods/pod1/{letter * 64}", first) for letter in "ab"]
    assert names[0] == names[1] != history_name(f"3:cpuset:/kubepods/pod1/{'a' * 64}", second)


@pytest.mark.parametrize(
    ("then", "line", "now", "helps"),
    [
        (NODE_0, VLLM, NODE_0.but(cpuset="0-7"), True),
        (NODE_0, VLLM, NODE_0.but(quota=4), True),
        (NODE_0.but(cpuset="0-7"), VLLM, NODE_0, True),
        (LAPTOP.but(quota=4), "app", LAPTOP.but(quota=2), True),
        (NODE_0, VLLM, NODE_0.but(cpuset="16-31"), None),
        (NODE_0, VLLM, NODE_0.but(cpuset="0-14"), None),  # the reserve gives way
        (NODE_0.but(cpuset="0-14"), VLLM, NODE_0, None),  # one more thread is not worth it
        (LAPTOP.but(quota=2), "app", LAPTOP.but(quota=2, cpuset="0-3"), None),
        (NODE_0, f"{VLLM} -tp 2", NODE_0.but(cpuset="0"), False),  # it would not start
        (NODE_0, "llama-server -t 16", NODE_0.but(cpuset="0-3"), False),
    ],
)
def test_a_restart_is_advised_only_where_it_gives_a_better_count(then, line, now, helps):
    sample = server(now, process(asleep("0")), launch=record(then, line))
    advice = recount(sample, replan(sample))
    assert (advice and advice.restart_helps) == helps
