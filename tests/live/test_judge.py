"""Each finding, and the healthy servers that come closest to it."""

import pytest

from live.samples import COUNTED, MIB, asleep, pinned, process, record, server, stack, threads, worker
from numalaunch.live.check import judge, notes_on
from numalaunch.live.findings import Report
from numalaunch.live.observation import Pages, Throttling
from support.machines import GPU_HOST, LAPTOP, SMT_VM, TWO_NODES, WITH_HBM, Shape, ids

PAIR = Shape({0: "0-1"})
NODE_0, NODE_1 = TWO_NODES.but(cpuset="0-15"), TWO_NODES.but(cpuset="16-31")
SHARED = LAPTOP.but(quota=2)
VLLM = "vllm serve m"


def helpers(mask, **where):
    return [process(threads(mask, run=0.5, wait=0.5, **where)) for _ in range(2)]


def quota(throttled, stalled):
    return Throttling(10, throttled, stalled, "cpu.stat")


# fmt: off
HEALTHY = {
    "a thread on each core": server(LAPTOP, process(pinned("0-7"))),
    "sleepers on the worker's CPU": server(PAIR, worker(pinned("0"), asleep("0", 45))),
    "pollers that wait behind the worker": server(PAIR, worker(pinned("0"), threads("0", 14, 0.002, 0.6))),
    "pollers that wait behind a neighbour": server(PAIR, worker(threads("0", 14, 0.002, 0.6)), neighbours="0"),
    "helpers crowd the reserve": server(PAIR, *helpers("0-1", on=1), worker(pinned("0")), launch=record(PAIR, VLLM)),
    "a full node under numactl": server(TWO_NODES, *helpers("0-15", on=15), worker(pinned("0-14", run=0.9, wait=0.1))),
    "the same without titles": server(TWO_NODES, *helpers("0-15", on=15), process(pinned("0-14", run=0.9, wait=0.1))),
    "helpers pinned to one CPU by hand": server(LAPTOP, *helpers("7"), worker(pinned("0-3"))),
    "a tokenizer's pool in the API server": server(
        LAPTOP, process(threads("0-7", 4, 0.4, 0.6)), worker(pinned("0-6", run=0.8, wait=0.2)),
        launch=record(LAPTOP, VLLM)),
    "a replica with one core": server(
        PAIR, *(process(threads("1", run=0.33, wait=0.67)) for _ in range(3)),
        launch=record(PAIR, f"--replica 1/2 {VLLM}")),
    "a one-core replica made by hand": server(PAIR, *helpers("1"), worker(threads("1", 1, 0.4, 0.6)), neighbours="0"),
    "neighbours take half of every CPU": server(LAPTOP, process(pinned("0-7", run=0.5, wait=0.5)), neighbours="0-7"),
    "neighbours push free threads together": server(PAIR, process(stack("0-1", 2, on=0)), neighbours="1"),
    "threads that take turns, as under the GIL": server(PAIR, process(threads("0", 2, 0.5, 0.02))),
    "one thread in a small cpuset": server(LAPTOP.but(cpuset="0-2"), process(threads("0-2"))),
    "one thread under taskset on a bare host": server(LAPTOP, process(threads("3"))),
    "one thread was asked for": server(
        LAPTOP, process(threads("0-7")), launch=record(LAPTOP, COUNTED, {"OMP_NUM_THREADS": "1"})),
    "one thread drives a GPU": server(NODE_0, process(threads("0-15"), accelerated=True)),
    "one thread under a quota": server(SHARED, process(threads("0-7"))),
    "one thread, and neighbours on the rest": server(LAPTOP, process(threads("0-7")), neighbours="1-7"),
    "the API server alone is at work": server(NODE_0, process(threads("0-15")), worker(asleep("0", 15))),
    "a quota that is only grazed": server(SHARED, process(threads("0-7", 2)), throttling=quota(9, 0.05)),
    "a parent cgroup throttles others": server(SHARED, process(asleep("0-7")), throttling=quota(10, 3)),
    "a little remote memory": server(TWO_NODES, process(pinned("0-15"), mib={0: 900, 1: 100})),
    "a tiny remote process": server(TWO_NODES, process(asleep("0"), mib={1: 8})),
    "threads free to run on both nodes": server(TWO_NODES, process(threads("0-31", 16), mib={1: 900})),
    "interleaved and file pages": server(
        TWO_NODES, process(pinned("0-15"), pages=Pages({0: MIB}, {1: 900 * MIB}, {1: 900 * MIB}))),
    "a node without memory": server(TWO_NODES.but(gib={0: 0}), process(pinned("0-15"), mib={1: 900})),
    "HBM by policy": server(WITH_HBM, process(pinned("0-7"), pages=Pages({2: 900 * MIB}, policy_nodes=ids("2")))),
    "nodes named at launch": server(
        NODE_0, process(pinned("0-15"), mib={1: 900}), launch=record(NODE_0, "--mem-nodes 1 app")),
    "a shared pool is resized": server(SHARED.but(cpuset="2-7"), process(asleep("2-7")),
        launch=record(SHARED, COUNTED)),
    "a sleeper outside the plan": server(LAPTOP, process(asleep("7")), launch=record(LAPTOP, "--cpus 0-3 app")),
    "a GPU worker's threads roam its node": server(
        GPU_HOST, worker(threads("0-15", 2)), launch=record(GPU_HOST, VLLM)),
}
FAULTY = {
    "a pool on one CPU": (server(PAIR, process(stack("0", 2))), "threads-stacked"),
    "even when a neighbour has the rest": (server(PAIR, process(stack("0", 2)), neighbours="1"), "threads-stacked"),
    "one pair among many": (server(LAPTOP, process(stack("0", 2), pinned("1-6"))), "threads-stacked"),
    "a pool that sleeps at its barrier": (server(PAIR, process(threads("0", 2, 0.48, 0.27))), "threads-stacked"),
    "a pool on one core's siblings": (server(SMT_VM, process(stack("0-1", 8))), "threads-stacked"),
    "isolated CPUs": (server(LAPTOP, process(stack("0-7", 4, on=0))), "threads-stacked"),
    "the whole server on one CPU": (server(PAIR, *helpers("0"), worker(threads("0", 1, 0.4, 0.6))), "threads-stacked"),
    "hundreds on one CPU": (server(PAIR, process(stack("0", 200))), "threads-stacked too-many-threads"),
    "the reserve is not spare": (
        server(LAPTOP, worker(stack("0-6", 9)), launch=record(LAPTOP, VLLM)), "too-many-threads"),
    "a pool sized for the host": (server(NODE_0, process(stack("0-15", 32))), "too-many-threads"),
    "many single-threaded workers": (
        server(PAIR, *(process(threads("0-1", 1, 0.25, 0.75)) for _ in range(8)), neighbours="1"), "too-many-threads"),
    "a pool above the quota": (
        server(SHARED, process(threads("0-7", 8, 0.25, 0.75)), throttling=quota(10, 6)), "too-many-threads throttled"),
    "vLLM's empty bind list": (server(NODE_1, *helpers("16-31", on=17), worker(threads("16"))), "idle-cores"),
    "pages on the other node": (server(TWO_NODES, process(pinned("0-15"), mib={0: 100, 1: 900})), "remote-pages"),
    "pages spilled to CXL": (server(WITH_HBM, process(pinned("0-7"), mib={0: 500, 2: 500})), "remote-pages"),
    "a widened mask": (
        server(LAPTOP, process(threads("0-7", 4)), launch=record(LAPTOP, "--cpus 0-3 app")), "outside-plan"),
    "a pool on the reserve": (server(LAPTOP, worker(pinned("1-7")), launch=record(LAPTOP, VLLM)), "outside-plan"),
    "an engine that ignored its list": (
        server(TWO_NODES, worker(pinned("0-14")), worker(threads("0-31", 15)),
               launch=record(TWO_NODES, f"{VLLM} -tp 2")), "outside-plan"),
    "a cpuset that grew": (server(TWO_NODES, process(asleep("0-15")),
        launch=record(NODE_0, COUNTED)), "cpuset-changed"),
    "a memory node that was taken": (
        server(NODE_0.but(mems="1"), process(asleep("0-15")), launch=record(NODE_0, "--mem-policy bind app")),
        "cpuset-changed"),
    "a shared pool below the thread count": (
        server(SHARED.but(cpuset="7"), process(asleep("7")), launch=record(SHARED, COUNTED)), "cpuset-changed"),
}
# fmt: on


def codes(*servers):
    return " ".join(finding.code for finding in judge(servers))


@pytest.mark.parametrize("case", HEALTHY)
def test_no_finding(case):
    assert codes(HEALTHY[case]) == ""


@pytest.mark.parametrize("case", FAULTY)
def test_finding(case):
    sample, expected = FAULTY[case]
    assert codes(sample) == expected


def test_the_evidence_names_only_the_stacked_threads():
    pair = stack("2", 2)
    (finding,) = judge([server(LAPTOP, process(pinned("0-1"), pair, pinned("4-6")))])
    tids = [thread.tid for thread in pair]
    assert finding.evidence == {"cpus": "2", "unused_cpus": "3,7", "tids": tids, "run": 1.0, "wait": 1.0}


@pytest.mark.parametrize(("count", "limit"), [(2, 3), (6, 6)])
def test_a_throttled_server_is_told_to_use_fewer_threads_only_if_they_exceed_the_quota(count, limit):
    sample = server(SHARED, process(threads("0-7", count, 0.3, 0.7)), throttling=quota(10, 1))
    (finding,) = judge([sample], ["throttled"])
    assert f"limit to {limit} or more" in finding.remedy and ("`OMP_NUM_THREADS=2`" in finding.remedy) == (count > 2)


@pytest.mark.parametrize(("limit", "words"), [(1, "a quota of 1 CPU and"), (1.5, "a quota of 1.5 CPUs and")])
def test_too_many_threads_names_the_quota(limit, words):
    sample = server(LAPTOP.but(quota=limit), process(threads("0-7", 8, 0.2, 0.8)))
    (finding,) = judge([sample], ["too-many-threads"])
    assert words in finding.message


def test_remote_pages_that_the_cpuset_forces_have_their_own_remedy():
    (finding,) = judge([server(NODE_0.but(mems="1"), process(pinned("0-15"), mib={1: 900}))])
    assert "add node 0 to the container's cpuset.mems" in finding.remedy


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (pinned("0-3", run=0.5, wait=0.5), pinned("2-5", run=0.5, wait=0.5), "2-3"),
        (threads("0-3", 4, 0.75, 0.25), threads("2-5", 4, 0.75, 0.25), "2-3"),
        (threads("0-7", 8, 0.5, 0.5), threads("0-7", 8, 0.5, 0.5), "0-7"),
        (threads("0-7", 4, 0.5, 0.5), threads("0-7", 4, 0.5, 0.5), None),
        (pinned("0-3"), pinned("4-7"), None),
        (pinned("0-3"), asleep("0-3", 4), None),
    ],
)
def test_replicas_overlap_when_their_workers_wait_for_each_other(first, second, shared):
    replicas = [server(LAPTOP, *helpers("0-7"), worker(own), neighbours="0-7") for own in (first, second)]
    found = judge(replicas, ["replicas-overlap"])
    assert [finding.evidence["cpus"] for finding in found] == ([shared] if shared else [])


@pytest.mark.parametrize(
    ("servers", "status", "exits"),
    [
        (["working"], "healthy", (0, 0)),
        (["idle"], "idle", (0, 1)),
        (["idle", "working"], "healthy", (0, 1)),
        (["half seen"], "healthy", (0, 1)),
        (["idle", "stacked"], "warning", (1, 1)),
    ],
)
def test_status_and_exit_without_and_with_strict(servers, status, exits):
    samples = {
        "working": server(PAIR, process(pinned("1"))),
        "idle": server(PAIR, process(asleep("0"))),
        "half seen": server(PAIR, process(pinned("1")), delays_seen=False),
        "stacked": server(PAIR, process(stack("0", 2))),
    }
    chosen = tuple(samples[name] for name in servers)
    report = Report(chosen, judge(chosen), 1.0, notes=notes_on(chosen, ()))
    assert (report.status, (report.exit_status(False), report.exit_status(True))) == (status, exits)
