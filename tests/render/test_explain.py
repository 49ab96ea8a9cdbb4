"""The plan for people."""

import re

from numalaunch.render.explain import explain, shell_word
from support.machines import TWO_NODES, Shape
from support.planning import resolved


def shown(shape, line, colour=False):
    resolution = resolved(shape, line, {"VLLM_CPU_KVCACHE_SPACE": "1"})
    return explain(resolution.plan, resolution.machine, colour=colour)


def test_the_map_shows_who_computes_where():
    text = shown(TWO_NODES.but(cpuset="6-25", memory_limit_gib=8), "--replica 1/2 vllm serve m -tp 2")
    assert text.splitlines()[2:5] == [
        "node 0  -------- --  CPUs 6-15",
        "node 1  0000+111 1+  CPUs 16-25",
        "        each character is a core: 0 rank 0, and so on  + reserved  - another replica",
    ]
    assert re.search(r"memory limit +8 GiB +/sys/fs/cgroup/memory.max", text)
    assert "VLLM_CPU_OMP_THREADS_BIND='16-19|21-24'" in text


def test_512_cpus_fit_a_screen_and_colour_adds_no_meaning():
    shape = Shape({node: f"{node * 128}-{node * 128 + 127}" for node in range(4)}, smt=2)
    plain = shown(shape, "--threads-per-core 2 vllm serve m -tp 4")
    assert len(plain.splitlines()) < 36
    assert max(map(len, plain.splitlines())) <= 80
    coloured = shown(shape, "--threads-per-core 2 vllm serve m -tp 4", colour=True)
    assert coloured != plain == re.sub(r"\x1b\[\d+m", "", coloured)


def test_control_characters_cannot_reach_the_terminal():
    assert shell_word("a\x1b[2J\n'\udcff") == r"$'a\x1b[2J\n\'\xff'"
