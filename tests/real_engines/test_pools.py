"""The real gunicorn, uvicorn and granian, judged by the masks that the kernel holds."""

import contextlib
import os
import signal

import psutil
import pytest

from live.running import check, until, watcher_of
from support.lab import need_cpus
from support.launcher import cpu_ids, plan
from support.pools import APP, COMMANDS, masks, pool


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
            replaced = running.workers(2, without=[victim])
            assert masks(replaced) == one_each
        os.kill(running.server.pid, signal.SIGHUP)
        reloaded = running.workers(2, without=replaced)
        assert masks(reloaded) == one_each
        running.assert_log_is_true(reloaded)


@pytest.mark.parametrize("preload", ["", "--preload"])
def test_a_count_in_gunicorns_config_file_is_learnt_when_it_runs(start, cpus, tmp_path, preload):
    config = "import os\nworkers = 1 + 1\nopen('runs', 'a').write(f'{os.getpid()} ')\n"
    with start("gunicorn", preload, config=config) as running:
        workers = running.workers(2)
        assert masks(workers) == [[cpu] for cpu in cpus]
        assert [seen["at_import"] for seen in workers.values()] == ["1", "1"]
        running.assert_log_is_true(workers)
        assert "thread variables at 2" not in running.server.log()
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
        workers = running.workers(2)
        assert masks(workers) == [[cpu] for cpu in cpus]
        running.assert_log_is_true(workers)
        os.killpg(running.server.pid, signal.SIGTERM)


OWN_DEFAULT = "import os; os.environ.setdefault('OMP_NUM_THREADS', '3')\n"


@pytest.mark.parametrize(
    ("name", "flags", "how"),
    [
        ("gunicorn", "", {"app": OWN_DEFAULT + APP}),
        ("gunicorn", "--preload", {"app": OWN_DEFAULT + APP}),
        ("gunicorn", "", {"config": OWN_DEFAULT}),
        ("gunicorn", "--env OMP_NUM_THREADS=3", {}),
        ("uvicorn", "", {"app": OWN_DEFAULT + APP}),
        ("uvicorn", "--env-file counts.env", {}),
        ("uvicorn", "", {"app": "import dotenv; dotenv.load_dotenv('counts.env')\n" + APP}),
        ("granian", "", {"app": OWN_DEFAULT + APP}),
        ("granian", "--env-files counts.env", {}),
    ],
)
def test_a_count_that_the_app_chooses_stands(start, cpus, tmp_path, name, flags, how):
    (tmp_path / "counts.env").write_text("OMP_NUM_THREADS=3\n")
    with start(name, f"--workers 2 {flags}", **how) as running:
        workers = running.workers(2)
        assert [(seen["at_import"], seen["count"], seen["mkl"]) for seen in workers.values()] == [("3", "3", "")] * 2
        assert masks(workers) == [[cpu] for cpu in cpus]


def test_the_master_that_replaces_gunicorns_places_its_workers_too(start, cpus):
    with start("gunicorn", "--workers 2") as running:
        old = running.workers(2)
        os.kill(running.server.pid, signal.SIGUSR2)
        new = running.workers(4).keys() - old.keys()
        assert masks(new) == [[cpu] for cpu in cpus]
        assert running.logged_masks().keys() == {*old, *new}


def watchers_in(folder):
    """The watchers of the servers that were started with this folder as their home."""
    found = (
        each for each in psutil.process_iter(["cmdline", "environ"]) if "--from-launch" in (each.info["cmdline"] or ())
    )
    return [each for each in found if (each.info["environ"] or {}).get("HOME") == str(folder)]


@pytest.mark.parametrize(("flags", "config"), [("--daemon", ""), ("", "daemon = True\n")])
def test_a_daemon_keeps_its_record_and_has_one_watcher(pypi_servers, tmp_path, cpus, flags, config):
    options, pid_file = [f"--cpus={cpus[0]},{cpus[1]}", "--pin=always", "--watch=repin"], tmp_path / "master.pid"
    with pool(pypi_servers, tmp_path, "gunicorn", f"-w 2 --pid {pid_file} {flags}", options, config) as running:
        assert running.server.process.wait(120) == 0
        master = int(until(lambda: pid_file.exists() and pid_file.read_text()))
        try:
            until(lambda: len(list(tmp_path.glob("*.worker"))) == 2)
            assert masks(int(path.stem) for path in tmp_path.glob("*.worker")) == [[cpu] for cpu in cpus]
            (server,) = check("--interval", "0.2", master)["servers"]
            assert (server["plan"]["engine"], len(server["plan"]["ranks"])) == ("gunicorn", 2)
            until(lambda: watchers_in(tmp_path) == [watcher_of(master)])
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(master, signal.SIGTERM)
        until(lambda: not watchers_in(tmp_path))


@pytest.mark.parametrize("name", ["gunicorn", "uvicorn"])
def test_the_worker_that_is_left_after_sigttou_gets_the_whole_mask(start, cpus, name):
    with start(name, "--workers 2") as running:
        running.workers(2)
        os.kill(running.server.pid, signal.SIGTTOU)
        left = running.workers(1)
        until(lambda: masks(left) == [cpus])


PINS_BACKWARDS = """
import os
def post_fork(server, worker):
    cpus = sorted(os.sched_getaffinity(0))
    %s(0, [cpus[2 - worker.age]])
"""


@pytest.mark.parametrize("call", ["os.sched_setaffinity", "getattr(os, 'sched_set' + 'affinity')"])
def test_a_post_fork_that_divides_the_mask_wins(pypi_servers, tmp_path, cpus, call):
    """The launcher sees the first call in the config's text, and only the worker can notice the second."""
    options = [f"--cpus={cpus[0]},{cpus[1]}"]
    with pool(pypi_servers, tmp_path, "gunicorn", "-w 2", options, PINS_BACKWARDS % call) as running:
        workers = sorted(running.workers(2))
        assert [masks([pid]) for pid in workers] == [[[cpus[1]]], [[cpus[0]]]]
        assert (running.logged_masks(), "[own-pinning]" in running.server.log()) == ({}, True)


def test_a_post_fork_that_pins_nothing_leaves_the_shares(start, cpus):
    with start("gunicorn", "-w 2", config="def post_fork(server, worker): pass\n") as running:
        workers = running.workers(2)
        assert masks(workers) == [[cpu] for cpu in cpus]
        running.assert_log_is_true(workers)


def test_an_app_that_pins_its_worker_sees_the_whole_mask(pypi_servers, tmp_path, cpus):
    app = "import os\nos.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[1]])\n" + APP
    with pool(pypi_servers, tmp_path, "uvicorn", "--workers 2", [f"--cpus={cpus[0]},{cpus[1]}"], app=app) as running:
        workers = running.workers(2)
        assert [(os.sched_getaffinity(pid), seen["count"]) for pid, seen in workers.items()] == [({cpus[1]}, "1")] * 2
