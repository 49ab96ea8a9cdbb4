"""`numalaunch.place` in real processes, judged by what the kernel then reports."""

import pytest

from support.lab import NUMALAUNCH
from support.leases import host_without_leases
from support.placed import printed, two_cpus


def test_it_sets_every_threads_mask_the_policy_and_the_variables(tmp_path):
    code = """
    idle_thread()
    plan = numalaunch.place(cpus=[SECOND], mem_policy="preferred", mem_nodes=[0])
    print((masks(), policy(), os.environ.get("OMP_NUM_THREADS"), list(plan.affinity), plan.command, late(plan)))
    """
    second = two_cpus()[1]
    missed = "info: the memory policy misses 1 thread that ran before place(); call it earlier"
    assert printed(tmp_path, code) == ([(second,)], "prefer:0", "1", [second], (), [missed])


def test_the_call_is_reason_enough_to_set_counts(tmp_path):
    code = "plan = numalaunch.place()\nprint((plan.engine, os.environ['OMP_NUM_THREADS'], late(plan)))"
    assert printed(tmp_path, code) == ("generic", "2", [])


def test_a_second_call_replaces_the_first(tmp_path):
    code = """
    idle_thread()
    seen = []
    for options in ({"replica": (0, 2)}, {"replica": (0, 2)}, {"replica": (1, 2)}, {"mem_policy": "bind"}, {}):
        numalaunch.place(**options)
        seen.append((*masks(), os.environ["OMP_NUM_THREADS"]))
    print((seen, policy()))
    """
    first, second = two_cpus()
    whole = ((first, second), "2")
    assert printed(tmp_path, code) == ([((first,), "1"), ((first,), "1"), ((second,), "1"), whole, whole], "default")


def test_what_the_program_has_set_since_is_kept(tmp_path):
    code = """
    numalaunch.place()
    os.environ["OMP_NUM_THREADS"] = "1"
    numalaunch.place()
    count = os.environ["OMP_NUM_THREADS"]
    os.sched_setaffinity(0, [SECOND])
    numalaunch.place()
    print((count, masks()))
    """
    assert printed(tmp_path, code) == ("1", [(two_cpus()[1],)])


@pytest.mark.parametrize("first_call", ["pass", "numalaunch.place(replica=(0, 2))"])
@pytest.mark.parametrize(
    "options",
    [
        "cpus=[SECOND], ranks=-1",
        "cpus=[4000]",
        # The mask and the policy are set by the time that this one is refused.
        "cpus=[SECOND], mem_policy='bind', allocator='keep', strict=True",
    ],
)
def test_a_refused_call_changes_nothing(tmp_path, first_call, options):
    code = f"""
    from numalaunch.system import launch_record
    idle_thread()
    {first_call}
    state = lambda: (masks(), policy(), dict(os.environ), launch_record.record_of(os.getpid(), own=True))
    before = state()
    try:
        numalaunch.place({options})
    except numalaunch.LaunchError:
        print(state() == before)
    """
    assert printed(tmp_path, code) is True


def test_it_says_that_the_allocator_and_running_children_are_out_of_reach(tmp_path):
    code = """
    import subprocess
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
        print(late(numalaunch.place(allocator="keep")))
    """
    allocator, children = printed(tmp_path, code)
    assert allocator.startswith("warning: only child processes get the allocator")
    assert children.startswith("info: child processes that already run")


def test_a_module_that_multiprocessing_imports_again_leaves_the_child_as_its_parent_prepared_it(tmp_path):
    code = """
    import multiprocessing
    plan = numalaunch.place(engine="vllm")

    def report():
        print((plan.engine, os.environ.get("OMP_PLACES")))

    if __name__ == "__main__":
        os.environ["OMP_PLACES"] = "{0}"
        child = multiprocessing.get_context("spawn").Process(target=report)
        child.start()
        child.join()
    """
    assert printed(tmp_path, code) == ("vllm", "{0}")


def test_each_forked_worker_can_take_its_share(tmp_path):
    code = """
    import multiprocessing

    def share(index):
        numalaunch.place(replica=(index, 2))
        return masks(), os.environ["OMP_NUM_THREADS"]

    numalaunch.place()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(share, [0, 1]))
    """
    assert printed(tmp_path, code) == [([(cpu,)], "1") for cpu in two_cpus()]


@pytest.mark.parametrize("options", ["--replica=1/2", "--ranks=2"])
def test_it_stays_within_the_launch_that_started_it(tmp_path, options):
    code = "numalaunch.place()\nprint(os.environ['OMP_NUM_THREADS'])"
    assert printed(tmp_path, code, prefix=[*NUMALAUNCH, options, "--"]) == 1


def test_its_engine_is_not_that_of_a_command_which_it_plans_later(tmp_path):
    code = "numalaunch.place()\nprint(repr(numalaunch.plan('llama-server -m m.gguf').engine))"
    assert printed(tmp_path, code) == "llamacpp"


def test_a_lease_is_taken_once_and_kept(tmp_path):
    code = """
    from numalaunch.system.leases import LeaseStore
    leases = lambda: [list(lease.cpus) for lease in LeaseStore().leases()]
    try:
        numalaunch.place(cores=1, allocator="keep", strict=True)
    except numalaunch.LaunchError:
        seen = [leases()]
    for options in ({"cores": 1}, {"cores": 1}, {}):
        numalaunch.place(**options)
        seen.append((leases(), masks()))
    print(seen)
    """
    with host_without_leases() as host:
        after_a_refusal, *later = printed(tmp_path, code, prefix=host.prefix)
    ([cpu],), _ = later[0]
    assert (after_a_refusal, later) == ([], [([[cpu]], [(cpu,)])] * 3)
