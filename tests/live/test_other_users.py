"""Launch records in folders that everyone can write to: whose count, and what a bad one costs."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from live.samples import COUNTED, record
from numalaunch.live.check import check, check_all
from numalaunch.live.discovery import sole_tree
from numalaunch.model.codec import MemoryBudget
from numalaunch.system import launch_record
from numalaunch.system.launch_record import DamagedRecord
from numalaunch.system.reader import LiveReader
from support.machines import LAPTOP

USER, STRANGER = 2001, 2002
LAUNCH = record(LAPTOP, COUNTED)
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Start a process with a record in folders of the test's own, and give its PID and that file."""
    folders = [tmp_path / "shm", tmp_path / "tmp"]
    for folder in folders:
        folder.mkdir()
    monkeypatch.setattr(launch_record, "FOLDERS", tuple(map(str, folders)))
    with contextlib.ExitStack() as held:

        def started(user=None):
            process = held.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=user))
            path = Path(launch_record.write(LAUNCH._replace(pid=process.pid)))
            if user:
                os.chown(path, user, -1)
            return process.pid, path

        yield started


def edit(path, **plan):
    document = json.loads(path.read_text())
    document["plan"].update(plan)
    document["workload"]["ranks"] = len(document["plan"]["ranks"])
    path.write_text(json.dumps(document))


def give_ranks(path, cpus, count):
    edit(path, ranks=[{"cpus": cpus, "store": "", "reserved": "", "nodes": "", "threads": 1, "device": ""}] * count)


def hostile_option(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "options": {"\x1b[2J\n" * 9000: 1}}))


DAMAGES = {
    "sparse": lambda path: os.truncate(path, 1 << 36),
    "wide lists": lambda path: give_ranks(path, "0-65535", 14),
    "many ranks": lambda path: give_ranks(path, "0-999", 4000),
    "long name": lambda path: edit(path, engine="x" * 9000),
    "escape in a name": lambda path: edit(path, engine="\x1b[2J"),
    "escape in a key": hostile_option,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_bad_record_costs_only_its_own_row(start, damage):
    (healthy, _), (bad, path) = start(), start()
    DAMAGES[damage](path)
    for report in (check_all(0.1), check([], 0.1)):
        assert healthy in [server.pid for server in report.servers]
        reason = report.unseen[bad]
        assert "is damaged" in reason and reason.isprintable() and len(reason) < 500


@pytest.mark.parametrize("kind", ["fifo", "folder", "symlink", "hard link"])
def test_only_a_regular_file_with_one_name_is_a_record(start, tmp_path, kind):
    pid, path = start()
    elsewhere = path.rename(tmp_path / "elsewhere")
    make = {
        "fifo": lambda: os.mkfifo(path),
        "folder": path.mkdir,
        "symlink": lambda: path.symlink_to(elsewhere),
        "hard link": lambda: path.hardlink_to(elsewhere),
    }
    make[kind]()
    assert (launch_record.record_of(pid), launch_record.launched_pids()) == (None, [])


def test_large_records_share_one_budget_and_ordinary_ones_need_none(start):
    (first, first_path), (second, second_path), (ordinary, _) = start(), start(), start()
    for path in (first_path, second_path):
        give_ranks(path, "0-65535", 1)
    budget = MemoryBudget(6 << 20)
    assert launch_record.record_of(first, shared=budget)
    with pytest.raises(DamagedRecord, match="too much memory"):
        launch_record.record_of(second, shared=budget)
    assert launch_record.record_of(ordinary, shared=MemoryBudget(0))


def test_a_crowded_folder_hides_no_record(start, monkeypatch):
    monkeypatch.setattr(launch_record, "_MAX_NAMES", 10)
    first, path = start()
    for number in range(2000):
        path.with_name(f"{path.name}{number}").touch()
    second, _ = start()
    assert launch_record.launched_pids() == sorted([first, second])
    assert len(os.listdir(path.parent)) > 1990  # the launch did not stay to sweep them all


@as_root
def test_a_strangers_file_is_no_record_and_hides_none(start, tmp_path):
    pid, path = start(USER)
    stored = path.read_bytes()
    os.chown(path, STRANGER, -1)
    assert (launch_record.record_of(pid), launch_record.record_owners()) == (None, {})
    (tmp_path / "tmp" / path.name).write_bytes(stored)
    assert launch_record.record_of(pid).plan.engine == "generic"


@as_root
def test_a_launch_and_a_plain_repin_pass_over_other_users_servers(start, monkeypatch):
    (roots, _), (users, _), _ = start(), start(USER), start(STRANGER)
    assert (launch_record.launched_pids(), sole_tree(LiveReader(), []).pid) == ([roots], roots)
    monkeypatch.setattr(os, "geteuid", lambda: USER)
    assert sole_tree(LiveReader(), []).pid == users


@as_root
def test_a_users_record_says_nothing_of_roots_process_below_it(start):
    program = (
        f"import os, subprocess; c = subprocess.Popen(['cat']); os.setuid({USER}); print(c.pid, flush=True); c.wait()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        path = launch_record.write(LAUNCH._replace(pid=parent.pid))
        assert launch_record.find(child).pid == parent.pid
        os.chown(path, USER, -1)
        assert (launch_record.find(parent.pid).pid, launch_record.find(child)) == (parent.pid, None)
