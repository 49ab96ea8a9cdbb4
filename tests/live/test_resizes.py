"""Limits that change under a server, and what check, repin and the watcher make of it."""

import pytest

from live.repinned import Repinned
from live.samples import COUNTED, asleep, pinned, process, record, server, stack, threads, worker
from numalaunch.live.check import judge
from numalaunch.live.moves import Status
from support.machines import LAPTOP, TWO_NODES

NODE_0 = TWO_NODES.but(cpuset="0-15")
POD = LAPTOP.but(quota=2)
VLLM = "vllm serve m"


def probe(shape, *processes, launch):
    return [finding.message for finding in judge([server(shape, *processes, launch=launch)], ["cpuset-changed"])]


def masks_of(done):
    return {str(thread.mask) for each in done.processes for thread in each.threads}


@pytest.mark.parametrize(
    ("then", "now", "line", "said"),
    [
        (4, 2, "app", "the quota went from 4 CPUs to 2 CPUs"),
        (2, 1, VLLM, "the quota went from 2 CPUs to 1 CPU"),
        (0, 2, COUNTED, "the quota went from none to 2 CPUs"),
        (2, 4, "app", None),
        (2.5, 2, "app", None),
        (0.5, 0.5, "app", None),
        (4, 2, "llama-server -t 2", None),
    ],
)
def test_a_quota_counts_once_it_is_below_the_threads_and_a_repin_does_not_hide_it(then, now, line, said):
    shape, sleeper = LAPTOP.but(quota=now), process(asleep("0-7"))
    launch = record(LAPTOP.but(quota=then), line)
    for each in (launch, Repinned(shape, sleeper, launch=launch).record):
        assert probe(shape, sleeper, launch=each) == ([f"since the plan was made, {said}"] if said else [])


@pytest.mark.parametrize(
    ("line", "tree", "found"),
    [
        (VLLM, [process(asleep("0-7")), worker(asleep("0-7", 7))], True),
        ("--replica 1/2 app", [process(threads("0-7", 4))], True),
        (VLLM, [process(asleep("0-7")), worker(pinned("0-6"))], False),
        (VLLM, [process(threads("0-7"))], False),  # still loading
        (VLLM, [worker(threads("0-7", 8))], False),  # it never followed its list
        (COUNTED, [process(threads("0-7", 8))], False),
        ("sglang serve m --device cpu", [process(threads("0-7"), name="sglang::schedul")], False),  # it never bound
    ],
)
def test_masks_that_a_shrink_and_a_regrowth_wiped_are_found(line, tree, found):
    assert bool(probe(LAPTOP, *tree, launch=record(LAPTOP, line))) == found


def test_an_unpinned_pod_stays_so_in_a_pool_of_its_own_size():
    done = Repinned(POD.but(cpuset="6-7"), process(threads("6-7", 2)), launch=record(POD, COUNTED))
    assert (done.plan.pinned, done.moves.masks) == (False, {})


def test_threads_on_two_cpus_are_not_said_to_compete_for_one():
    for shape in (POD, LAPTOP):
        shrunk = Repinned(shape.but(cpuset="7"), process(stack("7", 2)), launch=record(shape, COUNTED)).record
        grown = server(shape, process(threads("0-7", 2, 0.7, 0.3)), launch=shrunk)
        assert judge([grown], ["too-many-threads"]) == ()


@pytest.mark.parametrize("shape", [POD, LAPTOP])
def test_masks_that_outlast_a_regrowth_are_found_and_widened(shape):
    launch = record(shape, COUNTED)
    shrunk = Repinned(shape.but(cpuset="7"), process(asleep("7", 3)), launch=launch, unattended=True)
    assert probe(shape, *shrunk.processes, launch=shrunk.record)
    grown = Repinned(shape, *shrunk.processes, launch=shrunk.record, unattended=True)
    assert (masks_of(grown), grown.record) == ({"0-7"}, launch)


def test_the_first_plan_returns_even_after_a_cpuset_that_was_too_small_to_pin():
    launch = record(NODE_0, f"{VLLM} -tp 2")
    shrunk = Repinned(NODE_0.but(cpuset="3"), *(worker(stack("3", 7)) for _ in range(2)), launch=launch)
    workers = (worker(threads("0-15", 7)) for _ in range(2))
    grown = Repinned(NODE_0, *workers, launch=shrunk.record, unattended=True)
    assert (grown.record, {grown.cpus(0), grown.cpus(1)}) == (launch, {"0-6", "8-14"})


@pytest.mark.parametrize(
    ("line", "tree", "awaits"),
    [
        ("llama-server", [process(threads("16-31", 16))], False),
        (VLLM, [process(threads("16-31"))], True),
        (f"{VLLM} -tp 2", [process(threads("16-31")), process(threads("16-31"), name="VLLM::EngineCor")], True),
        (VLLM, [worker(threads("16-31"), asleep("16-31", 14))], True),
    ],
)
def test_the_watcher_pins_no_floating_pool_and_nothing_that_is_still_loading(line, tree, awaits):
    done = Repinned(TWO_NODES.but(cpuset="16-31"), *tree, launch=record(NODE_0, line), unattended=True)
    assert (done.moves.masks, done.moves.status) == ({}, Status.AWAITS_LOAD if awaits else Status.DONE)


def test_a_server_that_keeps_to_one_node_stays_on_the_one_that_it_chose():
    shared = TWO_NODES.but(quota=4)
    launch = record(shared.but(cpuset="16-31"), "--pin node app")._replace(cpuset=shared.online)
    launch = launch._replace(affinity_before=launch.cpuset)
    done = Repinned(shared.but(cpuset="0-27"), process(threads("0-27", 4)), launch=launch)
    assert (done.plan.pinned, masks_of(done)) == (False, {"16-27"})
