"""What repin decides, on machines that are larger than any test host."""

import random
from dataclasses import replace

import pytest

from live.repinned import Repinned
from live.samples import COUNTED, MIB, asleep, pinned, process, record, stack, threads, worker
from numalaunch.live.moves import Status
from numalaunch.live.observation import Pages
from numalaunch.model.cpuset import CpuSet
from numalaunch.model.errors import LaunchError
from support.machines import GPU_HOST, LAPTOP, SMT_VM, TWO_NODES, ids

NODE_0, NODE_1 = TWO_NODES.but(cpuset="0-15"), TWO_NODES.but(cpuset="16-31")
VLLM = "vllm serve m"


def test_a_stack_spreads_over_cores_not_siblings():
    done = Repinned(SMT_VM, process(stack("0", 4)))
    assert done.cpus() == "0,2,4,6" and len(done.moves.masks) == 3


def test_a_stack_spreads_to_idle_cores_of_its_own_node():
    assert Repinned(TWO_NODES, process(stack("20", 3)), neighbours="16-17").cpus() == "18-20"


def test_siblings_compute_before_any_cpu_is_shared():
    done = Repinned(SMT_VM.but(cpuset="0-3"), process(stack("0", 4)))
    assert done.cpus() == "0-3" and done.one_each()


def test_surplus_threads_roam_and_are_admitted():
    done = Repinned(LAPTOP, process(stack("0", 12)))
    assert {str(mask) for mask in done.moves.masks.values()} == {"0-7"}
    assert "restart with at most 8 threads" in done.limits


def test_surplus_threads_that_already_roam_are_left_alone():
    done = Repinned(LAPTOP, worker(stack("0-7", 12)))
    assert done.moves.masks == {} and "cannot change a thread count" in done.limits


def test_threads_bound_to_whole_cores_stay():
    team = [thread for core in ("0-1", "2-3", "4-5") for thread in threads(core)]
    assert Repinned(SMT_VM, process(team), launch=record(SMT_VM, COUNTED)).moves.masks == {}


def test_a_server_under_numactl_keeps_to_its_node():
    done = Repinned(TWO_NODES, process(threads("16-31", 16), mib={1: 900}))
    assert (done.cpus(), done.one_each(), done.moves.pages) == ("16-31", True, ())


def test_a_moved_cpuset_takes_the_worker_and_its_pages_and_keeps_the_reserve():
    pages = Pages({0: 900 * MIB}, policy_nodes=ids("0"))
    tree = process(threads("16-31")), worker(threads("16-31", 15), asleep("16-31", 30), pages=pages)
    done = Repinned(NODE_1, *tree, launch=record(NODE_0, VLLM))
    assert (done.cpus(0), done.cpus(1), done.one_each(1)) == ("16-31", "16-30", True)
    assert [(str(move.source), str(move.target)) for move in done.moves.pages] == [("0", "1")]
    assert "cannot change the memory policy" in done.limits


def test_each_worker_returns_to_the_node_of_its_pages():
    launch = record(TWO_NODES.but(cpuset="0-7,16-23"), f"{VLLM} -tp 2")
    done = Repinned(TWO_NODES, *(worker(threads("0-31", 7), mib={node: 900}) for node in (1, 0)), launch=launch)
    assert ids(done.cpus(0)) <= ids("16-30") and ids(done.cpus(1)) <= ids("0-14")
    assert done.moves.pages == ()


@pytest.mark.parametrize(
    ("options", "now", "count", "cpus"),
    [
        ("--replica 1/2", "16-31", 7, "24-30"),
        ("--cpus 4-7,20-23", "16-31", 3, "20-22"),
        ("", "8-23", 15, "8-22"),  # the default span gives way
        ("--span node", "8-23", 7, "8-14"),
        ("", "0-14", 15, "0-14"),  # and then the default reserve
        ("--reserve 1", "0-14", 14, "0-13"),
        ("--reserve 1", "3", 15, "3"),  # unless it leaves nothing
    ],
)
def test_the_options_of_the_launch_hold_in_the_new_cpuset(options, now, count, cpus):
    launch = record(NODE_0, f"{options} {VLLM}")
    assert Repinned(TWO_NODES.but(cpuset=now), worker(threads(now, count)), launch=launch).cpus() == cpus


@pytest.mark.parametrize("unattended", [False, True])
@pytest.mark.parametrize(
    ("line", "tree"),
    [
        (f"--reserve 1 {VLLM}", [worker(threads("0-7", 8))]),
        ("--cpus 0 app", [process(pinned("0")), process(pinned("1"))]),
        ("--cpus 0 app", [process(stack("0", 2), pinned("1"))]),
        (f"--cpus 0 {VLLM}", [process(pinned("1")), worker(pinned("0"))]),
        # One rank would gain what the other loses.
        (f"--cpus 0-3 --reserve 0 {VLLM} -tp 2", [worker(stack("0", 2)), worker(pinned("2-4"))]),
    ],
)
def test_busy_threads_that_are_apart_are_never_stacked(line, tree, unattended):
    done = Repinned(LAPTOP, *tree, launch=record(LAPTOP, line), unattended=unattended)
    assert (done.moves.masks, done.moves.status) == ({}, Status.TOO_FEW_CPUS) and "would share a CPU" in done.limits


@pytest.mark.parametrize("unattended", [False, True])
@pytest.mark.parametrize(("now", "computes", "store"), [("0-15", "0-12", "13-14"), ("16-31", "16-28", "29-30")])
def test_store_threads_go_to_the_store_cores_and_get_no_core_of_their_own(now, computes, store, unattended):
    strays = [replace(thread, name="ucm_psync_disp") for thread in (*threads(now), *asleep(now))]
    tree, launch = worker(threads(now, 13), strays), record(NODE_0, f"--store-cores 2 {VLLM}")
    (moved,) = Repinned(TWO_NODES.but(cpuset=now), tree, launch=launch, unattended=unattended).processes
    assert [str(thread.mask) for thread in moved.threads] == [*map(str, ids(computes)), store, store]


def test_a_mask_from_before_the_launch_holds():
    launch = record(NODE_0, "--cpus 8-11 app")._replace(options={}, affinity_before=ids("8-11"))
    assert Repinned(TWO_NODES, process(threads("0-31", 4)), launch=launch).cpus() == "8-11"


def test_a_cpuset_that_grew_once_is_not_mistaken_for_a_mask_from_before_the_launch():
    grown = Repinned(TWO_NODES, process(asleep("0-15")), launch=record(NODE_0, COUNTED))
    shrunk = Repinned(TWO_NODES.but(cpuset="8-31"), process(asleep("8-15")), launch=grown.record)
    assert str(shrunk.plan.affinity) == "8-31"


def test_the_users_own_list_is_kept_while_it_fits():
    launch = record(NODE_0, VLLM, {"VLLM_CPU_OMP_THREADS_BIND": "8-11"})
    assert Repinned(TWO_NODES, worker(threads("0-31", 4)), launch=launch).cpus() == "8-11"
    assert Repinned(NODE_1, worker(threads("16-31", 4)), launch=launch).cpus() == "16-19"


def test_cpus_that_are_all_gone_are_refused():
    with pytest.raises(LaunchError, match="launched with --cpus 0-3 and may now use only CPUs 16-31"):
        Repinned(NODE_1, process(asleep("16-31")), launch=record(NODE_0, "--cpus 0-3 app"))


def test_shared_cpus_are_unstacked_but_not_pinned():
    done = Repinned(LAPTOP.but(quota=4), process(stack("0", 4)))
    assert {str(mask) for mask in done.moves.masks.values()} == {"0-7"}


def test_a_gpu_worker_returns_to_its_node_unpinned():
    done = Repinned(GPU_HOST, worker(threads("0-31", 2)), launch=record(GPU_HOST, VLLM))
    assert {str(mask) for mask in done.moves.masks.values()} == {"0-15"}


def test_helpers_leave_the_core_of_a_worker_that_nobody_launched():
    done = Repinned(LAPTOP, process(threads("3", 1, 0.5, 0.5)), worker(threads("3", 1, 0.5, 0.5)))
    assert (done.cpus(0), done.cpus(1)) == ("0-7", "3")


def test_pages_stay_when_the_cpuset_forbids_the_near_node():
    done = Repinned(NODE_0.but(mems="1"), process(pinned("0-15"), mib={1: 900}))
    assert done.moves.pages == () and "cpuset.mems lacks node 0" in done.limits


def test_the_memory_nodes_that_chose_the_cpus_at_launch_choose_them_again():
    launch = record(TWO_NODES.but(cpuset="0-7,16-23"), VLLM, {"CPU_VISIBLE_MEMORY_NODES": "1"})
    assert str(Repinned(TWO_NODES, worker(threads("0-31", 7)), launch=launch).plan.affinity) == "16-31"


def test_an_engine_that_must_be_pinned_stays_pinned_under_a_quota():
    launch = record(NODE_0.but(quota=4), "sglang serve --device cpu")
    assert str(Repinned(NODE_1.but(quota=4), process(asleep("16-31")), launch=launch).plan.ranks[0].cpus) == "16-18"


def test_ranks_that_no_longer_have_a_core_each_are_still_brought_inside():
    launch = record(NODE_0, f"{VLLM} -tp 2")
    done = Repinned(TWO_NODES.but(cpuset="20"), worker(threads("20")), worker(threads("20")), launch=launch)
    assert (done.plan.pinned, str(done.plan.affinity)) == (False, "20")


@pytest.mark.parametrize("seed", range(200))
def test_any_server_stays_in_its_cpuset_and_settles_at_once(seed):
    dice = random.Random(seed)
    shape = dice.choice([SMT_VM, TWO_NODES])
    now = dice.sample(list(shape.online), dice.randint(4, 12))
    line = dice.choice(["", COUNTED, "--engine openmp app", "--replica 1/2 app", VLLM, f"{VLLM} -tp 2"])

    def team():
        masks = [CpuSet(dice.sample(now, dice.choice([1, 1, 2, len(now)]))) for _ in range(dice.randint(1, 3))]
        busy = [threads(str(mask), dice.randint(1, 3), 0.6, 0.4) for mask in masks]
        return (worker if dice.random() < 0.5 else process)(*busy, asleep(str(masks[0])), mib={0: 100})

    launch = record(shape, line) if line else None
    done = Repinned(shape.but(cpuset=str(CpuSet(now))), team(), team(), launch=launch)
    assert all(mask and mask <= set(now) and mask <= done.plan.affinity for mask in done.moves.masks.values())
