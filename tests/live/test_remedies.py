"""Do to a real process what `check` prints, and check again. Those that need nodes or a quota are in tests/kernel."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from kernel import test_live
from live.running import (
    check,
    check_briefly,
    follows_remedy,
    launched,
    masks,
    own_cpuset,
    repin_briefly,
    running,
    stand_in,
    until,
)
from numalaunch.live.findings import CODES
from numalaunch.system import launch_record
from support.lab import NUMALAUNCH, need_cpus, need_program
from support.leases import host_without_leases


@pytest.fixture
def cpus():
    return need_cpus(2)[:2]


@pytest.fixture
def within(cpus):
    return ["taskset", "-c", f"{cpus[0]},{cpus[1]}"]


@pytest.fixture
def host():
    with host_without_leases() as fresh:
        yield fresh


def found(code, *pids):
    """A report with this finding. On a busy machine one sample can miss a starved thread."""
    return until(lambda: (report := check_briefly(*pids)) and code in report.codes and report, 30)


def is_cured(*pids):
    report = check(*pids)
    return report.codes == [] and {server["status"] for server in report["servers"]} == {"healthy"}


def test_every_finding_has_a_test_that_follows_its_remedy():
    tests = [*globals().values(), *vars(test_live).values()]
    assert {code for test in tests for code in getattr(test, "remedies", ())} == {*CODES, "waits-for-neighbour"}


@follows_remedy("threads-stacked")
def test_a_stack(cpus):
    with running(stand_in("--spin", cpus[0], cpus[0])) as pid:
        found("threads-stacked", pid).run_remedy("threads-stacked")
        assert is_cured(pid)


@follows_remedy("outside-plan")
def test_a_thread_outside_the_plan(cpus):
    with running(launched(f"--cpus {cpus[0]}", stand_in("--spin", cpus[1]))) as pid:
        found("outside-plan", pid).run_remedy("outside-plan")
        assert is_cured(pid)


@follows_remedy("outside-plan")
def test_a_worker_that_ignores_its_list_needs_a_count_and_is_not_stacked(cpus):
    def worker(count):
        options = f"--engine vllm --ranks 1 --reserve 1 --cpus {cpus[0]},{cpus[1]}"
        return launched(options, stand_in("--title", "VLLM::Worker", "--spin", *["any"] * count))

    with running(worker(2)) as pid:
        report, before = found("outside-plan", pid), masks(pid)
        assert report.codes == ["outside-plan"] and "repin" not in report.remedy("outside-plan")
        assert repin_briefly(pid).endswith("nothing was changed") and masks(pid) == before
    with running(worker(int(re.search(r"thread count set to (\d+)", report.remedy("outside-plan"))[1]))) as pid:
        assert "outside-plan" not in check(pid).codes


@follows_remedy("too-many-threads")
def test_too_many_openmp_threads(within, tmp_path):
    gcc, program = need_program("gcc", "apt-get install gcc"), tmp_path / "barrier"
    subprocess.run([gcc, "-fopenmp", Path(__file__).with_name("barrier.c"), "-o", program], check=True)
    with running([*within, program], OMP_NUM_THREADS="6", OMP_WAIT_POLICY="active") as pid:
        report = found("too-many-threads", pid)
    with running([*within, program], OMP_WAIT_POLICY="active", **report.variables("too-many-threads")) as pid:
        assert is_cured(pid)


@follows_remedy("too-many-threads")
def test_a_pool_that_the_launcher_could_not_count(cpus):
    pool = stand_in("--child=--team", "--child=--team")
    options = f"--cpus {cpus[0]},{cpus[1]} --threads-per-core 2"
    with running(launched(options, pool)) as pid:
        report = found("too-many-threads", pid)
    setting, (_, *ranks) = report.quoted("too-many-threads")
    assert (setting, ranks) == (["OMP_NUM_THREADS=1"], ["--ranks", "2"])
    with running(launched(f"{options} {' '.join(ranks)}", pool)) as pid:
        assert is_cured(pid)
    with running(launched(options, pool), **report.variables("too-many-threads")) as pid:
        assert is_cured(pid)


@follows_remedy("too-many-threads")
def test_an_unknown_program_with_no_limit_gets_counts_only_as_advised():
    command = stand_in("--team")
    with running(command, OMP_NUM_THREADS=str(4 * os.cpu_count())) as pid:
        _, (_, *options) = found("too-many-threads", pid).quoted("too-many-threads")
    with running([*NUMALAUNCH, *options, "--", *command]) as pid:
        assert is_cured(pid)


@follows_remedy("replicas-overlap")
def test_replicas_that_overlap(host):
    command = stand_in("--team")
    with (
        running([*host.prefix, *command], OMP_NUM_THREADS="2") as one,
        running([*host.prefix, *command], OMP_NUM_THREADS="2") as two,
    ):
        ((_, *options),) = found("replicas-overlap", one, two).quoted("replicas-overlap")
    assert options == ["--cores", "1/2"]
    advised = [*host.prefix, *NUMALAUNCH, *options, "--", *command]
    with running(advised) as one, running(advised) as two:
        assert is_cured(one, two)
        holders = check_briefly("--all", prefix=host.prefix)["host"]["holders"]
    leased = {(holder["pid"], holder["cpus"]) for holder in holders if holder["by"] == "lease"}
    assert leased >= {(one, str(host.cpus[0])), (two, str(host.cpus[1]))}


@follows_remedy("waits-for-neighbour")
def test_a_server_that_waits_for_a_neighbour(host):
    def advice(pid):
        return [note["message"] for note in check(pid)["notes"] if note["code"] == "waits-for-neighbour"]

    command = stand_in("--team")
    with (
        running([*host.prefix, *command], OMP_NUM_THREADS="2") as pid,
        running([*host.prefix, *command], OMP_NUM_THREADS="2"),
    ):
        (message,) = until(lambda: advice(pid), 30)
    options = re.search("`numalaunch (.*?)`", message)[1].split()
    advised = [*host.prefix, *NUMALAUNCH, *options, "--", *command]
    with running(advised) as pid, running(advised) as neighbour:
        assert set(os.sched_getaffinity(pid)).isdisjoint(os.sched_getaffinity(neighbour))
        # On a busy machine, programs that this test did not start may still be there.
        assert all("a lease keeps only other leases away" in message for message in advice(pid))


@pytest.mark.parametrize("by", ["repin", "the watcher"])
def test_a_lease_holds_when_its_cpuset_grows(host, by):
    first, second = host.cpus
    options = f"--cores 1 --watch {'never' if by == 'repin' else 'repin'}"
    with own_cpuset([first]) as group:
        enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group.path / "cgroup.procs"]
        with running([*enter, *host.prefix, *launched(options, stand_in("--spin", "any", "any"))]) as pid:
            for tid in masks(pid):  # as a kernel before 6.2 leaves them after the resize
                os.sched_setaffinity(tid, host.cpus)
            group.set(cpus=f"{first},{second}")
            if by == "repin":
                repin_briefly(pid)
            until(lambda: launch_record.find(pid).cpuset == {first, second}, 30)
            assert list(masks(pid).values()) == [[first]] * 3


def test_a_process_without_a_record_is_repinned_within_its_lease(host):
    first, _ = host.cpus
    with running([*host.prefix, *launched("--cores 1", stand_in("--spin", "any", "any"))]) as pid:
        os.unlink(launch_record.find(pid).path)
        repin_briefly(pid, prefix=host.prefix)
        assert list(masks(pid).values()) == [[first]] * 3


@follows_remedy("outside-plan")
@pytest.mark.parametrize("by", ["repin", "the watcher"])
def test_store_threads_that_start_late(cpus, by):
    options = f"--store-cores 1 --cpus {cpus[0]},{cpus[1]} --watch {'never' if by == 'repin' else 'repin'}"
    late = ["sh", "-c", 'sleep 3; exec "$@"', "sh"]
    with running(launched(options, [*late, *stand_in("--child", "--title ucm_psync_disp --spin any")])) as pid:
        if by == "repin":
            found("outside-plan", pid).run_remedy("outside-plan")
        until(lambda: list(masks(pid).values()) == [cpus, [cpus[1]], [cpus[1]]])
        assert check_briefly(pid).codes == []


def test_a_launch_beside_another_server_on_the_host_is_advised_cores(host, tmp_path):
    program = tmp_path / "llama-server"
    program.write_text('#!/bin/sh\necho ready\nexec sleep "$1"\n')
    program.chmod(0o755)
    launch = [*host.prefix, *NUMALAUNCH, "--pin=always", "--device=cpu", "--", program]
    with running([*launch, "300"]):
        log = subprocess.run([*launch, "0"], capture_output=True, text=True).stderr
    assert "[replicas-overlap]" in log and "numalaunch --cores N" in log
