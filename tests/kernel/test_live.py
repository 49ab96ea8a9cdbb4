"""check and repin on a kernel with several nodes and real cgroups."""

import re
import sys
from collections import Counter
from pathlib import Path

import psutil

from live.running import check, follows_remedy, launched, masks, refusal, repin, running, stand_in
from support.in_guest import wait_until
from support.lab import need_program
from support.launcher import run

# Docker's default profile, for the one call: x86-64's migrate_pages gives EPERM.
WITHOUT_MIGRATE_PAGES = """
import ctypes, os, struct, sys
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 256), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert not ctypes.CDLL(None).prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code)))
os.execv(sys.argv[1], sys.argv[1:])
"""


def numactl(options, command):
    return [need_program("numactl", "apt-get install numactl"), *options.split(), *command]


def mib_by_node(pid, containing=" anon="):
    pages = Counter()
    for line in Path(f"/proc/{pid}/numa_maps").read_text().splitlines():
        if containing in line:
            pages.update({int(node): int(count) for node, count in re.findall(r" N(\d+)=(\d+)", line)})
    return {node: count >> 8 for node, count in pages.items() if count >> 8 > 2}


def mapped_mib(pid, name):
    """A file's MiB on each node, once all 32 are counted: numa_maps leaves out a page while it is compacted."""

    def whole():
        found = mib_by_node(pid, name)
        return sum(found.values()) >= 32 and found

    return wait_until(whole, f"numa_maps to count all of {name}", seconds=10)


def pinned_cores(pid):
    return sorted(mask[0] // 2 for mask in masks(pid).values() if len(mask) == 1)


@follows_remedy("cpuset-changed")
def test_a_cpuset_moved_to_another_node_is_found_and_mended(cgroup):
    group = cgroup(cpus="0-7", mems="0-1")
    server = launched("--engine openmp --reserve 1 --mem-policy bind", stand_in("--spin", 0, 2, "--mib", 64))
    with running(group.wrap(server)) as pid:
        assert check(pid).codes == []
        group.set(cpus="8-15")
        moved = check(pid)
        assert (moved.exit, moved.codes) == (1, ["cpuset-changed", "outside-plan", "remote-pages"])
        assert moved.evidence("cpuset-changed") == {"before": "0-7", "now": "8-15", "lost_nodes": ""}

        repin("--dry-run", pid)
        assert check(pid).codes == moved.codes

        assert "cannot change the memory policy" in moved.run_remedy("cpuset-changed")
        first, second = pinned_cores(pid)
        assert 4 <= first < second < 7
        assert list(mib_by_node(pid)) == [1]
        mended = check("--strict", pid)
        assert (mended.exit, mended.codes) == (0, [])
        assert mended["servers"][0]["plan"]["ranks"][0]["reserved"] == "14-15"
        assert repin(pid).endswith("nothing to change")


def test_an_idle_replica_follows_its_cpus_and_memory_to_its_own_share(cgroup):
    group = cgroup(cpus="0-7", mems="0")
    with running(group.wrap(launched("--replica 1/2 --mem-policy bind", stand_in()))) as pid:
        group.set(cpus="8-15", mems="1")
        assert (
            check("--only", "cpuset-changed", "--interval", "0.1", pid).evidence("cpuset-changed")["lost_nodes"] == "0"
        )
        repin(pid)
        assert masks(pid) == {pid: [12, 13, 14, 15]}
        assert check(pid).codes == []


@follows_remedy("remote-pages")
def test_pages_on_the_wrong_node_are_moved_but_not_those_that_others_map(tmp_path):
    weights = tmp_path / "weights"
    with running(numactl("-m 0", ["sh", "-c", f"head -c 32M /dev/zero >{weights}; echo ready"])):
        pass
    with (
        running(numactl("-N 0 -m 0", stand_in("--map", weights))) as neighbour,
        running(numactl("-N 1 -m 0", stand_in("--spin", 8, 10, "--mib", 64, "--map", weights))) as pid,
    ):
        report = check(pid)
        assert report.codes == ["remote-pages"]
        assert report.evidence("remote-pages")["remote_nodes"] == "0"

        refused = run("repin", pid, prefix=[sys.executable, "-c", WITHOUT_MIGRATE_PAGES], check=False)
        assert refused.returncode == 1
        assert "Docker's default seccomp profile" in " ".join(refused.stdout.split())

        report.run_remedy("remote-pages")
        assert list(mib_by_node(pid)) == [1]
        assert mapped_mib(neighbour, str(weights)) == {0: 32}
        assert check(pid).exit == 0


def test_mapped_weights_on_the_far_node_are_judged_and_moved_once_nobody_else_maps_them(tmp_path):
    weights = tmp_path / "a model.gguf"
    with running(numactl("-m 0", ["sh", "-c", 'head -c 32M /dev/zero >"$0"; echo ready', weights])):
        pass
    with running(numactl("-N 1 -m 1", stand_in("--map", weights))) as pid:
        with running(numactl("-N 0 -m 0", stand_in("--map", weights))) as near:
            (finding,) = check("--interval", "0.1", pid, near)["findings"]
            assert (finding["code"], finding["pids"]) == ("remote-pages", [pid])
            assert finding["evidence"]["weight_bytes"] == 32 << 20 and "--no-mmap" in finding["remedy"]
        repin(pid)
        assert mapped_mib(pid, ".gguf") == {1: 32}
        assert check("--interval", "0.1", pid).codes == []


def test_interleaved_and_named_memory_is_not_remote():
    with (
        running(numactl("-N 1 -i all", stand_in("--mib", 96))) as interleaved,
        running(launched("--cpus 0-7 --mem-nodes 2", stand_in("--mib", 64))) as named,
    ):
        assert check(interleaved, named).codes == []
        assert repin(named).endswith("nothing to change")
        assert list(mib_by_node(named)) == [2]


@follows_remedy("remote-pages")
def test_pages_that_the_cpuset_keeps_far_away(cgroup):
    group = cgroup(cpus="8-15", mems="0")
    with running(group.wrap(stand_in("--mib", 32))) as pid:
        report = check("--interval", "0.1", pid)
        group.set(
            mems="0," + re.match(r"add node (\d) to the container's cpuset.mems", report.remedy("remote-pages"))[1]
        )
        report.run_remedy("remote-pages")
        assert (list(mib_by_node(pid)), check("--interval", "0.1", pid).codes) == ([1], [])


@follows_remedy("throttled")
def test_a_quota_that_is_too_small(cgroup):
    group = cgroup(quota=0.5)
    with running(group.child().wrap(stand_in("--spin", "any", "any"))) as pid:
        report = check("--interval", 2, pid)
        assert report.codes == ["too-many-threads", "throttled"]
        assert report.evidence("throttled")["quota"] == 0.5
        group.set(quota=int(re.match(r"raise the CPU limit to (\d+)", report.remedy("throttled"))[1]))
        after = check("--interval", 2, pid)
    assert (after["status"], after.codes) == ("healthy", [])


@follows_remedy("idle-cores")
def test_one_thread_in_a_large_cpuset(cgroup):
    command = cgroup(cpus="8-15").wrap(stand_in("--team"))
    with running(command, OMP_NUM_THREADS="1") as pid:
        report = check(pid)
    assert (report.codes, report.evidence("idle-cores")["cores"]) == (["idle-cores"], 4)
    with running(command, **report.variables("idle-cores")) as pid:
        after = check(pid)
    assert (after.codes, after["notes"], len(after.threads)) == ([], [], 4)


def test_a_child_in_another_cpuset_is_left_alone(cgroup):
    with running(stand_in("--child", "--spin 8 8")) as pid:
        child = psutil.Process(pid).children()[0].pid
        (cgroup(cpus="8").path / "cgroup.procs").write_text(str(child))
        report = check(pid)
    assert (report.codes, [note["code"] for note in report["notes"]]) == ([], ["other-cpuset"])


def test_the_hosts_own_processes_are_refused():
    assert "init" in refusal("repin", 1)
    assert "kernel thread" in refusal("repin", 2)
    assert "name a PID" in refusal("check")
