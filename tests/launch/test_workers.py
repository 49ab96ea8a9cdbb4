"""How workers get their shares, on a stand-in that forks as gunicorn does. tests/real_engines has the real pools."""

import ast
import importlib
import json
import os
import sys

import pytest

from numalaunch.command.hooks import SITE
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
    assert [seen[1] for seen in workers] == [[cpus[0]], [cpus[1]], cpus, [cpus[1]]]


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


def test_the_workers_of_an_earlier_releases_hook_are_answered(tmp_path, cpus):
    ask = f"{' '.join(map(str, NUMALAUNCH))} --from-hook worker gunicorn 2; grep Cpus_allowed_list /proc/$$/status"
    master = f"mkfifo up; sh -c '{ask}; echo >up; exec sleep 600' & read _ <up; sh -c '{ask}; true'; kill $!"
    options = {"NUMALAUNCH_CPUS": f"{cpus[0]},{cpus[1]}", "NUMALAUNCH_PIN": "always", "NUMALAUNCH_DEVICE": "cpu"}
    lines = Folder(tmp_path).plain(["sh", "-c", master], options).output.splitlines()
    assert [json.loads(line)["env"]["OMP_NUM_THREADS"] for line in lines[::2]] == ["1", "1"]
    assert [int(line.split()[1]) for line in lines[1::2]] == cpus


@pytest.mark.parametrize("call", ["python {0}", "shim {0} /tmp/numalaunch-hooks-0-1/vllm"])
def test_the_starts_of_an_earlier_releases_hooks_are_answered(tmp_path, cpus, call):
    folder, options = Folder(tmp_path), {"NUMALAUNCH_PIN": "always", "NUMALAUNCH_DEVICE": "cpu"}
    hook = [*NUMALAUNCH, "--from-hook", *call.format(os.path.join(tmp_path, "bin/vllm")).split()]
    assert len(folder.plain([*hook, "serve", "m", "-tp", "2"], options).groups) == 2
    assert folder.plain([*hook, "--version"], options).output == "0.35.0\n"
