"""How workers get their shares, on a stand-in that forks as gunicorn does. tests/real_engines has the real pools."""

import ast
import importlib
import os
import shlex
import subprocess
import sys

import pytest

from numalaunch.command.hooks import SITE
from numalaunch.system import launch_record
from numalaunch.system.reader import LiveReader
from numalaunch.system.tasks import read_stat
from support.lab import NUMALAUNCH, need_cpus
from support.machines import ids
from support.starts import Folder

ARBITER = """
import os

class Arbiter:
    num_workers = 2

    def spawn_worker(self):
        done, report = os.pipe()
        if not (pid := os.fork()):
            with open("/proc/self/stat") as file:
                children_faults = int(file.read().split()[10])
            seen = sorted(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"], children_faults
            os.write(1, f"{(os.getpid(), *seen)}\\n".encode())
            os.close(report)
            os.close(self.living)
            os.read(self.alive, 1)
            os._exit(0)
        os.close(report)
        os.read(done, 1)
        return pid

    def kill(self, pid):
        os.kill(pid, 15)

def run(steps):
    arbiter = Arbiter()
    arbiter.alive, arbiter.living = os.pipe()
    exec(steps, {"os": os, "arbiter": arbiter, "spawn": arbiter.spawn_worker})
"""


@pytest.fixture
def cpus():
    return need_cpus(2)[:2]


@pytest.fixture
def pool(tmp_path, cpus):
    """Run these steps in the master. It gives the log, and what each worker saw."""

    def run(steps, options=""):
        main = f"#!{sys.executable}\nimport sys; sys.path.append('.')\nfrom gunicorn.arbiter import run\nrun({steps!r})"
        folder = Folder(tmp_path, {"gunicorn/arbiter.py": ARBITER, "gunicorn/__init__.py": "", "bin/gunicorn": main})
        got = folder.launched(["gunicorn", "-w", "2", "app"], options=f"--cpus {cpus[0]},{cpus[1]} {options}")
        assert got.status == 0, got.log
        return list(map(ast.literal_eval, got.output.splitlines())), got.log

    return run


def test_a_worker_starts_no_process_and_logs_what_it_applied(pool, cpus):
    workers, log = pool("spawn(); pid = spawn(); os.kill(pid, 9); os.waitpid(pid, 0); spawn()")
    assert [seen[1:] for seen in workers] == [([cpus[index]], "1", 0) for index in (0, 1, 1)]
    claims = [line for line in log.splitlines() if " rank " in line]
    assert claims == [
        f"numalaunch: gunicorn rank {cpus.index(cpu)}: thread variables at 1 on CPUs {cpu}, worker {pid}"
        for pid, [cpu], _, _ in workers
    ]


def test_a_worker_without_a_share_makes_none_seem_taken(pool, cpus):
    one_more = "arbiter.num_workers = 3; spawn(); arbiter.num_workers = 2"
    workers, _ = pool(f"spawn(); pid = spawn(); {one_more}; os.kill(pid, 9); os.waitpid(pid, 0); spawn()")
    assert [seen[1] for seen in workers] == [[cpus[0]], [cpus[1]], cpus, [cpus[0]]]


def test_the_launch_claims_no_share_that_no_worker_took(pool):
    assert " rank " not in pool("pass")[1]


def test_the_launcher_is_asked_once(pool, cpus):
    workers, _ = pool("spawn(); os.environ['_NUMALAUNCH_HOOK_LAUNCHER'] = '/absent'; spawn()")
    assert [seen[1] for seen in workers] == [[cpu] for cpu in cpus]


@pytest.mark.parametrize("launcher", ["/absent", "/bin/true", "/bin/sh:-c:exec sleep 600"])
def test_workers_start_with_one_warning_where_the_launcher_does_not_answer(pool, cpus, launcher):
    impatient = "__import__('sys').modules['_numalaunch_hook']._WAIT_MS = 200"
    workers, log = pool(f"{impatient}; os.environ['_NUMALAUNCH_HOOK_LAUNCHER'] = {launcher!r}; spawn(); spawn()")
    assert ([seen[1] for seen in workers], log.count("[binding-bypassed]"), " rank " in log) == ([cpus] * 2, 1, False)


def test_a_share_that_the_kernel_does_not_hold_is_a_warning_and_no_claim(pool):
    _, log = pool("os.sched_setaffinity = lambda *_: None; spawn()")
    assert ("[binding-bypassed]" in log, " rank " in log) == (True, False)


def test_a_lock_on_the_masters_folder_stalls_no_worker(pool):
    lock = "import fcntl; fcntl.flock(os.open(f'/proc/{os.getpid()}', os.O_RDONLY), fcntl.LOCK_EX)"
    assert len(pool(f"{lock}; spawn(); spawn()")[0]) == 2


def test_another_fork_of_the_master_gets_no_share(pool, cpus):
    workers, _ = pool("os.fork() or (print((0, sorted(os.sched_getaffinity(0))), flush=True), os._exit(0)); os.wait()")
    assert workers == [(0, cpus)]


def test_a_daemon_gets_a_record_of_its_own(pool):
    steps = """
import time
from numalaunch.system import launch_record
first = os.getpid()
if os.fork():
    os._exit(0)
while os.getppid() == first:
    time.sleep(0.01)
spawn()
record = launch_record.record_of(os.getpid())
print((record.plan.engine, len(record.plan.ranks), record.options["pin"]), flush=True)
"""
    assert pool(steps)[0][-1] == ("gunicorn", 2, "always")


@pytest.mark.parametrize(
    ("oldest_first", "share"),
    [
        ("0-7", 0),  # a helper that has the master's mask
        ("4-5 0-1 6-7", 1),
        ("4-5 0-1 6-7 2-3", 2),
        ("4-5 0-1 6-7 2-3 4-5 0", 3),  # in a reload, and OpenMP has narrowed one
    ],
)
def test_a_new_worker_takes_the_free_share_or_the_oldest_workers(monkeypatch, oldest_first, share):
    monkeypatch.syspath_prepend(SITE)
    free_share = importlib.import_module("_numalaunch_pool").free_share
    shares = [set(ids(cpus)) for cpus in ("0-1", "2-3", "4-5", "6-7")]
    assert free_share(shares, [set(ids(mask)) for mask in oldest_first.split()]) == share


SHOW_MASK = "print((0, sorted(os.sched_getaffinity(first))), flush=True)"


@pytest.mark.parametrize("change", ["arbiter.num_workers = 1; arbiter.kill(last)", "arbiter.num_workers = 3; spawn()"])
def test_running_workers_get_the_whole_mask_back_when_their_number_changes(pool, cpus, change):
    workers, _ = pool(f"first = spawn(); last = spawn(); {change}; {SHOW_MASK}")
    assert (workers[0][1], workers[-1][1]) == ([cpus[0]], cpus)


def test_a_signal_alone_changes_no_mask(pool, cpus):
    workers, _ = pool(f"first = spawn(); arbiter.kill(spawn()); {SHOW_MASK}")
    assert workers[-1][1] == [cpus[0]]


def test_a_worker_that_has_pinned_itself_is_not_released(pool, cpus):
    steps = f"first = spawn(); os.sched_setaffinity(first, [{cpus[1]}]); arbiter.num_workers = 3; spawn(); {SHOW_MASK}"
    assert pool(steps)[0][-1][1] == [cpus[1]]


def test_no_record_is_made_for_a_process_with_another_start_time(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        started = read_stat(LiveReader(), other.pid).started
        ask = [*NUMALAUNCH, "--from-hook", "shares", "gunicorn", "2", str(other.pid)]
        Folder(tmp_path).plain([*ask, str(started - 1)])
        assert launch_record.record_of(other.pid) is launch_record.record_of(os.getpid()) is None
        Folder(tmp_path).plain([*ask, str(started)])
        record = launch_record.record_of(other.pid)
        os.unlink(record.path)
    assert (record.plan.engine, record.flags) == ("gunicorn", ())


def test_the_record_of_an_ancestor_that_passed_nothing_on_decides_no_launch(tmp_path):
    later = f"env -i PATH=$PATH {shlex.join(NUMALAUNCH)} plan llama-server; true"
    folder = Folder(tmp_path, {"bin/later": f"#!/bin/sh\n{later}"})
    assert folder.launched(["later"], options="--engine gunicorn --ranks 2").output.startswith("llamacpp:")
