"""Counts follow a `taskset` or `numactl` in the command."""

import shlex

import pytest

from support import launcher
from support.lab import need_cpus
from support.machines import TWO_NODES
from support.planning import plan


def count(command, machine=TWO_NODES):
    return plan(machine, f"--engine generic -- {command}")["env"].get("OMP_NUM_THREADS")


@pytest.mark.parametrize(
    ("wrapper", "threads"),
    [
        ("taskset -c 0", "1"),
        ("taskset -c 0,2,4-5", "4"),
        ("nice /usr/bin/taskset --cpu-list 0-7:2", "4"),
        ("taskset 0x7", "3"),
        ("numactl -N 1 -m 1", "16"),
        ("numactl -m 0 --physcpubind=0-5", "6"),
        ("numactl -C+0-1", "2"),
        ("numactl --interleave=all", "32"),
        ("numactl -N netdev:eth0", None),
    ],
)
@pytest.mark.parametrize("where", ["words", "text", "script"])
def test_the_count_is_at_most_the_cores_of_the_mask(tmp_path, wrapper, threads, where):
    command = f"{wrapper} ./solver"
    (tmp_path / "start.sh").write_text(f"set -e\n# taskset -c 9 ./old\nexec {command}\n")
    starts = {"words": command, "text": f"sh -c 'cd /; {command}'", "script": f"sh {tmp_path}/start.sh"}
    assert count(starts[where]) == threads


@pytest.mark.parametrize(
    ("text", "threads"),
    [
        ("CPUS=0-2; taskset -c $CPUS ./solver", "3"),
        ("taskset -pc 0-1 $$; ./solver", "2"),
        ("taskset -pc $$; ./solver", "32"),
        ("taskset -c 0-31 ./helper & ./solver", "32"),
        # Left out, so that each process sizes itself by its own mask.
        ("taskset -c 0 ./helper & ./solver", None),
        ("taskset -c 0 ./one; taskset -c 1-8 ./other", None),
        ("taskset -c $(cat cpus) ./solver", None),
    ],
)
def test_a_count_is_lowered_only_for_the_programs_own_mask(text, threads):
    assert count(f"sh -c {shlex.quote(text)}") == threads


def test_a_lower_count_stands():
    assert count("taskset -c 0-7 ./solver", TWO_NODES.but(quota=2)) == "2"


def test_a_mask_that_is_wider_than_the_launchers_gets_no_count():
    first, second = need_cpus(2)[:2]
    command = ["--engine", "generic", "--", "taskset", "-c", f"{first},{second}", "./solver"]
    planned = launcher.plan(*command, prefix=["taskset", "-c", first])
    has_a_quota = any(limit["name"] == "quota" for limit in planned["limits"])
    assert ("OMP_NUM_THREADS" in planned["env"]) == has_a_quota


def test_an_engine_that_is_named_behind_a_mask_gets_no_more_threads_than_that_has_cores():
    planned = plan(TWO_NODES, "--engine llamacpp -- numactl -C 20-23 ./llama-server -m m.gguf")
    assert (planned["env"]["LLAMA_ARG_THREADS"], planned["affinity"]) == ("4", "0-31")
