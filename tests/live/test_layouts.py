"""Worker pools, a worker inside EngineCore, and what the masks of an idle server prove."""

from dataclasses import replace

import pytest

from live.repinned import Repinned
from live.samples import COUNTED, asleep, pinned, process, record, server, stack, threads, worker
from numalaunch.live.check import judge, notes_on
from numalaunch.live.moves import Status
from numalaunch.live.observation import Identity
from support.machines import LAPTOP, SMT_VM, TWO_NODES, Shape

PAIR = Shape({0: "0-1"})
POOL = "gunicorn -w 2 app:app"
VLLM = "vllm serve m"


def pool(*workers, mask="0-7"):
    master = process(asleep(mask), resident=1 << 30)
    return [master, *(replace(each, parent=each.parent or master.pid) for each in workers)]


def codes(*servers):
    return [finding.code for finding in judge(servers)]


@pytest.mark.parametrize(
    ("workers", "found"),
    [
        ([threads("0-3", 4), threads("4-7", 4)], []),
        ([threads("0-3", 5, 0.8, 0.2), threads("4-7", 5, 0.8, 0.2)], []),  # an event loop each
        ([stack("0-3", 5), asleep("4-7")], []),
        ([threads("0-3"), asleep("4-7")], []),
        ([threads("0-7"), asleep("4-7")], ["outside-plan"]),
        ([asleep("0-7"), asleep("0-7")], ["cpuset-changed"]),
        ([stack("0-3", 4, on=0), stack("0-3", 4, on=1)], ["threads-stacked"]),
        ([stack("0-3", 8), stack("4-7", 8)], ["too-many-threads"]),
    ],
)
def test_a_pool_is_judged_by_its_workers_shares(workers, found):
    assert codes(server(LAPTOP, *pool(*map(process, workers)), launch=record(LAPTOP, POOL))) == found


@pytest.mark.parametrize("unattended", [False, True])
def test_each_worker_gets_a_share_with_its_children_and_no_thread_is_pinned(unattended):
    busy, idle = process(threads("0-7", 3)), process(asleep("0-7"))
    tracker, child = process(asleep("0-7"), assists=True), process(threads("0-7"), parent=busy.pid)
    done = Repinned(LAPTOP, *pool(tracker, busy, idle, child), launch=record(LAPTOP, POOL), unattended=unattended)
    master, tracker, busy, idle, child = ({str(t.mask) for t in each.threads} for each in done.processes)
    assert (master, tracker, busy | idle, child) == ({"0-7"}, {"0-7"}, {"0-3", "4-7"}, busy)
    assert done.moves.status is Status.DONE


def test_workers_keep_their_shares_of_whole_cores():
    workers = (process(asleep(share)) for share in ("8-15", "0-7"))
    assert Repinned(SMT_VM, *pool(*workers, mask="0-15"), launch=record(SMT_VM, POOL)).moves.masks == {}


def test_old_and_new_workers_keep_their_shares_during_a_reload():
    workers = (process(asleep(share)) for share in ("0-3", "4-7") * 2)
    assert Repinned(LAPTOP, *pool(*workers), launch=record(LAPTOP, POOL)).moves.masks == {}


def test_a_worker_inside_engine_core_is_healthy_and_left_floating():
    tree = process(threads("0-1", 2, 0.2, 0.4)), process(threads("0-1", 2, 0.8, 0.2), name="VLLM::EngineCor")
    launch = record(PAIR, VLLM, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    assert codes(server(PAIR, *tree, launch=launch)) == []
    assert Repinned(PAIR, *tree, launch=launch).moves.masks == {}


@pytest.mark.parametrize("how", [{"launch": record(LAPTOP, COUNTED)}, {"record_seen": False}])
@pytest.mark.parametrize("team", [stack("0", 2), stack("0-7", 16), threads("0-7")])
def test_the_launcher_is_not_advised_to_a_server_that_may_have_used_it(team, how):
    shape = LAPTOP.but(cpuset="0-7", nodes={0: "0-15"})
    found = judge([server(shape, process(team), **how)])
    assert found and not any("through numalaunch" in finding.remedy for finding in found)


def idle(shape, engine, *processes, **fields):
    return server(shape, *processes, identity=Identity(engine), **fields)


@pytest.mark.parametrize(
    ("servers", "flagged"),
    [
        ([idle(LAPTOP, "llamacpp", process(asleep("0-7"), asleep("0", 8)))], 1),
        ([idle(PAIR, "vllm", process(asleep("0")), worker(asleep("0", 46)))], 1),
        ([idle(TWO_NODES, "vllm", process(asleep("0-31")), worker(asleep("16", 46)))], 1),
        ([idle(LAPTOP, "vllm", process(asleep("0-7")), worker(asleep("0", 46)), launch=record(LAPTOP, VLLM))], 1),
        ([idle(PAIR, "vllm", process(asleep("0-1")), worker(asleep("0", 46)))], 0),
        ([idle(LAPTOP, "vllm", process(asleep("0-7")), worker(asleep("0", 40), pinned("1-6", run=0.0)))], 0),
        ([idle(PAIR, "vllm", process(asleep(cpu)), worker(asleep(cpu, 46))) for cpu in "01"], 0),
        ([idle(LAPTOP.but(cpuset="3"), "llamacpp", process(asleep("3", 8)))], 0),
        ([idle(LAPTOP, "gunicorn", *pool(process(asleep("0", 4)), process(asleep("1", 4))))], 0),
        ([idle(LAPTOP, "openmp", process(asleep("0", 3)), launch=record(LAPTOP, "--engine openmp app"))], 0),
    ],
)
def test_idle_servers(servers, flagged):
    assert codes(*servers) == ["threads-stacked"] * flagged


@pytest.mark.parametrize(("others", "noted"), [(0.5, True), (0.0, False)])
def test_a_wait_is_put_down_to_a_neighbour_only_if_one_takes_the_time(others, noted):
    sample = server(PAIR, worker(pinned("0", run=0.5, wait=0.5)), process(threads("0", 1, 0.5 - others)))
    assert [note.code for _, note in notes_on([sample], ())] == ["waits-for-neighbour"] * noted
