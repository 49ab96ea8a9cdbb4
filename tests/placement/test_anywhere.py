"""A program that may compute anywhere loses no CPU and no node, unless an option says so."""

import pytest

from numalaunch.model.codec import MemoryBudget, workload_document, workload_from
from numalaunch.model.options import Given, Options
from numalaunch.model.workload import Binding, Workload
from numalaunch.placement.planner import place
from support.machines import SUB_NUMA, TWO_NODES
from support.planning import resolved

ONE_GPU = TWO_NODES.but(gpus=(1,))


def placed(shape, ranks=1, **flags):
    found = resolved(shape, "--engine generic ./app")
    options = Options().overridden_by({name: Given(text, name) for name, text in flags.items()})
    workload = Workload(ranks, accelerated=True, binding=Binding(may_compute_anywhere=True))
    got = place(found.machine, workload, options, found.job.devices, [0])[0]
    warnings = [note.code for note in got.notes if note.level == "warning"]
    return str(got.affinity), str(got.memory), [rank.threads for rank in got.ranks], warnings


@pytest.mark.parametrize(
    ("shape", "ranks", "flags", "affinity", "threads"),
    [
        (ONE_GPU, 1, {}, "0-31", [32]),
        (ONE_GPU, 1, {"span": "all"}, "0-31", [32]),
        (ONE_GPU, 1, {"cpus": "14-31"}, "14-31", [18]),
        (ONE_GPU.but(cpuset="0-15"), 1, {}, "0-15", [16]),
        (ONE_GPU.but(quota=4), 1, {}, "0-31", [4]),
        (ONE_GPU, 2, {}, "0-31", [16, 16]),
        (SUB_NUMA.but(gpus=(3,), cpuset="7-31"), 3, {}, "7-31", [8, 8, 8]),
    ],
)
def test_it_keeps_every_cpu_and_gets_no_policy(shape, ranks, flags, affinity, threads):
    assert placed(shape, ranks, **flags) == (affinity, "none", threads, [])


@pytest.mark.parametrize(
    ("flags", "affinity"),
    [
        ({"replica": "0/2"}, "16-23"),
        ({"device": "cuda"}, "16-31"),
        ({"device": "0000:81:00.0"}, "16-31"),
        ({"span": "node"}, "16-31"),
        ({"pin": "node"}, "16-31"),
    ],
)
def test_an_option_still_narrows_it(flags, affinity):
    assert placed(ONE_GPU, **flags)[:2] == (affinity, "preferred:1")


def test_a_launch_record_keeps_the_rules_that_a_repin_needs():
    workload = Workload(reserve=4, reserve_is_inherited=True, binding=Binding(may_compute_anywhere=True))
    assert workload_from(workload_document(workload), MemoryBudget()) == workload
