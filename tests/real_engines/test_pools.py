"""The real gunicorn, uvicorn and granian, judged by the masks that the kernel holds."""

import os
import signal

import pytest

from support.lab import need_cpus
from support.launcher import cpu_ids, plan
from support.pools import COMMANDS, masks, pool


@pytest.fixture
def cpus():
    """One CPU of each of two cores."""
    need_cpus(2)
    return cpu_ids(plan("--engine", "openmp", "--pin", "always")["ranks"][0]["cpus"])[:2]


@pytest.fixture
def start(pypi_servers, tmp_path, cpus):
    options = [f"--cpus={cpus[0]},{cpus[1]}", "--pin=always"]
    return lambda name, flags="", **how: pool(pypi_servers, tmp_path, name, flags, options, **how)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_worker_has_its_share_also_after_a_kill_and_a_reload(start, cpus, name):
    one_each = [[cpu] for cpu in cpus]
    with start(name, "--workers 2") as running:
        first = running.workers(2)
        assert masks(first) == one_each
        for pid, seen in first.items():
            assert (seen["at_import"], seen["child"], seen["fork_differs"]) == ("1", *masks([pid]), 0)
        running.server.wait_healthy()
        for victim in first:
            os.kill(victim, signal.SIGKILL)
            assert masks(replaced := running.workers(2, without=[victim])) == one_each
        os.kill(running.server.pid, signal.SIGHUP)
        assert masks(running.workers(2, without=replaced)) == one_each
        assert "[binding-bypassed]" not in running.server.log()


@pytest.mark.parametrize("preload", ["", "--preload"])
def test_a_count_in_gunicorns_config_file_is_learnt_when_it_runs(start, cpus, tmp_path, preload):
    config = "import os\nworkers = 1 + 1\nopen('runs', 'a').write(f'{os.getpid()} ')\n"
    with start("gunicorn", preload, config=config) as running:
        workers = running.workers(2)
        assert masks(workers) == [[cpu] for cpu in cpus]
        assert [seen["at_import"] for seen in workers.values()] == ["1", "1"]
        assert running.server.log().count(" of 2: thread variables at 1 on CPUs") == 2
        assert (tmp_path / "runs").read_text().split() == [str(running.server.pid)]


def test_more_workers_than_cores_get_counts_and_no_pinning(start, cpus):
    with start("gunicorn", config="workers = 3\n") as running:
        workers = running.workers(3)
        assert (masks(workers), {seen["count"] for seen in workers.values()}) == ([cpus] * 3, {"1"})


@pytest.mark.parametrize(
    ("name", "flags", "env"), [("uvicorn", "", {}), ("granian", "--workers 2", {"NUMALAUNCH_NUM_CPUS": "1"})]
)
def test_a_pool_that_gets_no_shares_is_planned_once_and_starts(pypi_servers, tmp_path, name, flags, env):
    with pool(pypi_servers, tmp_path, name, flags, env=env) as running:
        running.server.wait_healthy(120)
        assert running.server.log().count(f"{name} rank 0: ") == 1


@pytest.mark.parametrize("prefix", [["timeout", "600"], ["sh", "-c", 'cd .; "$@"; true', "sh"]])
def test_a_pool_behind_a_wrapper_or_a_script(start, cpus, prefix):
    with start("uvicorn", env={"WEB_CONCURRENCY": "2"}, prefix=prefix) as running:
        assert masks(running.workers(2)) == [[cpu] for cpu in cpus]
        assert running.server.log().count("uvicorn rank 1: ") == 1
        os.killpg(running.server.pid, signal.SIGTERM)
