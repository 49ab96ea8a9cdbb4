"""`repin` on real processes, judged by the masks that the kernel holds."""

import errno
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from live.running import (
    BRIEFLY,
    check,
    check_briefly,
    launched,
    masks,
    refusal,
    repin_briefly,
    running,
    stand_in,
    until,
)
from numalaunch.live import repin
from numalaunch.live.moves import PageMove
from numalaunch.model.cpuset import CpuSet
from numalaunch.system import launch_record
from support.lab import need_cpus, need_program
from support.launcher import cpu_ids, plan, run


@pytest.fixture(scope="module")
def cpus():
    """One CPU of each of two cores."""
    need_cpus(2)
    cores = cpu_ids(plan("--engine", "openmp", "--pin", "always")["ranks"][0]["cpus"])
    if len(cores) < 2:
        pytest.skip("needs two cores")
    return cores[:2]


@pytest.fixture(scope="module")
def barrier(tmp_path_factory):
    program = tmp_path_factory.mktemp("openmp") / "barrier"
    gcc = need_program("gcc", "apt-get install gcc")
    subprocess.run([gcc, "-fopenmp", Path(__file__).with_name("barrier.c"), "-o", program], check=True)
    return program


def with_two_at_work(*args):
    report = check_briefly(*args)
    return report if [thread["run"] >= 0.03 for thread in report.threads] == [True, True] else None


@pytest.mark.parametrize("how", ["taskset", "places", "launched"])
def test_two_stacked_openmp_threads_are_found_and_repaired_once(how, barrier, cpus):
    places = {"OMP_PLACES": f"{{{cpus[0]}}}", "OMP_PROC_BIND": "true"} if how != "taskset" else {}
    command = {
        "taskset": ["taskset", "-c", cpus[0], barrier],
        "places": [barrier],
        "launched": launched("--engine generic", [barrier]),
    }[how]
    with running(command, OMP_NUM_THREADS="2", OMP_WAIT_POLICY="active", **places) as pid:
        # On a busy machine one sample can miss a starved thread, so each step waits for a sample that shows both.
        until(lambda: len(masks(pid)) == 2)
        before = until(lambda: with_two_at_work(pid))
        assert (before.exit, before.codes) == (1, ["threads-stacked"])

        until(lambda: "dry run: would move 1 thread" in repin_briefly("--dry-run", pid))
        assert list(masks(pid).values()) == [[cpus[0]]] * 2

        until(lambda: repin_briefly(pid).endswith("moved 1 thread"))
        repaired = masks(pid)
        first, second = sorted(repaired.values(), key=lambda mask: mask != [cpus[0]])
        assert first == [cpus[0]] and len(second) == 1 and second != first
        after = until(lambda: with_two_at_work("--strict", pid))
        assert (after.exit, after.codes) == (0, [])

        assert repin_briefly(pid).endswith("nothing to change")
        assert masks(pid) == repaired


def test_only_the_named_tree_is_touched(cpus):
    stack = f"--mask {cpus[0]} --spin any any"
    with running(stand_in("--child", stack, "--child", stack, "--mask", cpus[0])) as parent:
        target = psutil.Process(parent).children()[0].pid
        before, inside = masks(parent), masks(target)
        repin_briefly(target)
        changed = {tid for tid, mask in masks(parent).items() if mask != before[tid]}
    assert changed and changed <= inside.keys()


@pytest.mark.parametrize("share", ["--cpus {1}", "--cpus {0},{1} --replica 1/2"])
def test_a_stray_thread_returns_to_the_recorded_share(share, cpus):
    with running(launched(share.format(*cpus), stand_in("--spin", cpus[0]))) as pid:
        assert check_briefly(pid).codes == ["outside-plan"]
        repin_briefly(pid)
        assert all(mask == [cpus[1]] for mask in masks(pid).values())
        assert check_briefly(pid).codes == []


def test_two_threads_are_not_stacked_to_keep_the_reserve(cpus):
    options = f"--engine openmp --reserve 1 --cpus {cpus[0]},{cpus[1]}"
    with running(launched(options, stand_in("--spin", *cpus))) as pid:
        before, said = masks(pid), repin_briefly(pid)
        assert "cannot change a thread count" in said and said.endswith("nothing was changed")
        assert masks(pid) == before


def test_a_whole_server_on_one_cpu_keeps_its_worker_and_frees_its_helpers(cpus):
    one = f"--mask {cpus[0]} --spin any"
    tree = stand_in("--child", f"--title VLLM::Worker {one}", *one.split())
    with running(launched(f"--engine vllm --ranks 1 --cpus {cpus[0]},{cpus[1]}", tree)) as pid:
        repin_briefly(pid)
        assert [thread["mask"] for thread in check_briefly(pid).threads][1] == str(cpus[0])
        assert masks(pid)[pid] == cpus


def test_a_server_placed_by_hand_is_left_where_it_is(cpus):
    with running(stand_in("--child", f"--title VLLM::Worker --mask {cpus[1]} --spin any")) as pid:
        before = masks(pid)
        assert repin_briefly(pid).endswith("nothing to change")
        assert masks(pid) == before


def test_an_idle_server_is_told_to_come_back_under_load(cpus):
    with running(stand_in("--mask", cpus[0], "--sleepers", 3)) as pid:
        assert "run repin again under load nothing to change" in repin_briefly(pid)


def test_threads_that_exit_meanwhile_are_normal(cpus):
    with running(launched(f"--cpus {cpus[1]}", stand_in("--mask", cpus[0], "--churn", "--spin", "any"))) as pid:
        repin_briefly(pid)
        assert os.sched_getaffinity(pid) == {cpus[1]}


def test_a_supervisor_of_two_replicas_is_refused(cpus):
    script = '"$@" <&3 >/dev/null & "$@"; true'
    with running(["sh", "-c", f"exec 3<&0; {script}", "sh", *launched("", stand_in())]) as pid:
        while len(check("--interval", "0.1", pid)["servers"]) < 2:
            pass
        assert "found 2 servers" in refusal("repin", pid)


def test_one_rank_of_several_is_refused(cpus):
    with running(launched("--ranks 2", stand_in("--child", "--sleepers 1"))) as pid:
        assert f"numalaunch repin {pid}" in refusal("repin", "--interval", "0.1", psutil.Process(pid).children()[0].pid)


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="needs root")
def test_a_refused_move_is_not_claimed(cpus):
    """A process without capabilities may not set the mask of one that has them."""
    setpriv = [need_program("setpriv", "apt-get install util-linux"), "--bounding-set=-all", "--inh-caps=-all"]
    with running(stand_in("--spin", cpus[0], cpus[0])) as pid:
        before = masks(pid)
        done = run("repin", *BRIEFLY, pid, prefix=setpriv, check=False)
        assert masks(pid) == before
    assert done.returncode == 1
    assert "1 thread did not get the planned CPUs" in done.stdout and done.stdout.endswith("nothing was changed\n")


def test_a_thread_id_that_has_gone_to_a_stranger_is_not_moved(cpus, monkeypatch):
    real_sample = repin.sample

    def sample_of_earlier_threads(*args):
        (server,) = real_sample(*args)
        (process,) = server.processes
        threads = tuple(replace(thread, started=thread.started - 1) for thread in process.threads)
        return (replace(server, processes=(replace(process, threads=threads),)),)

    monkeypatch.setattr(repin, "sample", sample_of_earlier_threads)
    with running(launched(f"--cpus {cpus[1]}", stand_in("--mask", cpus[0]))) as pid:
        outcome = repin.repin([pid], 0.1, dry_run=False)
        assert (outcome.moves.masks, outcome.masks) == ({pid: {cpus[1]}}, {})
        assert masks(pid) == {pid: [cpus[0]]}


def test_the_pages_of_a_process_id_that_has_gone_to_a_stranger_are_not_moved(monkeypatch):
    asked = []
    monkeypatch.setattr(repin, "_migrate_private_pages", lambda pid, *_: asked.append(pid))
    with running(stand_in("--sleepers", 1)) as pid:
        outcome = repin.repin([pid], 0.1, dry_run=True)
        (process,) = outcome.server.processes
        earlier = replace(process, threads=tuple(replace(each, started=each.started - 1) for each in process.threads))
        for sampled, expected in ((earlier, []), (process, [pid])):
            repin._migrate(outcome, PageMove(sampled, CpuSet([1]), CpuSet([0]), 1 << 30))
            assert asked == expected


def test_a_plan_that_the_kernel_refused_is_not_recorded(cpus, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "refused")

    with running(launched(f"--cpus {cpus[1]}", stand_in("--mask", cpus[0]))) as pid:
        record = launch_record.find(pid)
        launch_record.update(record._replace(plan=record.plan._replace(affinity=CpuSet([4000]))))
        stored = Path(record.path).read_bytes()
        with monkeypatch.context() as patch:
            patch.setattr(os, "sched_setaffinity", refuse)
            assert repin.repin([pid], 0.1, dry_run=False).failures
        assert Path(record.path).read_bytes() == stored
        assert repin.repin([pid], 0.1, dry_run=False).recorded
