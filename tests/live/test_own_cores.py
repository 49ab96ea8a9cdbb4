"""What check and repin make of leases, on made-up machines. test_remedies.py has real ones."""

import pytest

from live.repinned import Repinned
from live.samples import asleep, pinned, process, record, server, stack, threads
from numalaunch.live.check import judge, notes_on
from numalaunch.live.findings import Report
from numalaunch.live.host_map import HostMap, holders_of
from numalaunch.live.observation import Identity
from numalaunch.live.report_data import as_document
from numalaunch.live.report_text import as_overview
from numalaunch.model.cpuset import union
from numalaunch.model.lease import Lease, Process
from numalaunch.system.probe import probe
from support.machines import LAPTOP, TWO_NODES, ids

LLAMA = "llama-server -m m.gguf"
POD = LAPTOP.with_files({"/proc/self/cgroup": "0::/kubepods/burstable/pod1/c"})


def cpus_of(done):
    return str(union(thread.mask for each in done.processes for thread in each.threads))


def lease(cpus, pid, kind="container"):
    return Lease(ids(cpus), kind, 0, Process(pid, 1), 1, Process(pid, 1))


@pytest.mark.parametrize("unattended", [False, True])
@pytest.mark.parametrize("quota", [0, 2])
def test_a_cpuset_that_was_the_lease_grows_and_the_server_stays(unattended, quota):
    launch = record(LAPTOP.but(cpuset="0-3", quota=quota), f"--cores 4 {LLAMA}")
    done = Repinned(LAPTOP.but(quota=quota), process(threads("0-7", 2)), launch=launch, unattended=unattended)
    assert done.plan.pinned
    assert done.plan.affinity <= ids("0-3") and ids(cpus_of(done)) <= ids("0-3")


@pytest.mark.parametrize("unattended", [False, True])
@pytest.mark.parametrize("line", [f"--cores 4 {LLAMA}", "--cores 4 --reserve 2 vllm serve m"])
def test_more_threads_than_the_lease_has_cores_still_go_back_into_it(line, unattended):
    done = Repinned(LAPTOP, process(threads("0-7", 8)), launch=record(LAPTOP, line), unattended=unattended)
    assert ids(cpus_of(done)) <= ids("0-3")
    assert "cannot change a thread count" in done.limits or unattended


def test_a_server_keeps_to_what_is_left_of_its_lease():
    launch = record(LAPTOP.but(cpuset="0-3"), f"--cores 4 {LLAMA}")
    done = Repinned(LAPTOP.but(cpuset="2-7"), process(asleep("2-7", 4)), launch=launch)
    assert cpus_of(done) == "2-3"


def test_a_server_that_was_moved_off_its_lease_is_told_to_restart():
    launch = record(LAPTOP, f"--cores 4 {LLAMA}")
    done = Repinned(LAPTOP.but(cpuset="4-7"), process(threads("4-7", 4)), launch=launch)
    assert cpus_of(done) == "4-7"
    assert "no longer has CPUs 0-3 of its lease" in done.limits


def test_a_stack_without_a_record_is_spread_over_its_lease_only():
    done = Repinned(LAPTOP, process(stack("6", 4)), stored_lease=ids("4-7"))
    assert (done.cpus(), done.one_each()) == ("4-7", True)


def test_cores_outside_the_lease_are_not_spare():
    sample = server(LAPTOP, process(stack("6-7", 8)), stored_lease=ids("6-7"))
    (finding,) = judge([sample])
    assert finding.code == "too-many-threads" and "`OMP_NUM_THREADS=2`" in finding.remedy


@pytest.mark.parametrize(
    ("shape", "one", "two", "advice"),
    [
        (LAPTOP, {}, {}, "restart each through `numalaunch --cores 1/2`, or"),
        (LAPTOP, {"pid_namespace": 1}, {"pid_namespace": 2}, "each in a container with `--runtime numalaunch -e NUMA"),
        (LAPTOP, {}, {"pid_namespace": 2}, "--cores 1/2` or in a container with"),
        (LAPTOP, {"pid_namespace": 1}, {"pid_namespace": 1}, "`numalaunch --replica I/2`"),
        (POD, {"pid_namespace": 1}, {"pid_namespace": 2}, "a Guaranteed pod"),
        (LAPTOP, {"stored_lease": ids("0-7")}, {}, "a lease keeps only other leases away, so restart"),
        (LAPTOP, {"stored_lease": ids("0-7")}, {"stored_lease": ids("0-7")}, "start the servers as one user"),
    ],
)
def test_overlapping_servers_are_advised_what_works_where_they_run(shape, one, two, advice):
    servers = [server(shape, process(threads("0-7", 8, 0.5, 0.5)), **fields) for fields in (one, two)]
    (finding,) = judge(servers, ["replicas-overlap"])
    assert advice in finding.remedy


@pytest.mark.parametrize(
    ("shape", "fields", "advice"),
    [
        (LAPTOP, {}, "`numalaunch --cores 4`"),
        (LAPTOP, {"pid_namespace": 1}, "NUMALAUNCH_CORES=4`"),
        (POD, {"pid_namespace": 1}, "a Guaranteed pod"),
        (LAPTOP, {"stored_lease": ids("0-7")}, "a lease keeps only other leases away"),
    ],
)
def test_a_server_that_waits_is_advised_the_cores_that_its_neighbours_leave(shape, fields, advice):
    sample = server(shape, process(threads("0-7", 8, 0.5, 0.5)), **fields)
    ((_, note),) = notes_on([sample], ())
    assert note.code == "waits-for-neighbour" and advice in note.message


@pytest.mark.parametrize(
    ("command", "ending"),
    [(None, "through `numalaunch --mem-policy preferred`"), (Identity("llamacpp"), "through numalaunch")],
)
def test_an_unknown_program_must_ask_for_a_memory_policy(command, ending):
    (finding,) = judge([server(TWO_NODES, process(pinned("0-15"), mib={1: 500}), command=command)])
    assert finding.remedy.endswith(ending)


def test_the_map_of_the_host_shows_who_holds_each_core():
    found = {"identity": Identity("llamacpp", container={"container": "3f3f3f3f3f3f"})}
    leased = server(TWO_NODES, process(asleep("0-3")), launch=record(TWO_NODES, f"--cores 4 {LLAMA}"), **found)
    planned = server(TWO_NODES, process(asleep("3-5")), launch=record(TWO_NODES, f"--cpus 3-5 {LLAMA}"), **found)
    masked = server(TWO_NODES, process(asleep("8-9")), **found)
    confined = server(TWO_NODES.but(cpuset="16-19"), process(asleep("16-19")), **found)
    anywhere = server(TWO_NODES, process(asleep("0-31")), **found)
    in_pool = server(TWO_NODES.but(cpuset="20-29", changes=POD.changes), process(asleep("20-29")), **found)
    servers = (leased, planned, masked, confined, anywhere, in_pool)
    leases = [lease("0-3", 1), lease("16-19", 2, "cpuset"), lease("30-31", 77)]
    machine = probe(TWO_NODES.reader())
    holders = holders_of(servers, leases, machine.allowed)
    host = HostMap(machine.nodes, machine.cores, holders, {leased.pid: "chat", 77: "postgres"})
    report = Report(servers, (), 1.0, host=host)

    lines = as_overview(report).splitlines()
    assert "node 0  000!11.. 22......  CPUs 0-15" in lines
    assert "node 1  3333.... ......44  CPUs 16-31" in lines
    assert ["4", "postgres", "77", "30-31", "lease"] in [line.split() for line in lines]
    document = as_document(report)
    assert [(each["pid"], each["cpus"], each["by"]) for each in document["host"]["holders"]] == [
        (leased.pid, "0-3", "lease"),
        (planned.pid, "3-5", "plan"),
        (masked.pid, "8-9", "mask"),
        (confined.pid, "16-19", "cpuset"),
        (77, "30-31", "lease"),
    ]
    assert document["host"]["free_cpus"] == "6-7,10-15,20-29"
    first = document["servers"][0]
    assert (first["container"], first["container_name"], first["lease"]) == ("3f3f3f3f3f3f", "chat", "0-3")


def test_a_container_whose_cpuset_was_updated_holds_the_new_one_once():
    launch = record(LAPTOP.but(cpuset="0-1"), f"--cores 2 {LLAMA}")
    grown = server(LAPTOP.but(cpuset="0-3"), process(asleep("0-1")), launch=launch)
    holders = holders_of([grown], [lease("0-3", grown.pid)], ids("0-7"))
    assert [(holder.pid, str(holder.cpus)) for holder in holders] == [(grown.pid, "0-3")]
