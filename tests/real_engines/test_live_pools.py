"""check, repin and the watcher on the real gunicorn, uvicorn and granian."""

import os

import psutil
import pytest

from live.running import check, own_cpuset, repin_briefly, until
from support.lab import need_cpus
from support.pools import COMMANDS, masks, pool


@pytest.mark.parametrize("name", COMMANDS)
def test_workers_that_lost_their_shares_get_them_back(pypi_servers, tmp_path, name):
    cpus = need_cpus(2)[:2]
    with pool(pypi_servers, tmp_path, name, "--workers 2", [f"--cpus={cpus[0]},{cpus[1]}", "--pin=always"]) as running:
        workers, master = running.workers(2), running.server.pid
        running.server.wait_healthy()
        (row,) = [row for row in check("--all", "--interval", "0.2")["servers"] if row["pid"] in (master, *workers)]
        assert (row["pid"], row["engine"]) == (master, name) and row["status"] != "warning"
        assert repin_briefly(master).endswith("nothing to change")

        for thread in (thread for pid in workers for thread in psutil.Process(pid).threads()):
            os.sched_setaffinity(thread.id, cpus)
        repin_briefly(master)
        assert (masks(workers), masks([master])) == ([[cpu] for cpu in cpus], [cpus])


def test_a_watched_pool_follows_a_resize_and_still_replaces_its_workers(pypi_servers, tmp_path):
    cpus = need_cpus(2)[:2]
    with (
        own_cpuset(cpus) as group,
        pool(pypi_servers, tmp_path, "gunicorn", "-w 2", ["--watch=repin"], prefix=group.wrap([])) as running,
    ):
        workers = running.workers(2)
        for repairs, now in enumerate([cpus[1], f"{cpus[0]},{cpus[1]}"], 1):
            group.set(cpus=now)
            until(lambda repairs=repairs: running.server.log().count("recorded the new plan") == repairs)
        assert masks(workers) == [[cpu] for cpu in cpus]
        psutil.Process(victim := min(workers)).kill()
        assert masks(running.workers(2, without=[victim])) == [[cpu] for cpu in cpus]
