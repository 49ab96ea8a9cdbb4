"""What the hooks do with memory, which takes several nodes."""

import re
from functools import partial
from pathlib import Path

from support.in_guest import wait_until
from support.launcher import WITNESS, install_stand_in, observe
from support.pools import masks, pool


def large_blocks(pid):
    lines = Path(f"/proc/{pid}/numa_maps").read_text().splitlines()
    return [line for line in lines if int((re.findall(r"anon=(\d+)", line) or [0])[0]) >= 8192]


def test_two_workers_pages_land_on_two_nodes(pypi_servers, tmp_path):
    with pool(pypi_servers, tmp_path, "gunicorn", "--workers 2") as running:
        found = []
        for pid in running.workers(2):
            [block] = wait_until(partial(large_blocks, pid), "numa_maps to count the whole block", seconds=10)
            found.append((*masks([pid]), block.split()[1], re.findall(r" N(\d+)=", block)))
    assert sorted(found) == [(list(range(8)), "prefer:0", ["0"]), (list(range(8, 16)), "prefer:1", ["1"])]


def test_a_hand_over_replaces_the_outer_guess_but_not_a_policy_of_the_scripts(tmp_path):
    env = install_stand_in(tmp_path, "llama-server")
    assert observe(command=["sh", "-c", 'cd /; "$@"', "sh", *WITNESS]).policy == "default"
    seen = observe(command=["sh", "-c", "cd /; llama-server -m m.gguf"], env=env)
    assert (seen.cpus, seen.policy, list(seen.pages)) == ("0-7", "prefer:0", [0])
    assert (
        observe(command=["sh", "-c", "cd /; numactl --interleave=0,1 llama-server -m m.gguf"], env=env).policy
        == "interleave:0-1"
    )
