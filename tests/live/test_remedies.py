"""Do to a real process what `check` prints, and check again. Those that need nodes or a quota are in tests/kernel."""

import contextlib
import re
import subprocess
from pathlib import Path

import pytest

from kernel import test_live
from live.running import check, check_briefly, follows_remedy, launched, masks, repin_briefly, running, stand_in, until
from numalaunch.live.findings import CODES
from support.lab import NUMALAUNCH, need_cpus, need_program


@pytest.fixture
def cpus():
    return need_cpus(2)[:2]


@pytest.fixture
def within(cpus):
    return ["taskset", "-c", f"{cpus[0]},{cpus[1]}"]


def found(code, *pids):
    """A report with this finding. On a busy machine one sample can miss a starved thread."""
    return until(lambda: (report := check_briefly(*pids)) and code in report.codes and report, 30)


def is_cured(*pids):
    report = check(*pids)
    return report.codes == [] and {server["status"] for server in report["servers"]} == {"healthy"}


def test_every_finding_has_a_test_that_follows_its_remedy():
    tests = [*globals().values(), *vars(test_live).values()]
    assert {code for test in tests for code in getattr(test, "remedies", ())} == set(CODES)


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


@follows_remedy("replicas-overlap")
def test_replicas_that_overlap(within):
    command = stand_in("--team")
    with (
        running([*within, *command], OMP_NUM_THREADS="2") as one,
        running([*within, *command], OMP_NUM_THREADS="2") as two,
    ):
        ((_, *options),) = found("replicas-overlap", one, two).quoted("replicas-overlap")
    with contextlib.ExitStack() as held:
        replicas = ([*NUMALAUNCH, *(word.replace("I", index) for word in options), "--", *command] for index in "01")
        assert is_cured(*(held.enter_context(running([*within, *each], OMP_NUM_THREADS="2")) for each in replicas))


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
